"""Projects, each with the faults that can befall it. Whatever ends is started again with the same command."""

import json
import os
import resource
import shutil
import signal
import socket
import sys
import time
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil
import tomli_w

from atoll import cli
from atoll.report.gate_logs import from_runs
from atoll.store import checkpoints
from atoll.store.objects import cache
from atoll.store.places import open_run
from benchmarks.soak import user
from benchmarks.soak.audit import audit
from benchmarks.soak.watch import Broken, Life, check_orphans, until


def _atoll(words):
    sys.argv = ["atoll", *words]
    cli.main()


class Scene:
    """It works in the working folder. `runs` has the `out` of each command that trains."""

    faults = ()
    long_lived = False

    def __init__(self, model, tasks, random, memory):
        self.random, self.memory, self.lives, self.helpers = random, memory, {}, []
        self.commands, self.runs = {"run": ["train", "recipe.toml"]}, {"run": "run"}
        self.recipe = {
            "out": "run",
            "steps": tasks,
            "max_lag": 1,
            "model": {"name": str(model), "precision": "fp32"},
            "sampling": {"max_tokens": 4},
            "agent": {"kind": "function", "function": "benchmarks.soak.user:agent"},
            "algorithm": {"tasks_per_step": 2, "group_size": 2, "lr": 1e-5},
            "checkpoint": {"every": 2, "keep": 3},
            "gateway": {"workers": 1},
            "envs": [{"kind": "answer", "tasks": "tasks.jsonl"}],
        }
        self.set_up()
        row = {"answer": "1", "check": "grep -q 1 answer"}
        Path("tasks.jsonl").write_text("\n".join(json.dumps({"prompt": f"task {n}", **row}) for n in range(tasks)))
        Path("recipe.toml").write_text(tomli_w.dumps(self.recipe))

    def set_up(self):
        pass

    def folder(self, name="run"):
        return Path(self.runs[name])

    def steps(self, name="run"):
        """The last few in the event log."""
        with suppress(FileNotFoundError), (self.folder(name) / "events.jsonl").open("rb") as event_log:
            event_log.seek(max(0, event_log.seek(0, os.SEEK_END) - 2**15))
            return [
                json.loads(line) for line in event_log.read().split(b"\n")[:-1] if line.startswith(b'{"type": "step"')
            ]
        return []

    def size(self):
        """The step that the first run has reached, and its megabytes."""
        name = next(iter(self.runs))
        return self.steps(name)[-1]["step"], self.lives[name].process.memory_info().rss / 1e6

    def start(self):
        for name in self.commands.keys() - self.lives.keys():
            self.lives[name] = Life(_atoll, self.commands[name])

    def wait(self, what, condition):
        """Meanwhile, nothing may end."""

        def met():
            for name, life in self.lives.items():
                if life.status is not None:
                    raise Broken(f"the {name} ended with status {life.status}:\n{life.output[-3000:]}")
            return condition()

        return until(what, met)

    def recover(self, steps=2):
        since = time.time()
        self.start()
        for name in self.runs:
            self.wait("more steps", lambda name=name: sum(e["time"] > since for e in self.steps(name)) >= steps)
            self.memory.note("run", self.lives[name].process)
            for worker in self.lives[name].below("atoll.gateway.worker"):
                self.memory.note("gateway worker", worker)

    def ended(self, name, *statuses):
        life = self.lives.pop(name)
        until(f"the {name} to end", lambda: life.status is not None)
        if life.status not in statuses or "Traceback" in life.output:
            raise Broken(f"the {name} ended with status {life.status}:\n{life.output[-3000:]}")
        check_orphans([*self.lives.values(), *self.helpers])
        return life.output

    def kill(self, name="run"):
        self.lives[name].process.kill()
        self.ended(name, -signal.SIGKILL)

    def part(self, word):
        """One of the run's processes."""
        return self.random.choice(self.wait(word, lambda: self.lives["run"].below(word)))

    def finish(self):
        for name in self.runs:
            self.kill(name)
        last = max(self.steps(name)[-1]["step"] for name in self.runs) + 4
        for name in self.runs:
            self.commands[name].append(f"steps={last}")
        self.start()
        for name in self.commands:
            self.ended(name, 0)
        trained = [task for out in self.runs.values() for task in audit(open_run(out))]
        if len(trained) != len(set(trained)):
            raise Broken("trained twice, by two islands")
        if failures := from_runs([*self.runs.values()]).failures:
            raise Broken(f"the gate fails: {failures}")
        return last * len(self.runs)

    def killed_run(self):
        self.kill()

    def run_killed_as_it_resumes(self):
        self.kill()
        self.start()
        time.sleep(self.random.uniform(0, 2))
        self.kill()


