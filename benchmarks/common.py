"""Run the real command as a user would, and say which targets were met."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from atoll.model.settings import fetch
from atoll.report.statistics import gain_interval

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ATOLL = [sys.executable, "-m", "atoll"]
# These turn the quickstart into plain GRPO, to which the other ways to train are compared.
PLAIN_GRPO = [
    "algorithm={name='grpo', tasks_per_step=6, group_size=8, lr=3e-5}",
    "steps=24",
    "concurrency=",
    "model.frozen_share=",
]
NO_EVALUATION = ["eval={}", "envs.0.eval_tasks=", "envs.0.hold_out=0"]


@dataclass
class Trained:
    seconds: float  # from the command's start to its exit
    gigabytes: float  # peak resident memory
    report: dict
    events: list[dict]

    @property
    def steps(self):
        return [event for event in self.events if event["type"] == "step"]

    def __str__(self):
        return f"{change(self.report)}, {self.seconds:.0f} s, {self.gigabytes:.1f} GB, {self.events[0]['precision']}"


def change(report):
    low, high = report["gain_ci95"]
    return f"{report['before']:.3f} to {report['after']:.3f}, gain {report['gain']:+.3f} ({low:+.3f} to {high:+.3f})"


def ask(*words):
    return json.loads(subprocess.run([*ATOLL, *map(str, words), "--json"], check=True, stdout=subprocess.PIPE).stdout)


def train(recipe, out, *overrides, model=MODEL):
    fetch(model)  # the download is not timed
    start = time.monotonic()
    command = [*ATOLL, "train", str(recipe), f"out={out}", *overrides]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - start
    if status:
        sys.exit(output)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    events = [json.loads(line) for line in Path(out, "events.jsonl").read_text().splitlines()]
    return Trained(seconds, peak, ask("report", out), events)


def lead(who, *runs):
    """Print how far the first of two runs ends ahead, paired by task. Returns the low end of the interval."""
    ours, theirs = ([event for event in run.events if event["type"] == "eval"][-1] for run in runs)
    differences = [(a - b) / ours["samples"] for a, b in zip(ours["solved"], theirs["solved"], strict=True)]
    low, high = gain_interval(differences)
    print(f"{who} by {fmean(differences):+.3f} ({low:+.3f} to {high:+.3f})")
    return low


def conclude(targets):
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    sys.exit(not all(targets.values()))
