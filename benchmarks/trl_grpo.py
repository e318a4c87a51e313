"""Time the steps of TRL's GRPOTrainer under each of several settings, each in a process of its own."""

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


def in_new_process(*arguments, **options):
    """Run `step_times` in a process of its own, so that no trial warms up another."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(step_times, *arguments, **options).result()


def candidates(size, precision, micro_batches, more=()):
    """Return the settings to try for a step of `size` episodes, by their names."""
    tried = {}
    choices = [(micro, attention, {}) for micro in micro_batches for attention in ("sdpa", "eager")]
    for micro, attention, options in choices + [(micro_batches[0], "sdpa", each) for each in more]:
        name = ", ".join([precision, f"micro-batches of {micro}", attention, *[*options][:1]])
        tried[name] = options | {
            "per_device_train_batch_size": micro,
            "gradient_accumulation_steps": size // micro,
            "model_init_kwargs": {"dtype": DTYPES[precision], "attn_implementation": attention},
        }
    return tried


def fastest(rows, reward, settings, tried, **options):
    """Return the time of the fastest first step among the `tried` settings, and those settings."""
    timed = []
    for name, chosen in tried.items():
        start, end = in_new_process(rows, reward, settings | chosen, **options)
        timed.append((end - start, settings | chosen))
        print(f"  TRL in {name}: {end - start:.1f} s", flush=True)
    return min(timed, key=lambda pair: pair[0])


def best_seconds(rows, reward, settings, precision, micro_batches, more=(), steps=1, grouped=True, **options):
    """Return the mean time of `steps` steps, which take all the `rows`, with the settings whose first step is fastest.

    TRL gets atoll's precision: bf16 is many times faster where atoll chooses it, and many times slower elsewhere.
    """
    tried = candidates(len(rows) // steps * (8 if grouped else 1), precision, micro_batches, more)
    first_step, best = fastest(rows, reward, settings, tried, grouped=grouped, **options)
    if steps == 1:
        return first_step
    times = in_new_process(rows, reward, best | {"max_steps": steps}, grouped=grouped, **options)
    return (times[-1] - times[0]) / steps


def step_times(rows, reward, settings, grouped=True, model=MODEL, lora=None, frozen_share=None, is_done=None):
    """Train in this process. Return when the first step began, and then when each step ended.

    Unless `grouped`, each row is rolled out once. `lora` holds the arguments of peft's config.
    `is_done` is given the trainer after each step, and may end the training. Its own time is left out.
    """
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer
    from trl.trainer.utils import RepeatSampler

    from atoll.model.loading import freeze_lower_layers

    ends = []

    class Clock(TrainerCallback):
        paused = 0.0

        def on_train_begin(self, *_, **__):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            ends.append(time.monotonic() - self.paused)

        def on_step_end(self, _arguments, _state, control, **__):
            self.on_train_begin()
            if is_done and is_done(trainer):
                control.should_training_stop = True
            self.paused = time.monotonic() - ends[-1]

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
        if frozen_share is not None:
            freeze_lower_layers(trainer.model, frozen_share)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return ends