class Local(Scene):
    """An outside agent in bubblewrap, with a judge."""

    faults = (
        *("killed_run", "run_killed_as_it_resumes", "terminated_run", "killed_gateway_worker", "full_disk"),
        *("torn_event_log", "damaged_checkpoint", "dead_judge"),
    )

    def set_up(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.helpers = [Life(user.judge, self.listener)]
        url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/v1"
        self.recipe["taste"] = {"models": [{"name": "judge", "url": url, "timeout": 1, "retries": 0}]}
        self.recipe["envs"][0] |= {"kind": "shell", "sandbox": "bubblewrap"}

    def terminated_run(self):
        self.lives["run"].process.terminate()
        self.ended("run", 130)

    def killed_gateway_worker(self):
        self.part("atoll.gateway.worker").kill()
        self.ended("run", 1)

    def full_disk(self):
        """No file may grow past a size: about the event log's, or one that only a checkpoint exceeds."""
        event_log = (self.folder() / "events.jsonl").stat().st_size
        size = self.random.choice([0, event_log + self.random.randrange(4000), 50_000])
        self.lives["run"].process.rlimit(resource.RLIMIT_FSIZE, (size, size))
        self.ended("run", 1)

    def torn_event_log(self):
        self.kill()
        data = (event_log := self.folder() / "events.jsonl").read_bytes()
        event_log.write_bytes(data[: -self.random.randint(1, len(data.splitlines()[-1]))])

    def damaged_checkpoint(self):
        self.recover(4)  # so that there is a whole one before it
        self.kill()
        files = sorted(file for file in checkpoints.latest(self.folder() / "checkpoints")[0].path.rglob("*.*"))
        data = (file := self.random.choice(files)).read_bytes()
        at = self.random.randrange(len(data))
        flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        file.write_bytes(self.random.choice([flipped, flipped, data[:at]]))

    def dead_judge(self):
        since = time.time()
        self.helpers[0].process.kill()
        self.wait(
            "a step without the judge",
            lambda: any(e["time"] > since and e.get("taste", {}).get("fallbacks") for e in self.steps()),
        )
        until("the judge to end", lambda: self.helpers[0].status is not None)
        self.helpers = [Life(user.judge, self.listener)]


class Lasting(Local):
    """The faults that one process must live through."""

    faults = ("killed_sandbox", "hung_sandbox", "gigabyte_of_output")
    long_lived = True

    def _sandbox(self, number):
        """Send the signal to bubblewrap or to its shell, under a command."""

        def send():
            with suppress(psutil.Error, IndexError):
                above = [*takewhile(lambda each: each != run, self.part("sleep 0.2").parents())]
                wrap, shell = above[-1], above[-2]
                if wrap.parent() == run:  # so it is ours
                    target = shell if number == signal.SIGSTOP else self.random.choice([shell, wrap])
                    target.send_signal(number)
                    return target

        run = self.lives["run"].process
        target = self.wait("a sandbox at work", send)
        self.wait("the sandbox to be removed", lambda: not target.is_running())

    def killed_sandbox(self):
        self._sandbox(signal.SIGKILL)

    def hung_sandbox(self):
        self._sandbox(signal.SIGSTOP)

    def gigabyte_of_output(self):
        Path(user.FLOOD).touch()
        self.wait("the agent to run the command", lambda: not os.path.exists(user.FLOOD))
        self.recover(3)


class Remote(Scene):
    """A run at a URL, graded in worker processes."""

    faults = ("killed_grader_worker", "storage_errors", "lost_machine")

    def set_up(self):
        self.runs["run"] = self.recipe["out"] = f"soak://{os.getcwd()}/bucket"
        self.recipe["envs"][0]["grader"] = "math"

    def folder(self, name="run"):
        return cache("runs", self.runs[name])

    def killed_grader_worker(self):
        self.part("atoll.envs.graders.workers").kill()

    def storage_errors(self):
        Path(user.OUTAGE).touch()
        self.wait("uploads to fail", lambda: len(Path(user.OUTAGE).read_text().split()) >= 2)
        os.remove(user.OUTAGE)
        self._uploaded()

    def _uploaded(self):
        size, event_log = (self.folder() / "events.jsonl").stat().st_size, Path("bucket/events.jsonl")
        self.wait("an upload", lambda: event_log.stat().st_size > size)

    def lost_machine(self):
        """With its disk."""
        self._uploaded()
        time.sleep(self.random.uniform(0, 5))
        self.kill()
        shutil.rmtree(self.folder())


class Islands(Scene):
    faults = ("killed_island", "killed_syncer")

    def set_up(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.recipe["islands"] = {"interval": 2, "syncer": f"http://127.0.0.1:{self.listener.getsockname()[1]}"}
        self.runs = {f"island {n}": f"island-{n}" for n in range(2)}
        self.commands = {
            name: ["train", "recipe.toml", f"out={out}", f"islands.index={out[-1]}"] for name, out in self.runs.items()
        }
        self.commands["syncer"] = ["syncer", "recipe.toml", "--fd", str(self.listener.fileno())]

    def killed_island(self):
        self.kill(self.random.choice([*self.runs]))

    def killed_syncer(self):
        self.kill("syncer")
