"""The `compaction` recipe, beside the same run with its summaries left untrained."""

import tempfile

from benchmarks.common import conclude, lead, train


def main():
    runs = []
    for trained in ("true", "false"):
        with tempfile.TemporaryDirectory() as out:
            runs.append(train("compaction", out, f"algorithm.train_summaries={trained}"))
        print(f"train_summaries = {trained}: {runs[-1]}", flush=True)
    low = lead("trained summaries lead", *runs)
    conclude({"held-out success rises": runs[0].report["verdict"] == "improved", "trained summaries win": low > 0})


if __name__ == "__main__":
    main()
