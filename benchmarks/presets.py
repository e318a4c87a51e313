"""Every preset's held-out gain on the quickstart's tasks, from 384 episodes. Name presets to run only those."""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import atoll
from atoll.config.load import load
from atoll.store.folder import RunFolder
from benchmarks.common import conclude

COMMON = {
    "algorithm": {"tasks_per_step": 6, "group_size": 8, "lr": 3e-5},
    "concurrency": None,
    "model.frozen_share": None,
}
COMMON |= {"sampling.temperature": 0.8, "eval.samples": 1, "repeatable": True, "checkpoint.every": 100}
# Two updates a step, of 24 episodes each: with only one, no ratio leaves 1, and several losses are the same.
GROUPS = {"steps": 8, "algorithm.mini_batches": 2}
SINGLE = {"algorithm.group_size": 1, "algorithm.tasks_per_step": 24, "algorithm.lr_warmup": 5, "steps": 16}
CRITIC = load("sao").algorithm.critic.model_dump(exclude_defaults=True)
PRESETS = {
    "grpo": GROUPS,
    "dapo": GROUPS | {"algorithm.tasks_per_step": 4},  # it draws more tasks than it trains
    "dr_grpo": GROUPS,
    "rloo": GROUPS,
    "maxrl": GROUPS,
    "reinforce_pp": GROUPS,
    "gspo": GROUPS,
    "cispo": GROUPS,
    "gigpo": GROUPS,
    "ppo": GROUPS | {"algorithm.critic": CRITIC | {"warmup_steps": 1}},
    "sao": SINGLE | {"algorithm.critic": CRITIC | {"warmup_steps": 2}},
}


def main():
    targets = {}
    with tempfile.TemporaryDirectory() as scratch:
        base, out = Path(scratch, "base"), Path(scratch, "run")
        before = atoll.train("quickstart", COMMON | {"out": base, "steps": 0}).before
        print(f"Before: {before:.3f}\n\n| Preset | Episodes | After | Gain | CPU seconds |\n|---|---|---|---|---|")
        for name in sys.argv[1:] or PRESETS:
            # A run that has not trained may go on under another preset, and keeps its evaluation.
            shutil.copytree(base, out, ignore=shutil.ignore_patterns("model"))
            start = time.process_time()
            report = atoll.train("quickstart", COMMON | PRESETS[name] | {"out": out, "algorithm.name": name})
            episodes = sum(event["episodes"] for event in RunFolder.open(out).log.live() if event["type"] == "step")
            gain = "{:+.3f} ({:+.3f} to {:+.3f})".format(report.gain, *report.gain_ci95)
            seconds = time.process_time() - start
            print(f"| `{name}` | {episodes} | {report.after:.3f} | {gain} | {seconds:.0f} |", flush=True)
            targets[f"{name} learns"] = report.verdict == "improved"
            shutil.rmtree(out)
    conclude(targets)


if __name__ == "__main__":
    main()
