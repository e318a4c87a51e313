"""A GRPO step beside TRL's GRPOTrainer: the same model, tasks, order, batch, sampling, sandbox and learning rate.

The tasks are the quickstart's that take one command, as GRPOTrainer takes one turn. atoll's time is the mean of all the
recipe's steps, which get faster as more rollouts agree. TRL pads every row to the same length, so its steps cost alike,
and each of its settings is timed for one step.
"""

import asyncio
import tempfile
from statistics import fmean

from atoll.config.load import load
from atoll.core.records import Task
from atoll.envs.base import Context
from atoll.envs.shell import ShellSettings
from atoll.recipes.files import one_command
from atoll.tasks.draw import Order
from benchmarks.common import conclude, train
from benchmarks.trl_grpo import best_seconds

TOKENS = 16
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


def main():
    with tempfile.TemporaryDirectory() as out:
        same = ["envs.0.tasks=atoll.recipes.files:one_command", "envs.0.sandbox=virtual", "model.device=cpu"]
        ours = train(
            "quickstart",
            out,
            f"sampling.max_tokens={TOKENS}",
            "eval=",
            "envs.0.eval_tasks=",
            "envs.0.hold_out=0",
            *same,
        )
    seconds, precision = fmean(step["seconds"] for step in ours.steps), ours.events[0]["precision"]
    flat, tree = (fmean(step[key] for step in ours.steps) for key in ("flat_tokens", "computed_tokens"))
    early = fmean(step["seconds"] for step in ours.steps[:3])
    print(f"atoll in {precision}: {seconds:.2f} s a step, and {early:.2f} s over the first three", flush=True)
    print(f"{flat:.0f} flat tokens become {tree:.0f}")

    recipe, rows = load("quickstart"), one_command()
    order = Order(len(rows), recipe.seed)
    drawn = [{"prompt": rows[order[cursor]]["prompt"], "row": order[cursor]} for cursor in range(6)]
    settings = {"max_completion_length": TOKENS, "learning_rate": recipe.algorithm.lr}
    theirs = best_seconds(drawn, reward, settings, precision, [8, 48], [CONTINUOUS])
    print(f"TRL at its best: {theirs:.1f} s a step, {theirs / seconds:.1f} times as long")
    conclude({"20 times as fast as TRL": theirs / seconds >= 20})


if __name__ == "__main__":
    main()
