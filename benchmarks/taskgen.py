"""The `taskgen` recipe: how many proposals pass each stage of the gate, before training and after."""

import sys
import tempfile
from pathlib import Path
from statistics import fmean

from atoll.envs.taskgen.export import funnel, task_set
from atoll.store.folder import RunFolder
from benchmarks.common import conclude, train


def describe(name, episodes):
    counts = ", ".join(f"{count} {stage}" for stage, count in funnel(episodes).items())
    reward = fmean(episode.reward for episode in episodes)
    print(f"{name}: {counts}; {len(task_set(episodes))} distinct; mean reward {reward:.3f}")


def main():
    with tempfile.TemporaryDirectory() as out:
        print(run := train("taskgen", out, *sys.argv[1:]))
        episodes = [episode for episode in RunFolder.open(Path(out)).episodes() if episode.status == "ok"]
    for split, step in dict.fromkeys((episode.split, episode.step) for episode in episodes):
        describe(f"{split} {step}", [each for each in episodes if (each.split, each.step) == (split, step)])
    describe("all", episodes)
    conclude({"more held-out briefs get an accepted task": run.report["verdict"] == "improved"})


if __name__ == "__main__":
    main()
