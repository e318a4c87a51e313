"""Find episodes among very many. A file is read once, and of each line only what comes before its tokens is parsed."""

import hashlib
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from atoll.core.errors import UserError
from atoll.viewer.runs import PATIENCE, Json, Run, readable

PAGE = 50
TURNS = b',"turns":['  # no string holds this, since its quotes would be escaped


@dataclass(slots=True)
class Row:
    """A root episode. Its line and its descendants' are `size` bytes of `file`, from `start`."""

    file: str
    start: int
    size: int
    step: int
    split: str
    env: str
    task: str
    prompt: str
    reward: float | None
    outcomes: tuple[str, ...]

    @property
    def at(self) -> str:
        return f"{self.file}:{self.start}"


class Query(BaseModel):
    first: int | None = None
    last: int | None = None
    split: Literal["train", "eval"] | None = None
    env: str | None = None
    task: str | None = None  # an id, or words of the prompt
    least: float | None = None
    most: float | None = None
    outcome: str | None = None
    page: int = Field(default=0, ge=0)

    def keep(self, rows: list[Row]) -> list[Row]:
        """static/data.js does the same in a shared file."""
        if self.env:
            rows = [row for row in rows if row.env == self.env]
        if self.outcome:
            rows = [row for row in rows if self.outcome in row.outcomes]
        if self.least is not None:
            rows = [row for row in rows if row.reward is not None and row.reward >= self.least]
        if self.most is not None:
            rows = [row for row in rows if row.reward is not None and row.reward <= self.most]
        if self.task:
            words = self.task.lower()
            rows = [row for row in rows if row.task == self.task or words in row.prompt.lower()]
        return rows

    def covers(self, event: Json) -> bool:
        in_range = (self.first or 0) <= event["step"] and (self.last is None or event["step"] <= self.last)
        return in_range and self.split in (None, "eval" if event["type"] == "eval" else "train")


def search(run: Run, query: Query) -> Json:
    """The latest first. While `unread` is above 0, it is of the files read so far: ask again for more."""
    files = [file for file, event in reversed(run.stored.items()) if query.covers(event)]
    found: list[Row] = []
    problems, spent, unread = [], 0.0, len(files)
    for file in files:
        if spent > PATIENCE:
            break
        started, known, unread = time.monotonic(), len(run.known), unread - 1
        try:
            found += rows(run, file)
        except UserError as error:
            problems.append(str(error))
        spent += (len(run.known) > known) * (time.monotonic() - started)  # so that each request gets further
    found = query.keep(found)
    shown = [listed(row, load(run, row)) for row in found[query.page * PAGE :][:PAGE]]
    return {"rows": shown, "count": len(found), "unread": unread, "files": len(files), "problems": problems[:5]}


def rows(run: Run, file: str) -> list[Row]:
    if not (event := run.stored.get(file)):
        raise UserError(f"the run has no episodes in {file}: their step may have been rolled back")
    if (key := event["sha256"] + file) not in run.known:
        with readable(file):
            data, run.known[key] = run.read(file), None
            if event["sha256"] in (hashlib.sha256(each).hexdigest() for each in _as_written(data)):
                run.known[key] = _index(file, event["step"], data)
    if run.known[key] is None:
        raise UserError(f"{file} is damaged or was edited, so its episodes are left out")
    return run.known[key]


def _as_written(data: bytes) -> Iterator[bytes]:
    yield data
    yield b"".join(line + b"\n" for line in data.splitlines())  # a copy may have changed its line ends


def _index(file: str, step: int, data: bytes) -> list[Row]:
    found: list[Row] = []
    start = 0
    while start < len(data):
        end = data.find(b"\n", start) + 1 or len(data)
        head = json.loads(data[start : data.index(TURNS, start, end)].decode() + "}")
        if head.get("parent"):
            found[-1].size += end - start
        else:
            split, env, task, prompt = (sys.intern(head[key]) for key in ("split", "env", "task_id", "prompt"))
            # A task of one turn ends with it, and that is no limit.
            one_turn = head["stop"] == "turns" and data.count(b',"completion_ids":[', start, end) == 1
            outcomes = _outcomes(head, limited=head["stop"] != "done" and not one_turn)
            found.append(Row(file, start, end - start, step, split, env, task, prompt, head["reward"], outcomes))
        start = end
    return found


def _outcomes(head: Json, limited: bool) -> tuple[str, ...]:
    """The first is what became of it."""
    graded = "solved" if head["success"] else "ungraded" if head["reward"] is None else "unsolved"
    said = [graded if head["status"] == "ok" else head["status"], head["failure"], head["dropped"]]
    if head.get("crash"):
        said.append("crashed")
    return tuple(sys.intern(each) for each in [*said, "limit" * limited] if each)


def locate(run: Run, at: str) -> Row:
    file, _, start = at.rpartition(":")
    if row := next((row for row in rows(run, file) if str(row.start) == start), None):
        return row
    raise UserError(f"there is no episode at {at}")


def load(run: Run, row: Row) -> list[Json]:
    """The root as it is stored, then its descendants. JSON for a browser has no NaN."""
    lines = run.read(row.file, row.start, row.size).splitlines()
    return [json.loads(line, parse_constant=lambda _: None) for line in lines]


def listed(row: Row, tree: list[Json]) -> Json:
    turns = tree[0]["turns"]
    return {
        key: getattr(row, key) for key in ("at", "step", "split", "env", "task", "prompt", "reward", "outcomes")
    } | {
        "reply": turns[-1]["text"][:200] if turns else tree[0]["detail"],
        "turns": len(turns),
        "children": len(tree) - 1,
        "hinted": bool(tree[0].get("hint")),
    }


def pairs(run: Run) -> Json:
    """Each held-out task's episodes under the base policy and the latest one evaluated. Those that moved come first."""
    alike = [e for e in run.stored.values() if e["type"] == "eval" and e["settings"] == run.start.get("evaluation")]
    base = [event for event in alike if not event["step"]]
    if not base or len(base) == len(alike):
        # `eval --checkpoint` takes the base policy's figures from the run, and not its episodes.
        return {"tasks": []} | ({"elsewhere": True} if not base and run.report.gain is not None else {})
    sides = {"before": base[-1], "after": max(reversed(alike), key=lambda event: event["step"])}
    tasks: dict[tuple[str, str], Json] = {}
    for side, event in sides.items():
        for row in rows(run, event["file"]):
            blank = {"env": row.env, "task": row.task, "prompt": row.prompt, "before": [], "after": [], "moved": 0}
            task = tasks.setdefault((row.env, row.task), blank)
            task[side].append({"at": row.at, "outcome": row.outcomes[0]})
            task["moved"] += (row.outcomes[0] == "solved") * (1 if side == "after" else -1)
    ordered = sorted(tasks.values(), key=lambda task: (not task["moved"], -task["moved"]))
    return {"tasks": ordered, "step": sides["after"]["step"]}
