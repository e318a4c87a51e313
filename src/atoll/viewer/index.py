"""Index a run's episode files. Each is read once, and what the filters need of its episodes is kept in memory."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from pydantic_core import from_json

from atoll.core.errors import UserError
from atoll.core.limits import cut_short, used_its_tasks_turns
from atoll.viewer.runs import Json, Run, read_errors
from atoll.viewer.text_search import Corpus, Search, passages

MAX_SEARCHES = 8  # whose results are remembered
# Most of a file is these numbers, which the index does not need. The pattern cannot occur inside a JSON string, where
# its quotes would be escaped.
TOKENS = re.compile(rb',"new_ids":\[[0-9,]*+\],"completion_ids":\[[0-9,]*+\],"logprobs":\[[-+.,0-9e]*+\]')


@dataclass(slots=True)
class Row:
    """A root episode in the index. Its line and its descendants' lines are the `size` bytes of `file` from `start`."""

    file: str
    start: int
    size: int
    id: str
    group: str
    step: int
    split: str
    env: str
    task: str
    prompt: str
    reward: float | None
    verified: float | None  # the reward before a taste judge scaled it
    outcomes: tuple[str, ...]
    limits: tuple[str, ...]  # those that cut it short, and "task_turns" if it used all that its task allows
    hinted: bool
    judged: str  # "yes", "no", or "failed" if a judge was asked and gave no score
    score: float | None  # from an environment's judge
    taste: float | None
    children: int

    @property
    def at(self) -> str:
        """The address by which the page asks for this episode."""
        return f"{self.file}:{self.start}"


@dataclass
class FileIndex:
    rows: list[Row]
    corpus: Corpus | None  # None if there was no room for it
    # The page repeats a search as it pages and as a run grows, and several pages may be open.
    found: dict[Search, list[Row]] = field(default_factory=dict)


def rows_of(run: Run, file: str, search: Search | None = None) -> list[Row]:
    """Return the root episodes of one file, or those that match `search`. The file is indexed on first use."""
    event = run.episode_files.get(file)
    if not event:
        raise UserError(f"the run has no episodes in {file}: their step may have been rolled back")
    key = (file, event["sha256"])
    corpus = None
    if key not in run.indexes:
        indexed = _read(run, file)
        run.indexes[key] = None  # so that a damaged file is not read again
        if indexed:
            rows, corpus = indexed
            run.indexes[key] = FileIndex(rows, corpus if corpus.reserve_memory() else None)
    index = run.indexes[key]
    if index is None:
        raise _damaged(file)
    if not search:
        return index.rows

    if search not in index.found:
        corpus = corpus or index.corpus
        if not corpus:
            indexed = _read(run, file)
            if not indexed:
                raise _damaged(file)
            _, corpus = indexed
        if len(index.found) == MAX_SEARCHES:
            del index.found[next(iter(index.found))]
        index.found[search] = [index.rows[number] for number in corpus.episodes_with(search)]
    return index.found[search]


def is_ready(run: Run, file: str, search: Search | None) -> bool:
    """Return whether `rows_of` has its answer already."""
    key = (file, run.episode_files[file]["sha256"])
    if key not in run.indexes:
        return False
    index = run.indexes[key]
    return not index or not search or search in index.found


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


def _damaged(file: str) -> UserError:
    return UserError(f"{file} is damaged or was edited, so its episodes are left out")


def _read(run: Run, file: str) -> tuple[list[Row], Corpus] | None:
    """Return None if the file is not the one that the event log names."""
    event = run.episode_files[file]
    with read_errors(file):
        data = run.read(file)
        if not _has_hash(data, event["sha256"]):
            return None
        rows, texts = [], []
        for start, size, tree in _trees(data):
            rows.append(_row(file, start, size, event["step"], tree))
            texts.append(passages(tree))
        return rows, Corpus(texts)


def _has_hash(data: bytes, sha256: str) -> bool:
    if hashlib.sha256(data).hexdigest() == sha256:
        return True
    # Copying the file may have changed its line endings.
    return hashlib.sha256(b"".join(line + b"\n" for line in data.splitlines())).hexdigest() == sha256


def _trees(data: bytes) -> Iterator[tuple[int, int, list[Json]]]:
    """Yield each root episode with its descendants, after the start and the size of their lines."""
    tree: list[Json] = []
    start = end = 0
    for line in data.splitlines(keepends=True):
        node = _parse(TOKENS.sub(b"", line))
        if tree and not node.get("parent"):
            yield start, end - start, tree
            tree, start = [], end
        tree.append(node)
        end += len(line)
    if tree:
        yield start, end - start, tree


def _parse(line: bytes) -> Json:
    """Pydantic's parser is twice as fast as the standard one, but refuses lone surrogates and very deep nesting."""
    try:
        return from_json(line)
    except ValueError:
        return json.loads(line)


def _row(file: str, start: int, size: int, step: int, tree: list[Json]) -> Row:
    root = tree[0]
    group, split, env, task, prompt = (sys.intern(root[key]) for key in ("group", "split", "env", "task_id", "prompt"))
    limits = cut_short(root)
    outcomes = _outcomes(tree, was_cut_short=bool(limits))
    if used_its_tasks_turns(root):
        limits.append("task_turns")
    return Row(
        file=file,
        start=start,
        size=size,
        id=root["id"],
        group=group,
        step=step,
        split=split,
        env=env,
        task=task,
        prompt=prompt,
        reward=root["reward"],
        verified=root["reward"] if root.get("verifier_reward") is None else root["verifier_reward"],
        outcomes=outcomes,
        limits=tuple(map(sys.intern, limits)),
        hinted=root.get("hint") is not None,
        judged=_judged(root),
        score=root.get("judgement", {}).get("score"),
        taste=root.get("taste"),
        children=len(tree) - 1,
    )


def _outcomes(tree: list[Json], was_cut_short: bool) -> tuple[str, ...]:
    """Return the labels that the page filters by. The first is the episode's main result."""
    root, *descendants = tree
    if root["status"] != "ok":
        result = root["status"]
    elif root["success"]:
        result = "solved"
    else:
        result = "ungraded" if root["reward"] is None else "unsolved"
    labels = [result, root["failure"], root["dropped"]]
    if root.get("crash"):
        labels.append("crashed")
    if was_cut_short:
        labels.append("limit")
    if any(cut_short(child) for child in descendants):
        labels.append("child_limit")
    return tuple(sys.intern(label) for label in labels if label)


def _judged(root: Json) -> str:
    """Both the taste judge and an environment's judge count."""
    judgement = root.get("judgement", {})
    if "taste" in root.get("unrevised", {}) or ("usage" in judgement and "score" not in judgement):
        return "failed"
    return "yes" if root.get("taste") is not None or "score" in judgement else "no"
