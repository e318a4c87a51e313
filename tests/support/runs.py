"""Whole runs of a tiny model, in an environment that a task's row can make slow or broken."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import tomli_w

import atoll
from atoll.store.folder import RunFolder


class Letters(atoll.Session):
    """Two turns, and a reward for the share of low token ids, which a random model can learn to raise."""

    def __init__(self, task):
        self.messages, self.row = task.messages(), task.data

    async def act(self, reply):
        await asyncio.sleep(self.row.get("delay", 0))
        while (gate := self.row.get("wait_for")) and not os.path.exists(gate):
            Path(f"{gate}.asked").touch()
            await asyncio.sleep(0.05)
        images = [atoll.Image.from_uri(uri) for uri in self.row.get("screens", ())]
        return atoll.Observation(self.row.get("observation", "more"), images=images)

    async def grade(self, reply, episode):
        if self.row.get("outage"):
            raise atoll.Outage("the grader broke")
        if self.row.get("crash"):
            raise ZeroDivisionError("the grader broke")
        ids = [token for turn in episode.turns for token in turn.completion_ids]
        return self.row.get("reward", sum(token < 130 for token in ids) / len(ids))


class Environment:
    @asynccontextmanager
    async def open(self, task):
        yield Letters(task)


class Project:
    """A recipe and its task files in a folder."""

    def __init__(self, folder, model):
        self.folder, self.path, self.out = folder, folder / "recipe.toml", folder / "run"
        self.values = {
            "out": "run",
            "steps": 2,
            "model": {"name": str(model), "precision": "fp32"},
            "sampling": {"max_tokens": 4},
            "agent": {"max_turns": 2},
            "algorithm": {"tasks_per_step": 2, "group_size": 4, "lr": 1e-2},
            "envs": [{"kind": f"{__file__}:Environment", "tasks": "train.jsonl", "threshold": 0.6}],
        }
        self.tasks([{}] * 20)

    def tasks(self, rows, key="tasks"):
        name = "train" if key == "tasks" else "test"
        lines = [json.dumps({"id": f"{name}{n}", "prompt": f"{name} {n}", **row}) for n, row in enumerate(rows)]
        (self.folder / f"{name}.jsonl").write_text("\n".join(lines))
        self.values["envs"][0][key] = f"{name}.jsonl"
        self.path.write_text(tomli_w.dumps(self.values))

    def hold_out(self, count=6, **row):
        self.tasks([row] * count, "eval_tasks")

    def train(self, *words, watcher=None):
        from atoll.config.overrides import parse_overrides

        return atoll.train(self.path, parse_overrides(words), watcher=watcher)

    def start(self, *words, **options):
        command = [sys.executable, "-m", "atoll", "train", self.path, *words]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)

    def wait_for(self, process, kind, step):
        """Until the running command has put such an event in the event log."""
        while not (self.out / "events.jsonl").exists() or not any(e["step"] >= step for e in self.events(kind)):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.01)

    def events(self, kind, out=None):
        return [event for event in RunFolder.open(Path(out or self.out)).log.live() if event["type"] == kind]

    def episodes(self, out=None):
        return list(RunFolder.open(Path(out or self.out)).episodes())

    def state(self, out=None):
        """The hash of each file in the last checkpoint: weights and optimizers."""
        return json.loads(max(Path(out or self.out).glob("checkpoints/step-*/state.json")).read_text())["files"]

    def snapshot(self):
        return {file: file.read_bytes() for file in self.out.rglob("*") if file.is_file()}


def kill(process):
    os.kill(process.pid, signal.SIGKILL)
    process.communicate()
