"""The quickstart on two Ray nodes that share no files, while a rollout worker is killed. Needs root."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from atoll.model.settings import fetch
from atoll.store.folder import RunFolder
from benchmarks.common import ATOLL, MODEL, PLAIN_GRPO, ask, change, conclude
from tests.support.cluster import ADDRESS, namespace

PLACEMENT = [f"cluster.address={ADDRESS}", "cluster.learner_ranks=2", "cluster.rollout_workers=2", "sampler.replicas=2"]


def events(out, kind):
    return [event for event in RunFolder(Path(out)).log.live() if event["type"] == kind]


def main():
    with tempfile.TemporaryDirectory() as out, namespace() as space:
        space.start_nodes(hidden=[out, fetch(MODEL).parents[1]])
        start = time.monotonic()
        command = space.command(*ATOLL, "train", "quickstart", f"out={out}", *PLAIN_GRPO, *PLACEMENT, *sys.argv[1:])
        with subprocess.Popen(command, env=space.env) as process:
            while process.poll() is None and len(events(out, "step")) < 3:
                time.sleep(0.2)
            os.kill(next(event["pid"] for event in events(out, "placed") if event["part"] == "worker"), signal.SIGKILL)
        seconds, report, steps = time.monotonic() - start, ask("report", out), events(out, "step")
        replaced = [event["part"] for event in events(out, "replaced")]
    print(f"two nodes: {change(report)}, {seconds:.0f} s; replaced {replaced}; tasks {steps[-1]['account']}")
    conclude(
        {
            "a gain whose interval is clear of zero": report["verdict"] == "improved",
            "the worker was replaced": replaced == ["worker"],
            "no episode was lost to it": not any("worker" in step["failures"] for step in steps),
        }
    )


if __name__ == "__main__":
    main()
