"""A GRPO step beside TRL's GRPOTrainer: the same model, tasks, order, batch, sampling, sandbox and learning rate.

`python -m benchmarks.step [STEPS] [PRECISION]` times the first steps of each, by default 3 in fp32, with no warm-up on
either side. All weights are trained. The tasks are the quickstart's that take one command, as GRPOTrainer takes one
turn. TRL's settings are chosen on its first step.
"""

import asyncio
import sys
import tempfile
from statistics import fmean

from atoll.config.load import load
from atoll.core.records import Task
from atoll.envs.base import Context
from atoll.envs.shell import ShellSettings
from atoll.recipes.files import one_command
from atoll.tasks.draw import Order
from benchmarks.common import NO_EVALUATION, PLAIN_GRPO, conclude, train
from benchmarks.trl_grpo import best_seconds

TOKENS = 16
TASKS = 6
RATE = 3e-5  # these two are those of PLAIN_GRPO
ONE_COMMAND = ["envs.0.tasks=atoll.recipes.files:one_command", "envs.0.sandbox=virtual", "model.device=cpu"]
CONTINUOUS = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"num_blocks": 64, "max_batch_tokens": 1024},
}


def reward(completions, row, **_):
    async def grade():
        rewards, rows = [], one_command()
        async with ShellSettings(sandbox="virtual").start(Context(1)) as environment:
            for (message,), index in zip(completions, row, strict=True):
                async with environment.open(Task("task", rows[index]["prompt"], rows[index])) as session:
                    await session.act(message["content"])
                    rewards.append((await session.grade("", None)).reward)
        return rewards

    return asyncio.run(grade())


def drawn_rows(count, seed):
    """Return the tasks in the order in which atoll draws them, as TRL takes them."""
    rows = one_command()
    order = Order(len(rows), seed)
    return [{"prompt": rows[order[cursor]]["prompt"], "row": order[cursor]} for cursor in range(count)]


def main(steps=3, precision="fp32"):
    steps = int(steps)
    same = [*ONE_COMMAND, *PLAIN_GRPO, f"sampling.max_tokens={TOKENS}"]
    same += [f"steps={steps}", f"model.precision={precision}"]
    with tempfile.TemporaryDirectory() as out:
        ours = train("quickstart", out, *same, *NO_EVALUATION)
    seconds = fmean(step["seconds"] for step in ours.steps)
    flat, tree = (fmean(step[key] for step in ours.steps) for key in ("flat_tokens", "computed_tokens"))
    print(f"atoll in {precision}: {seconds:.2f} s a step; {flat:.0f} flat tokens become {tree:.0f}", flush=True)

    drawn = drawn_rows(TASKS * steps, load("quickstart").seed)
    settings = {"max_completion_length": TOKENS, "learning_rate": RATE}
    theirs = best_seconds(drawn, reward, settings, precision, [8, 48], [CONTINUOUS], steps=steps)
    print(f"TRL at its best, over the same {steps} steps: {theirs:.1f} s a step, {theirs / seconds:.1f} times as long")
    conclude({"25 times as fast as TRL": theirs / seconds >= 25})


if __name__ == "__main__":
    main(*sys.argv[1:])
