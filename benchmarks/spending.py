"""Ways to spend rollouts, at equal wall time: `python -m benchmarks.spending SECONDS [--spider FOLDER]`.

Each way is the quickstart, or examples/sql on Spider, with some keys changed. It trains until its steps have taken that
long, and then its model is evaluated on the held-out tasks.
"""

import argparse
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from atoll.config.load import load
from benchmarks import spider
from benchmarks.common import ATOLL, PLAIN_GRPO, change, train

QUICKSTART_WAYS = {
    "recipe": [],
    "grpo": PLAIN_GRPO,
    "no-replay": ["algorithm.replay="],
    "no-replay-temperature": ["algorithm.replay_temperature="],
    "no-curriculum": ["algorithm.curriculum="],
    "maxrl": ["algorithm.name=maxrl"],
    "maxrl-alone": [*PLAIN_GRPO, "algorithm.name=maxrl"],
}
# A curriculum is left out, since Spider's questions have no families, and a run sees each only once.
SPIDER_WAYS = {
    "recipe": [],
    "maxrl": [
        "model.frozen_share=0.25",
        "sampling.temperature=1.2",
        "eval.temperature=1.0",
        'algorithm={name="maxrl", tasks_per_step=16, replay=4, cap_truncated=true, lr=1.2e-4, lr_warmup=2}',
        "algorithm.lr_half_life=28",
        "algorithm.adam_betas=[0.8, 0.99]",
    ],
}


def steps_of(out):
    log = Path(out, "events.jsonl")
    whole_lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [event for event in map(json.loads, whole_lines) if event["type"] == "step"]


def train_for(seconds, recipe, out, overrides):
    """Interrupt the run after the step that ends nearest to `seconds`. It saves a checkpoint as it stops."""
    command = [*ATOLL, "train", recipe, f"out={out}", *overrides, "steps=1000"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            taken = [step["seconds"] for step in steps_of(out)]
            if taken and sum(taken) + fmean(taken[-5:]) / 2 >= seconds:
                process.send_signal(signal.SIGTERM)
                break
            time.sleep(0.25)
        else:
            sys.exit(f"the run in {out} ended by itself")
    return steps_of(out)


def compare(recipe, ways, seed, seconds):
    both, model = [f"seed={seed}", "eval.samples=2"], load(recipe).model.name
    with tempfile.TemporaryDirectory() as folder:
        train(recipe, f"{folder}/base", *both, "steps=0", model=model)
        for way, changes in ways.items():
            out = shutil.copytree(f"{folder}/base", f"{folder}/{way}")  # so that the base model is evaluated once
            steps = train_for(seconds, recipe, out, [*both, *changes])
            report = train(recipe, out, *both, *changes, f"steps={len(steps)}", model=model).report
            taken, episodes = (sum(step[key] for step in steps) for key in ("seconds", "episodes"))
            spent = f"{len(steps)} steps, {episodes} episodes, {taken:.0f} s"
            print(f"{way}, seed {seed}: {change(report)} after {spent}", flush=True)
            shutil.rmtree(out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float, nargs="?", default=90)
    parser.add_argument("--spider", type=Path, help="a folder as for benchmarks.spider")
    parser.add_argument("--ways", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    arguments = parser.parse_args()
    recipe, ways = "quickstart", QUICKSTART_WAYS
    if arguments.spider:
        spider.use(arguments.spider)
        recipe, ways = spider.RECIPE, SPIDER_WAYS
    if not ways.keys() >= set(arguments.ways or ()):
        parser.error(f"the ways are {', '.join(ways)}")
    for seed in arguments.seeds:
        compare(recipe, {way: ways[way] for way in arguments.ways or ways}, seed, arguments.seconds)


if __name__ == "__main__":
    main()
