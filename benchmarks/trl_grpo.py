"""Time a step of TRL's GRPOTrainer under each of several settings, each in a process of its own."""

import math
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.common import MODEL

DTYPES = {"bf16": "bfloat16", "fp32": "float32"}
BLOCK = 256  # the tokens in a block of transformers' paged cache
PASS_TOKENS = 8192  # the most in one pass of sampling. transformers would choose enough to fill all the memory.


def continuous_batching(sequences, length):
    """Return the settings with which TRL samples through transformers' paged cache, with room for all at once."""
    cache = {"block_size": BLOCK, "num_blocks": 2 * sequences * math.ceil(length / BLOCK)}
    cache["max_batch_tokens"] = min(PASS_TOKENS, sequences * length)
    return {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": cache}


def best_seconds(
    rows, reward, settings, precision, micro_batches, more=(), grouped=True, model=MODEL, lora=None, steps=1
):
    """Return the mean time of `steps` steps, which take all the `rows`, with the settings whose first step is fastest.

    Unless `grouped`, each row is rolled out once. TRL gets atoll's precision: bf16 is many times faster where atoll
    chooses it, and many times slower elsewhere. `lora` holds the arguments of peft's config.
    """

    def mean_seconds(chosen, count):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            times = process.submit(
                step_times, rows, reward, chosen | {"max_steps": count}, grouped, model, lora
            ).result()
        return (times[-1] - times[0]) / count

    size, tried = len(rows) // steps * (8 if grouped else 1), []
    candidates = [(micro, attention, {}) for micro in micro_batches for attention in ("sdpa", "eager")]
    for micro, attention, options in candidates + [(micro_batches[0], "sdpa", each) for each in more]:
        name = ", ".join([f"micro-batches of {micro}", attention, *[*options][:1]])
        chosen = (
            settings | options | {"per_device_train_batch_size": micro, "gradient_accumulation_steps": size // micro}
        )
        chosen["model_init_kwargs"] = {"dtype": DTYPES[precision], "attn_implementation": attention}
        tried.append((mean_seconds(chosen, 1), chosen))
        print(f"  TRL in {precision}, {name}: {tried[-1][0]:.1f} s", flush=True)
    first_step, best = min(tried, key=lambda pair: pair[0])
    return first_step if steps == 1 else mean_seconds(best, steps)


def step_times(rows, reward, settings, grouped=True, model=MODEL, lora=None):
    """Train in this process. Return when the first step began, and then when each step ended."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer
    from trl.trainer.utils import RepeatSampler

    ends = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            ends.append(time.monotonic())

        on_step_end = on_train_begin

    class Ungrouped(GRPOTrainer):
        def _get_train_sampler(self, dataset=None):
            return RepeatSampler(self.train_dataset, 1, len(rows), self.args.steps_per_generation, shuffle=False)

    usual = {
        "use_cpu": True,
        "bf16": False,  # autocast only adds casts to weights that are bf16 already
        "gradient_checkpointing": False,  # on by default, and here it only costs time
        "num_generations": 8,
        "lr_scheduler_type": "constant",
        "scale_rewards": "none",
        "shuffle_dataset": False,
        "max_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    with tempfile.TemporaryDirectory() as out:
        kind = GRPOTrainer if grouped else Ungrouped
        config, adapter = GRPOConfig(out, **usual | settings), lora and LoraConfig(**lora)
        trainer = kind(model, reward, config, Dataset.from_list(rows), callbacks=[Clock()], peft_config=adapter)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return ends
