"""Trained episodes a minute, with and without a lag, when the environment's delays are log-normal.

Both runs may have 32 episodes under way. A task keeps its delay when it is drawn again, and only trained episodes
count. The runs go side by side, since both mostly wait.
"""

import asyncio
import math
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

import tomli_w

from atoll import Session
from benchmarks.common import conclude, train
from tests.support.models import tiny_model

STEPS, BATCH = 20, 32


def tasks():
    rng = random.Random(0)
    return [{"prompt": f"Task {n}", "delay": rng.lognormvariate(math.log(2), 1)} for n in range(STEPS * BATCH)]


class Wait(Session):
    def __init__(self, task):
        self.messages, self.delay = task.messages(), task.data["delay"]

    async def grade(self, reply, episode):
        await asyncio.sleep(self.delay)
        return sum(map(str.isalpha, reply)) / 8


class Slow:
    @asynccontextmanager
    async def open(self, task):
        yield Wait(task)


def main():
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        recipe = {
            "steps": STEPS,
            "concurrency": BATCH,
            "model": {"name": str(tiny_model(Path(folder, "model")))},
            "sampling": {"max_tokens": 8},
            "algorithm": {"name": "sao", "tasks_per_step": BATCH},
            "envs": [{"kind": f"{__file__}:Slow", "tasks": f"{__file__}:tasks"}],
        }
        (path := Path(folder, "recipe.toml")).write_text(tomli_w.dumps(recipe))
        runs = list(threads.map(lambda lag: train(path, Path(folder, str(lag)), f"max_lag={lag}"), (0, 4)))
    rates = []
    for lag, run in zip((0, 4), runs, strict=True):
        account = run.steps[-1]["account"]
        rates.append(60 * account["trained"] / (run.steps[-1]["time"] - run.events[0]["time"]))
        print(f"max_lag = {lag}: {rates[-1]:.0f} episodes a minute; {account['stale']} went stale and were redrawn")
    print(f"{rates[1] / rates[0]:.2f} times as many")
    conclude({"2.5 times the episodes a minute": rates[1] / rates[0] >= 2.5})


if __name__ == "__main__":
    main()
