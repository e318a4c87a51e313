"""List and search a run's episodes, of which there may be very many.

Each episode file is indexed once. To keep that fast, only the part of each line that comes before its turns is parsed.
"""

import hashlib
import json
import sys
import time
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from atoll.core.errors import UserError
from atoll.viewer.runs import READ_SECONDS, Json, Run, read_errors

PAGE = 50  # episodes
TURNS = b',"turns":['  # this cannot occur inside a JSON string, where its quotes would be escaped


@dataclass(slots=True)
class Row:
    """A root episode in the index. Its line and its descendants' lines are the `size` bytes of `file` from `start`."""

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
        """The address by which the page asks for this episode."""
        return f"{self.file}:{self.start}"


class Query(BaseModel):
    """The filters of the page's episode browser."""

    first: int | None = None  # the first step
    last: int | None = None  # the last step
    split: Literal["train", "eval"] | None = None
    env: str | None = None
    task: str | None = None  # an id, or words of the prompt
    least: float | None = None  # the lowest reward
    most: float | None = None  # the highest reward
    outcome: str | None = None
    page: int = Field(default=0, ge=0)

    def filter(self, rows: list[Row]) -> list[Row]:
        """In a shared file, which has no server, `matches` in static/data.js does the same."""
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
        """Return whether the episodes of this step or evaluation can match at all."""
        in_range = (self.first or 0) <= event["step"] and (self.last is None or event["step"] <= self.last)
        split = "eval" if event["type"] == "eval" else event.get("split", "train")
        return in_range and self.split in (None, split)


def search(run: Run, query: Query) -> Json:
    """Return a page of the matching episodes, the latest first.

    If indexing takes too long, the answer covers only some files, and `unread` counts the rest. The page asks again.
    """
    files = [file for file, event in reversed(run.episode_files.items()) if query.covers(event)]
    rows: list[Row] = []
    problems = []
    indexing_seconds = 0.0
    unread = len(files)
    for file in files:
        if indexing_seconds > READ_SECONDS:
            break
        started = time.monotonic()
        indexed_before = len(run.indexes)
        try:
            rows += rows_of(run, file)
        except UserError as error:
            problems.append(str(error))
        unread -= 1
        # Files that were already indexed cost no time, so that each request gets further than the last.
        if len(run.indexes) > indexed_before:
            indexing_seconds += time.monotonic() - started
    matches = query.filter(rows)
    shown = [list_entry(run, row) for row in matches[query.page * PAGE :][:PAGE]]
    return {"rows": shown, "count": len(matches), "unread": unread, "files": len(files), "problems": problems[:5]}


def rows_of(run: Run, file: str) -> list[Row]:
    """Return the index of one episode file, which is made on first use."""
    event = run.episode_files.get(file)
    if not event:
        raise UserError(f"the run has no episodes in {file}: their step may have been rolled back")
    key = (file, event["sha256"])
    if key not in run.indexes:
        with read_errors(file):
            data = run.read(file)
            run.indexes[key] = None  # so that a damaged file is not read again
            if _has_hash(data, event["sha256"]):
                run.indexes[key] = _index(file, event["step"], data)
    rows = run.indexes[key]
    if rows is None:
        raise UserError(f"{file} is damaged or was edited, so its episodes are left out")
    return rows


def _has_hash(data: bytes, sha256: str) -> bool:
    if hashlib.sha256(data).hexdigest() == sha256:
        return True
    # Copying the file may have changed its line endings.
    return hashlib.sha256(b"".join(line + b"\n" for line in data.splitlines())).hexdigest() == sha256


def _index(file: str, step: int, data: bytes) -> list[Row]:
    rows: list[Row] = []
    start = 0
    while start < len(data):
        newline = data.find(b"\n", start)
        end = newline + 1 if newline >= 0 else len(data)
        head = json.loads(data[start : data.index(TURNS, start, end)].decode() + "}")
        if head.get("parent"):
            rows[-1].size += end - start
        else:
            split, env, task, prompt = (sys.intern(head[key]) for key in ("split", "env", "task_id", "prompt"))
            # A single-turn task always stops for "turns", which is not worth showing as a limit.
            one_turn = head["stop"] == "turns" and data.count(b',"completion_ids":[', start, end) == 1
            outcomes = _outcomes(head, reached_limit=head["stop"] != "done" and not one_turn)
            rows.append(Row(file, start, end - start, step, split, env, task, prompt, head["reward"], outcomes))
        start = end
    return rows


def _outcomes(head: Json, reached_limit: bool) -> tuple[str, ...]:
    """Return the labels that the page filters by. The first is the episode's main result."""
    if head["status"] != "ok":
        result = head["status"]
    elif head["success"]:
        result = "solved"
    else:
        result = "ungraded" if head["reward"] is None else "unsolved"
    labels = [result, head["failure"], head["dropped"]]
    if head.get("crash"):
        labels.append("crashed")
    if reached_limit:
        labels.append("limit")
    return tuple(sys.intern(label) for label in labels if label)


def locate(run: Run, at: str) -> Row:
    file, _, start = at.rpartition(":")
    for row in rows_of(run, file):
        if str(row.start) == start:
            return row
    raise UserError(f"there is no episode at {at}")


def load(run: Run, row: Row) -> list[Json]:
    """Return the stored root episode and then its descendants. NaN becomes None, since a browser's JSON has no NaN."""
    lines = run.read(row.file, row.start, row.size).splitlines()
    return [json.loads(line, parse_constant=lambda _: None) for line in lines]


def list_entry(run: Run, row: Row) -> Json:
    """Return what the page shows of an episode in a list."""
    root, *descendants = load(run, row)
    turns = root["turns"]
    return {
        **{key: getattr(row, key) for key in ("at", "step", "split", "env", "task", "prompt", "reward", "outcomes")},
        "reply": turns[-1]["text"][:200] if turns else root["detail"],
        "turns": len(turns),
        "children": len(descendants),
        "hinted": bool(root.get("hint")),
    }


def pairs(run: Run) -> Json:
    """Return each held-out task's episodes under the base policy and under the latest policy that was evaluated.

    A task's `moved` is its change in successes. Tasks that gained come first, then those that lost, then the rest.
    """
    settings = run.start.get("evaluation")
    events = run.episode_files.values()
    evaluations = [event for event in events if event["type"] == "eval" and event["settings"] == settings]
    base = [event for event in evaluations if not event["step"]]
    if not base and run.report.gain is not None:
        # `eval --checkpoint` copies the base policy's figures from the training run, but not its episodes.
        return {"tasks": [], "elsewhere": True}
    if not base or len(base) == len(evaluations):
        return {"tasks": []}

    latest = max(reversed(evaluations), key=lambda event: event["step"])
    tasks: dict[tuple[str, str], Json] = {}
    for side, event in {"before": base[-1], "after": latest}.items():
        for row in rows_of(run, event["file"]):
            blank = {"env": row.env, "task": row.task, "prompt": row.prompt, "before": [], "after": [], "moved": 0}
            task = tasks.setdefault((row.env, row.task), blank)
            task[side].append({"at": row.at, "outcome": row.outcomes[0]})
            if row.outcomes[0] == "solved":
                task["moved"] += 1 if side == "after" else -1
    ordered = sorted(tasks.values(), key=lambda task: (not task["moved"], -task["moved"]))
    return {"tasks": ordered, "step": latest["step"]}
