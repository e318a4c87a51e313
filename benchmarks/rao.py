"""The `rao` recipe, beside a flat agent with the same context limit and budget, which compacts its history instead."""

import tempfile
from statistics import fmean

from atoll.report.statistics import gain_interval
from benchmarks.common import conclude, train

FLAT = [
    "agent.delegation=",
    "agent.compaction={prompt='Doors?',keep_turns=0}",
    "envs.0.options={flat=true}",
    # RAO's credit for a tree of one episode, but with no filter that could stop the run, and more rollouts.
    "algorithm.name=rloo",
    "algorithm.tasks_per_step=4",
]


def main():
    runs = []
    for name, overrides in {"recursive": [], "flat": FLAT}.items():
        with tempfile.TemporaryDirectory() as out:
            runs.append(run := train("rao", out, *overrides))
        rollouts, tokens = (sum(step[key] for step in run.steps) for key in ("episodes", "sampled_tokens"))
        print(f"{name}: {run}; {rollouts} rollouts, {tokens} sampled tokens", flush=True)
    ours, flat = ([event for event in run.events if event["type"] == "eval"][-1] for run in runs)
    differences = [(a - b) / ours["samples"] for a, b in zip(ours["solved"], flat["solved"], strict=True)]
    low, high = gain_interval(differences)
    print(f"the recursive agent leads by {fmean(differences):+.3f} ({low:+.3f} to {high:+.3f})")
    conclude({"held-out success rises": runs[0].report["verdict"] == "improved", "the recursive agent wins": low > 0})


if __name__ == "__main__":
    main()
