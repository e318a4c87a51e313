"""The quickstart with more steps and larger groups: the time from the command's start to a held-out pass@1 of 0.85.

Arguments are seeds, by default 0, 1 and 2.
"""

import math
import sys
import tempfile
import time

from atoll.model.settings import fetch
from benchmarks.common import MODEL, conclude, train

# With the recipe's groups of 8, the policy settles before it has ever solved three of the families, and stops at 0.73.
LONGER = ["steps=50", "algorithm.group_size=32", "algorithm.divide_by_std=true", "algorithm.lr=2.5e-5"]
LONGER += ["concurrency=256", "envs.0.sandbox=virtual", "eval.every=10"]


def seconds_to_mastery(seed):
    with tempfile.TemporaryDirectory() as out:
        started, run = time.time(), train("quickstart", out, *LONGER, f"seed={seed}")
    curve = [(each["step"], each["time"] - started, each["success"]) for each in run.events if each["type"] == "eval"]
    for step, seconds, success in curve:
        print(f"seed {seed}, step {step}, at {seconds:.0f} s: {success:.3f}", flush=True)
    return min((seconds for _, seconds, success in curve if success >= 0.85), default=math.inf)


def main():
    fetch(MODEL)
    conclude({"0.85 within 3 minutes on each seed": max(map(seconds_to_mastery, sys.argv[1:] or "012")) <= 180})


if __name__ == "__main__":
    main()
