"""Ways to spend rollouts, at equal wall time on the quickstart's tasks: `python -m benchmarks.spending [SECONDS]`.

Each is the quickstart with one change. It trains until its steps have taken that long,
and then its model is evaluated on the held-out tasks.
"""

import argparse
import json
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import fmean

from atoll.model.settings import fetch
from benchmarks.common import ATOLL, MODEL, PLAIN_GRPO, ask

WAYS = {
    "quickstart": [],
    "grpo": PLAIN_GRPO,
    "no-replay": ["algorithm.replay="],
    "no-curriculum": ["algorithm.curriculum="],
    "no-maxrl": ["algorithm.name=grpo"],
    "observations": ["algorithm.observation_loss=0.1"],
    "growth": ["algorithm.group_size=8", "algorithm.max_group_size=32"],
}
NO_EVALUATION = ["eval=", "envs.0.eval_tasks=", "envs.0.hold_out=0"]


def steps_of(out):
    log = Path(out, "events.jsonl")
    whole_lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [event for event in map(json.loads, whole_lines) if event["type"] == "step"]


def train_for(seconds, out, overrides):
    """Interrupt the run after the step that ends nearest to `seconds`. It saves a checkpoint as it stops."""
    command = [*ATOLL, "train", "quickstart", f"out={out}", *NO_EVALUATION, *overrides, "steps=1000"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            taken = [step["seconds"] for step in steps_of(out)]
            if taken and sum(taken) + fmean(taken[-5:]) / 2 >= seconds:
                process.send_signal(signal.SIGTERM)
                break
            time.sleep(0.25)
    return steps_of(out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float, nargs="?", default=220)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=[*WAYS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    fetch(MODEL)
    for seed in arguments.seeds:
        for way in arguments.ways:
            with tempfile.TemporaryDirectory() as folder:
                steps = train_for(arguments.seconds, f"{folder}/train", [f"seed={seed}", *WAYS[way]])
                report = ask("eval", "quickstart", f"model.name={folder}/train", f"out={folder}/eval", f"seed={seed}")
            seconds, episodes = (sum(step[key] for step in steps) for key in ("seconds", "episodes"))
            spent = f"{len(steps)} steps, {episodes} episodes, {seconds:.0f} s"
            print(f"{way}, seed {seed}: {report['before']:.3f} after {spent}", flush=True)


if __name__ == "__main__":
    main()
