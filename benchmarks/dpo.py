"""DPO. `accuracy` runs the recipe, and `speed` times a step beside TRL's DPOTrainer. By default, both.

For `speed`, both get the same pairs in the same order, and score the reference in each step. No two prompts share
more than the template's system message. The time is the mean of the steps after the first.
"""

import itertools
import json
import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

from atoll.recipes.files import FOLDERS, WORDS
from atoll.tasks.draw import Order
from benchmarks.common import MODEL, conclude, train

STEPS, PAIRS, PROMPT_WORDS, ANSWER_WORDS = 3, 2, 768, 32
# Gradient checkpointing, on by default, only costs time here.
PRECISIONS = {
    "fp32": {"fp32": (False, "float32")},
    "bf16": {"bf16 with fp32 weights, as atoll has": (True, "float32"), "bf16 weights": (True, "bfloat16")},
}


def pairs():
    rng = random.Random(0)

    def message(role, words):
        return [{"role": role, "content": " ".join(rng.choices(FOLDERS + WORDS, k=words))}]

    sides = ("chosen", "rejected")
    return [
        {"prompt": message("user", PROMPT_WORDS)} | {side: message("assistant", ANSWER_WORDS) for side in sides}
        for _ in range(STEPS * PAIRS)
    ]


def trl_seconds(bf16, dtype):
    from datasets import Dataset, disable_progress_bars
    from transformers import PrinterCallback, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    rows, order, ends = pairs(), Order(STEPS * PAIRS, 0), []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.monotonic())

    disable_progress_bars()
    with tempfile.TemporaryDirectory() as out:
        config = DPOConfig(
            out,
            use_cpu=True,
            bf16=bf16,
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": dtype},
            per_device_train_batch_size=PAIRS,
            train_sampling_strategy="sequential",
            max_length=None,
            max_steps=STEPS,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = Dataset.from_list([rows[order[cursor]] for cursor in range(len(rows))])
        trainer = DPOTrainer(MODEL, args=config, train_dataset=data, callbacks=[Clock()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return fmean(after - before for before, after in itertools.pairwise(ends))


def speed():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "pairs.jsonl")
        file.write_text("\n".join(map(json.dumps, pairs())))
        words = [f"steps={STEPS}", f"algorithm.tasks_per_step={PAIRS}", f"envs.0.tasks={file}", "envs.0.eval_tasks="]
        ours = train("dpo", Path(folder, "run"), "model.device=cpu", *words)
    keys, precision = ("seconds", "flat_tokens", "computed_tokens"), ours.events[0]["precision"]
    seconds, flat, tree = (fmean(step[key] for step in ours.steps[1:]) for key in keys)
    print(f"atoll: {seconds:.1f} s a step in {precision}; {flat:.0f} flat tokens become {tree:.0f}", flush=True)
    ratios = []
    for name, options in PRECISIONS[precision].items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            theirs = process.submit(trl_seconds, *options).result()
        ratios.append(theirs / seconds)
        print(f"TRL, {name}: {theirs:.1f} s a step, {ratios[-1]:.2f} times as long", flush=True)
    return {"1.5 times as fast as TRL at its best": min(ratios) >= 1.5}


def accuracy():
    with tempfile.TemporaryDirectory() as out:
        run = train("dpo", out)
    before, after = run.report["held_out"].values()
    print(*(f"{key} {before[key]:.3f} to {after[key]:.3f}" for key in before), f"{run.seconds:.0f} s", sep=", ")
    return {f"held-out {key} rises": after[key] > before[key] for key in ("preference_accuracy", "chosen_likelier")}


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "speed": speed}
    conclude({target: met for name in sys.argv[1:] or parts for target, met in parts[name]().items()})
