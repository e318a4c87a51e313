"""The `rao` recipe, beside a flat agent with the same context limit and budget, which compacts its history instead."""

import tempfile

from benchmarks.common import conclude, lead, train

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
    low = lead("the recursive agent leads", *runs)
    conclude({"held-out success rises": runs[0].report["verdict"] == "improved", "the recursive agent wins": low > 0})


if __name__ == "__main__":
    main()
