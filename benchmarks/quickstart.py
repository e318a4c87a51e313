"""The quickstart on eight seeds: its gain, its memory, and its time beside that of plain GRPO on seed 0.

It also measures the sampler's gap, and the time of `--help`.
"""

import statistics
import subprocess
import tempfile
import time

from benchmarks.common import ATOLL, PLAIN_GRPO, conclude, train

SEEDS = range(8)  # the settings were chosen on seeds from 100 up


def run(*overrides):
    with tempfile.TemporaryDirectory() as out:
        return train("quickstart", out, *overrides)


def help_seconds():
    start = time.monotonic()
    subprocess.run([*ATOLL, "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - start


def main():
    helping = statistics.median(help_seconds() for _ in range(9))
    print(f"atoll --help: {helping:.2f} s", flush=True)
    plain = run(*PLAIN_GRPO)
    print(f"plain GRPO, seed 0: {plain}", flush=True)
    runs = []
    for seed in SEEDS:
        runs.append(run(f"seed={seed}"))
        print(f"seed {seed}: {runs[-1]}", flush=True)
    again = run(*PLAIN_GRPO)  # a shared machine's speed drifts
    print(f"plain GRPO, seed 0: {again}", flush=True)
    plain_seconds = statistics.fmean([plain.seconds, again.seconds])
    exact = [each for each in runs if each.events[0]["precision"] == "fp32"]
    exact = exact or [run("model.precision=fp32", "steps=10", "eval=", "envs.0.eval_tasks=", "envs.0.hold_out=0")]
    gaps = [step["gap"]["0"] for each in exact for step in each.steps]
    gap = max(each["max"] for each in gaps)
    print(f"largest gap in fp32, over {sum(each['tokens'] for each in gaps)} tokens: {gap:.1e}")
    conclude(
        {
            "0.90 on each seed": all(each.report["after"] >= 0.9 for each in runs),
            "within 1.5 times plain GRPO's time": all(each.seconds <= 1.5 * plain_seconds for each in runs),
            "each interval clear of zero": all(each.report["gain_ci95"][0] > 0 for each in runs),
            "within 5 minutes": all(each.seconds <= 300 for each in runs),
            "under 6 GB": all(each.gigabytes < 6 for each in runs),
            "sampler and learner within 1e-3": gap < 1e-3,
            "--help in under half a second": helping < 0.5,
        }
    )


if __name__ == "__main__":
    main()
