"""The `distill` recipe, offline and on-policy: SmolLM2-360M teaches SmolLM2-135M, and held-out KL must fall."""

import tempfile

from benchmarks.common import conclude, train

WAYS = {"offline": [], "on-policy": ["algorithm.on_policy=true", "sampling.max_tokens=12"]}


def main():
    targets = {}
    for name, overrides in WAYS.items():
        with tempfile.TemporaryDirectory() as out:
            run = train("distill", out, *overrides)
        before, after = (each["kl_to_teacher"] for each in run.report["held_out"].values())
        print(f"{name}: KL to the teacher {before:.3f} to {after:.3f}, {run.seconds:.0f} s, {run.gigabytes:.1f} GB")
        targets[f"{name}, the KL falls"] = after < before
    conclude(targets)


if __name__ == "__main__":
    main()
