"""A GRPO step beside TRL's GRPOTrainer: the same model, tasks, order, batch, sampling, sandbox and learning rate.

The tasks are the quickstart's that take one command, as GRPOTrainer takes one turn. atoll's time is the mean of its
second and third steps, which are among its slowest: later, more rollouts agree. TRL pads every row to the same length,
so its steps cost alike, and each of its settings is timed for one step.
"""

import asyncio
import itertools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

from atoll.core.records import Task
from atoll.envs.base import Context
from atoll.envs.shell import ShellSettings
from atoll.recipes.files import one_command
from atoll.run.load import load
from atoll.tasks.draw import Order
from benchmarks.common import MODEL, conclude, train

STEPS, TOKENS = 3, 16
# Gradient checkpointing, on by default, only costs time here, and vLLM has no CPU build.
CANDIDATES = {
    "one batch of 48": {},
    "six batches of 8": {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 6},
    "six batches of 8, continuous batching": {
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 6,
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"num_blocks": 64, "max_batch_tokens": 1024},
    },
}


def trl_seconds(options, steps):
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    recipe, rows, ends = load("quickstart"), one_command(), []
    order = Order(len(rows), recipe.seed)
    drawn = [{"prompt": rows[order[cursor]]["prompt"], "row": order[cursor]} for cursor in range(6 * steps)]

    async def grade(completions, indices):
        rewards = []
        async with ShellSettings(sandbox="virtual").start(Context(1)) as environment:
            for (message,), index in zip(completions, indices, strict=True):
                async with environment.open(Task("task", rows[index]["prompt"], rows[index])) as session:
                    await session.act(message["content"])
                    rewards.append((await session.grade("", None)).reward)
        return rewards

    def reward(completions, row, **_):
        return asyncio.run(grade(completions, row))

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            ends.append(time.monotonic())

        on_step_end = on_train_begin

    settings = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "model_init_kwargs": {"dtype": "float32"},
        "per_device_train_batch_size": 48,
        "num_generations": 8,
        "max_completion_length": TOKENS,
        "temperature": recipe.sampling.temperature,
        "learning_rate": recipe.algorithm.lr,
        "lr_scheduler_type": "constant",
        "scale_rewards": "none",
        "shuffle_dataset": False,
        "max_steps": steps,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(out, **settings | options)
        trainer = GRPOTrainer(MODEL, reward, config, Dataset.from_list(drawn), callbacks=[Clock()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [after - before for before, after in itertools.pairwise(ends)]


def apart(options, steps):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(trl_seconds, options, steps).result()


def main():
    with tempfile.TemporaryDirectory() as out:
        same = ["envs.0.tasks=atoll.recipes.files:one_command", "envs.0.sandbox=virtual", "model.device=cpu"]
        ours = train(
            "quickstart", out, f"steps={STEPS}", f"sampling.max_tokens={TOKENS}", "eval=", "envs.0.eval_tasks=", *same
        )
    seconds, precision = fmean(step["seconds"] for step in ours.steps[1:]), ours.events[0]["precision"]
    flat, tree = (fmean(step[key] for step in ours.steps[1:]) for key in ("flat_tokens", "computed_tokens"))
    print(f"atoll: {seconds:.1f} s a step in {precision}; {flat:.0f} flat tokens become {tree:.0f}", flush=True)

    candidates = dict(CANDIDATES)
    if precision == "bf16":  # elsewhere it is many times slower
        for name, options in CANDIDATES.items():
            candidates[f"{name}, bf16"] = options | {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}}
    tried = {}
    for name, options in candidates.items():
        (tried[name],) = apart(options, 1)
        print(f"TRL, {name}: {tried[name]:.1f} s a step", flush=True)
    best = min(tried, key=tried.get)
    theirs = tried[best]
    print(f"TRL at its best ({best}): {theirs:.1f} s a step, {theirs / seconds:.1f} times as long")
    conclude({"8 times as fast as TRL": theirs / seconds >= 8})


if __name__ == "__main__":
    main()
