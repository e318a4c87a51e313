"""The `compaction` recipe, beside the same run with its summaries left untrained."""

import tempfile
from statistics import fmean

from atoll.report.statistics import gain_interval
from benchmarks.common import conclude, train


def main():
    runs = []
    for trained in ("true", "false"):
        with tempfile.TemporaryDirectory() as out:
            runs.append(train("compaction", out, f"algorithm.train_summaries={trained}"))
        print(f"train_summaries = {trained}: {runs[-1]}", flush=True)
    ours, control = ([event for event in run.events if event["type"] == "eval"][-1] for run in runs)
    differences = [(a - b) / ours["samples"] for a, b in zip(ours["solved"], control["solved"], strict=True)]
    low, high = gain_interval(differences)
    print(f"trained summaries lead by {fmean(differences):+.3f} ({low:+.3f} to {high:+.3f})")
    conclude({"held-out success rises": runs[0].report["verdict"] == "improved", "trained summaries win": low > 0})


if __name__ == "__main__":
    main()
