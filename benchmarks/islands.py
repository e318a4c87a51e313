"""Islands in network namespaces of their own, each 100 ms and 200 Mbit/s from the syncer. Needs Linux and root.

`gain` trains the `islands` recipe, and one learner on as many episodes. `faults` breaks eight islands of a tiny model.
"""

import argparse
import json
import math
import os
import re
import resource
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from safetensors import safe_open

from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.model.settings import fetch
from benchmarks.common import ATOLL, change, conclude, train
from benchmarks.links import Link, Namespace


class Fleet(ExitStack):
    """A syncer and its islands, started as a user would on separate machines."""

    def __init__(self, folder, recipe, overrides):
        super().__init__()
        self.folder, self.words, self.processes = folder, [str(recipe), *overrides], {}
        self.variables = {"ATOLL_SECRET": secrets.token_hex(16)} | dict(os.environ)
        self.recipe = load(recipe, parse_overrides(overrides))
        fetch(self.recipe.model.name)  # the islands cannot reach the hub
        self.indices, self.hub = range(self.recipe.islands.count), Namespace()
        self.links = [Link(self.hub, index) for index in self.indices]
        self.outs = [folder / f"island-{index}" for index in self.indices]

    def start(self, *names):
        threads = str(max(1, len(os.sched_getaffinity(0)) // len(self.indices)))
        for name in names:
            if name == "syncer":
                place, words = self.hub, ["syncer", *self.words, "--host=0.0.0.0", f"--folder={self.folder}/syncer"]
            else:
                place, words = self.links[name].inside, ["train", *self.words, f"out={self.outs[name]}"]
                words += [f"islands.index={name}", f"islands.syncer=http://{self.links[name].address}:7600"]
            with (self.folder / f"{name}.log").open("a") as log:
                options = {"stdout": log, "stderr": log, "env": self.variables | {"OMP_NUM_THREADS": threads}}
                self.processes[name] = place.call(subprocess.Popen, [*ATOLL, *words], **options)
            self.callback(self.processes[name].kill)

    def kill(self, name):
        (process := self.processes.pop(name)).kill()
        process.wait()

    def until(self, condition):
        while not condition():
            for name, process in self.processes.items():
                if process.poll():
                    sys.exit(f"{name} failed:\n{(self.folder / f'{name}.log').read_text()}")
            time.sleep(0.5)

    def finish(self):
        """Returns what the gate says."""
        self.until(lambda: all(process.poll() == 0 for process in self.processes.values()))
        return self.ask("gate", *self.outs)

    def ask(self, *words):
        return json.loads(subprocess.run([*ATOLL, *words, "--json"], stdout=subprocess.PIPE, env=self.variables).stdout)

    def events(self, index, kind):
        event_log = self.outs[index] / "events.jsonl"
        lines = event_log.read_text().split("\n")[:-1] if event_log.exists() else []
        return [event for event in map(json.loads, lines) if event["type"] == kind]


def trained_parameters(out):
    count = 0
    for path in max(out.glob("checkpoints/step-*")).glob("*/weights.safetensors"):
        with safe_open(path, "np") as file:
            count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return count


def gain(folder, options):
    with Fleet(folder, options.recipe, options.both + options.overrides) as fleet:
        fleet.start("syncer", *fleet.indices)
        proof = fleet.finish()
    gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print(f"the largest process peaked at {gigabytes:.1f} GB")
    recipe, report = fleet.recipe, fleet.ask("report", fleet.outs[0])
    gradients = 4 * trained_parameters(fleet.outs[0]) * recipe.steps  # in each direction
    waits, savings, episodes = [], [], 0
    for index, link in enumerate(fleet.links):
        steps, (end,) = fleet.events(index, "step"), fleet.events(index, "synced")
        seconds = end["time"] - steps[0]["time"] + steps[0]["seconds"]
        waits.append((sum(step["sync"]["waited"] for step in steps) + end["waited"]) / seconds)
        savings += [gradients / count for count in link.bytes.values()]
        episodes += sum(step["episodes"] for step in steps)
        print(
            f"island {index}: {seconds:.0f} s from the first step to the final weights, {waits[-1]:.1%} of it waiting "
            f"({end['waited']:.1f} s at the end); sent {link.bytes['sent'] / 1e6:.1f} MB and received "
            f"{link.bytes['received'] / 1e6:.1f} MB, {savings[-2]:.1f} and {savings[-1]:.1f} times under "
            f"{gradients / 1e6:.0f} MB of fp32 gradients"
        )
    rounds = min(end["rounds"].values())
    print(f"islands: {change(report)}, {episodes} episodes, {rounds} rounds or more of each fragment", flush=True)

    size = recipe.algorithm.tasks_per_step * recipe.islands.count
    same = [f"steps={recipe.steps}", f"seed={recipe.seed}", f"algorithm.tasks_per_step={size}"]
    same += [f"model.frozen_share={recipe.model.frozen_share or ''}"]
    same += [f"algorithm.{key}={getattr(recipe.algorithm, key) or ''}" for key in ("lr", "lr_half_life")]
    single = train(options.single, options.single_out or folder / "single", *options.both, *same)
    print(f"one learner: {single}, {sum(step['episodes'] for step in single.steps)} episodes")
    return {
        "90% of one learner's gain": report["gain"] >= 0.9 * single.report["gain"] > 0,
        "on the same number of episodes": episodes == sum(step["episodes"] for step in single.steps),
        "4 GB for each island": gigabytes <= 4,
        "five rounds": rounds >= 5,
        "waiting under 10% of the time": max(waits) < 0.1,
        "30 times fewer bytes, each way": min(savings) >= 30,
        "the gate passes": proof["proven"],
    }


def faults(folder, options):
    from tests.support.models import tiny_model
    from tests.support.runs import Project

    project = Project(folder, tiny_model(folder / "tiny"))
    project.tasks([{"delay": 0.5}] * 64)
    words = "steps=80 checkpoint.every=8 algorithm.name=sao algorithm.critic.warmup_steps=0 algorithm.lr=1e-3"
    words += " islands.count=8 islands.quorum=5 islands.grace=2 islands.interval=4 islands.transport=int4"
    with Fleet(folder, project.path, words.split()) as fleet:

        def reach(step, *indices):
            fleet.until(lambda: all(len(fleet.events(index, "step")) >= step for index in indices))

        fleet.start("syncer", *fleet.indices)
        reach(12, 7)
        fleet.kill(7)
        fleet.links[6].cut, cut_at = True, len(fleet.events(0, "step"))
        reach(cut_at + 16, 0)
        fleet.links[6].cut = False
        fleet.start(7)
        reach(cut_at + 32, 0)
        fleet.kill("syncer")
        time.sleep(5)
        fleet.start("syncer")
        proof = fleet.finish()
    ends = [fleet.events(index, "synced")[-1] for index in fleet.indices]
    for index, end in enumerate(ends):
        outcomes = Counter(each["outcome"] for step in fleet.events(index, "step") for each in step["sync"]["landed"])
        lives = [start["resumed"] for start in fleet.events(index, "start")]
        print(f"island {index}: started at {lives}, ended at step {end['step']}, {dict(outcomes)}, {end['weights']}")
    rounds = re.findall(r"^(\S+) round (\d+): (.*)$", (folder / "syncer.log").read_text(), re.MULTILINE)
    counted = Counter((name, *each) for name, _, steps in rounds for each in json.loads(steps).items())
    print(f"{len(rounds)} rounds counted {counted.total()} contributions")
    return {
        "eight islands have one hash": len({json.dumps(end["weights"]) for end in ends}) == 1,
        "no round was closed twice": len({each[:2] for each in rounds}) == len(rounds),
        "no contribution was counted twice": max(counted.values()) == 1,
        "the gate passes on the eight event logs": proof["proven"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="key=value, for the islands of `gain`")
    parser.add_argument("--only", choices=["gain", "faults"])
    parser.add_argument("--both", action="append", default=[], help="key=value, for the one learner too")
    parser.add_argument("--recipe", default="islands")
    parser.add_argument("--single", default="sao", help="the one learner's recipe")
    parser.add_argument("--single-out", help="its run folder: if that has finished, it is not trained again")
    parser.add_argument("--keep", type=Path, help="a new folder to leave the runs and logs in")
    options, targets = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as temporary:
        for part in (gain, faults):
            if options.only in (None, part.__name__):
                (folder := (options.keep or Path(temporary)).absolute() / part.__name__).mkdir(parents=True)
                targets |= part(folder, options)
    conclude(targets)


if __name__ == "__main__":
    main()
