"""Whole runs: a tiny model that must learn, and GRPO steps beside TRL's."""

import json
import random
import string
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

import atoll
from benchmarks import trl_grpo
from benchmarks.gpu.bench import Row

LEARNING_STEPS = 20
MIN_GAIN = 0.4  # a random model gets a reward of about 0.2
# Both atoll and TRL take this many steps that are not timed, and then this many that are.
WARM_UP, TIMED = 2, 3
LEARNING_RATE = 1e-6
STEP_TARGET = 3  # times as fast as TRL
TEMPLATE_TOKENS = 19  # what the chat template adds to a prompt


def letters(task, reply):
    """The reward is the share of a reply's first four characters that are letters."""
    return sum(character in string.ascii_letters for character in reply[:4]) / 4


def checksum(task, reply):
    """A random model's replies all differ in this reward, so no row has an advantage of zero and is skipped."""
    return random.Random(reply).random()


def _trl_checksum(completions, **_):
    return [checksum(None, message["content"]) for (message,) in completions]


def _prompts(count, length):
    return ["".join(random.Random(number).choices(string.ascii_lowercase, k=length)) for number in range(count)]


def _train(bench, prompts, grader, overrides):
    """Train as `atoll train` does. Return the report, and each step's event with the time at which it came."""
    steps = []

    def watch(event, _episodes):
        if event["type"] == "step":
            steps.append(event | {"ended": time.monotonic()})

    with tempfile.TemporaryDirectory(dir=bench.work) as folder:
        tasks, recipe = Path(folder, "tasks.jsonl"), Path(folder, "recipe.toml")
        tasks.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        recipe.write_text(f'out = "run"\n[[envs]]\nkind = "answer"\ntasks = "{tasks.name}"\n')
        values = {"envs.0.grader": f"{__name__}:{grader.__name__}", "sampling.cache_mb": bench.scale.cache_mb}
        report = atoll.train(recipe, bench.overrides | values | overrides, watcher=watch)
    return report, steps


def learns(bench, overrides):
    settings = {"steps": LEARNING_STEPS, "sampling.max_tokens": 4, "sampling.cache_mb": 64}
    settings |= {"algorithm.lr": 5e-3, "algorithm.tasks_per_step": 4, "algorithm.group_size": 8}
    report, steps = _train(bench, _prompts(16, 4), letters, settings | overrides)
    first, last = (fmean(step["reward"] for step in some) for some in (steps[:2], steps[-3:]))
    has_gap = any(finding.code == "sampler_gap" for finding in report.findings)
    result = f"reward {first:.2f} to {last:.2f}, and it must gain {MIN_GAIN}"
    if has_gap:
        result += "; the sampler and the learner disagree"
    words = " ".join(f"{key}={json.dumps(value)}" for key, value in overrides.items())
    what = f"it learns with `{words}`" if words else "it learns"
    bench.report(Row(what, result, last - first >= MIN_GAIN and not has_gap))


def _step_prompts(batch):
    return _prompts(batch.prompts * (WARM_UP + TIMED), batch.prompt_length - TEMPLATE_TOKENS)


def _typical_step(ends):
    """Return the median of the timed steps, given when each step ended."""
    assert len(ends) == WARM_UP + TIMED
    return median(end - start for start, end in pairwise(ends[WARM_UP - 1 :]))


def atoll_step(bench):
    batch = bench.scale.step
    settings = {"steps": WARM_UP + TIMED, "sampling.max_tokens": batch.reply_length, "algorithm.lr": LEARNING_RATE}
    settings |= {"algorithm.tasks_per_step": batch.prompts, "algorithm.group_size": batch.replies}
    _, steps = _train(bench, _step_prompts(batch), checksum, settings)
    seconds = _typical_step([step["ended"] for step in steps])
    what = f"a GRPO step of {batch.prompts} × {batch.replies} replies of {batch.reply_length} tokens"
    tokens = fmean(step["flat_tokens"] for step in steps)
    result = f"{seconds:.2f} s for {tokens:,.0f} tokens with the prompts, {bench.peak_memory()}"
    bench.report(Row(what, result, figures={"step": seconds}))


def trl_step(bench, continuous):
    """TRL keeps its weights in the precision under test, which is its fastest, while atoll also has fp32 masters."""
    batch = bench.scale.step
    micro_batch = 2 * batch.replies
    settings = {
        "use_cpu": bench.scale.device == "cpu",
        "model_init_kwargs": {"dtype": trl_grpo.DTYPES[bench.scale.precision], "attn_implementation": "sdpa"},
        "max_steps": WARM_UP + TIMED,
        "learning_rate": LEARNING_RATE,
        "max_completion_length": batch.reply_length,
        "num_generations": batch.replies,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch.prompts * batch.replies // micro_batch,
    }
    if continuous:
        settings |= trl_grpo.continuous_batching(
            batch.prompts * batch.replies, batch.prompt_length + batch.reply_length
        )
    rows = [{"prompt": [{"role": "user", "content": prompt}]} for prompt in _step_prompts(batch)]
    _, *ends = trl_grpo.step_times(rows, _trl_checksum, settings, model=str(bench.folder))
    seconds = _typical_step(ends)
    what = f"the same in TRL, with {'continuous batching' if continuous else '`generate`'}"
    result = f"{seconds:.2f} s, {bench.peak_memory()}"
    if "step" not in bench.figures:  # atoll's own section failed
        bench.report(Row(what, result))
        return
    ratio = seconds / bench.figures["step"]
    bench.measured(what, f"{result}; atoll is {ratio:.1f} times as fast", f"{STEP_TARGET} times", ratio >= STEP_TARGET)
