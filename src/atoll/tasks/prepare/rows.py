"""Read rows of any layout as tasks, and find those that are broken or of the wrong difficulty."""

import os
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from atoll.core.errors import UserError
from atoll.core.images import data_uri
from atoll.core.records import Task
from atoll.core.settings import is_hub
from atoll.tasks.columns import Columns, find
from atoll.tasks.pictures import has_images, with_images
from atoll.tasks.prepare.write import kind
from atoll.tasks.read import MAX_TASKS, canonical, source_rows, to_task

MAX_ROWS = 5 * MAX_TASKS
# Where verl and SkyRL keep them.
REWARDS, ENVS = ("reward_model", "reward_spec"), ("env", "env_class", "data_source")
# These say where a row came from, and not what the task is.
BOOKKEEPING = {"id", "uid", "uuid", "idx", "index", "__index_level_0__", "split", "source", "difficulty", *ENVS}


class Row(NamedTuple):
    place: str
    data: dict[str, Any]
    reason: str = ""  # why it is dropped
    env: str = ""
    family: int = 0
    rank: int = 0
    task: Task | None = None  # as a run reads it


class Reader:
    def __init__(self, named: Columns, same: Sequence[str], difficulty: Sequence[str], seed: int, home: Path) -> None:
        self.named, self.same, self.seed, self.home = named, same, seed % 2**64, home
        self.labels = {*map(_label, difficulty)}
        self.kinds: defaultdict[str, set[str]] = defaultdict(set)  # of each column's values
        self._labels_seen: set[str] = set()
        self._same_unseen = set(same)

    def rows(self, sources: Sequence[str], is_ours: Callable[[int], bool]) -> Iterator[Row]:
        """Those whose number, from 0, `is_ours`. Raises `UserError`."""
        count = first = 0

        def wanted(index: int) -> bool:
            return is_ours(first + index)

        for source in sources:
            repeats, env, first = Counter[str](), _env(source), count
            for place, given in source_rows(source, ["prompt", *self.named.leads], wanted):
                if (count := count + 1) > MAX_ROWS:
                    raise UserError(f"{source}, {place}: there are over {MAX_ROWS:,} rows")
                if not is_ours(count - 1):
                    continue
                try:
                    task, spelt = to_task(self.named.rename(given), repeats)
                    task = self._with_images(task, source) if has_images(task) else task
                    yield self._row(f"{source}, {place}", task, spelt, env)
                except (ValueError, UserError) as error:
                    yield Row(f"{source}, {place}", {}, f"not a task: {str(error).removeprefix(': ')}")
        if not count:
            raise UserError(f"there are no rows in {', '.join(sources)}")

    def finish(self, others: Sequence["Reader"]) -> None:
        """Take in what the readers of the other rows found. An option that matched nothing is a mistake."""
        for other in others:
            self.named.merge(other.named)
            self._same_unseen &= other._same_unseen
            self._labels_seen |= other._labels_seen
            for key, kinds in other.kinds.items():
                self.kinds[key] |= kinds
        if missing := self.named.missing(strict=True):
            raise UserError(f"--column: {missing}")
        if self._same_unseen:
            raise UserError(f"--same: no row has the column {min(self._same_unseen)!r}")
        if unknown := self.labels - self._labels_seen:
            found = (
                ", ".join(sorted(self._labels_seen - {""})) or "none: name their column, as --column difficulty=level"
            )
            raise UserError(f"--difficulty: no row has the label {min(unknown)!r}. The labels are {found:.300}")

    def _with_images(self, task: Task, source: str) -> Task:
        [task] = with_images([task], lambda _: "", "" if is_hub(source) else os.path.dirname(source))
        images = [os.path.relpath(each.path, self.home) if each.path else data_uri(each.data) for each in task.images]
        return Task(task.id, task.prompt, {**task.data, "images": images} if images else task.data, task.images)

    def _row(self, place: str, task: Task, spelt: dict[str, str], name: str) -> Row:
        data = {"id": "", **task.data}
        data["id"] = task.id
        for key in REWARDS:
            if key in data and "answer" not in data and (found := find(data[key], "ground_truth")) is not None:
                data["answer"] = found
        if self.labels:
            self._labels_seen.add(label := _label(find(data, "difficulty")))
            if label not in self.labels:
                return Row(place, data, sys.intern(f"another difficulty: {label!r:.60}"))
        books = _bookkeeping(tuple(data))
        for key in books.values():
            spelt.pop(key, None)
        family, whole = self._identity(data, task, spelt)
        rank = xxh3_64_intdigest(whole.encode(), self.seed)
        for key in ENVS:
            if key in books and (text := _text(data[books[key]])):
                name = sys.intern(text)
                break
        data.pop(books.get("env", "env"), None)
        data["env"] = name
        for key, value in data.items():
            self.kinds[key].add("str" if type(value) is str else kind(value))
        return Row(place, data, "", name, xxh3_64_intdigest(family.encode(), self.seed), rank, task)

    def _identity(self, data: dict[str, Any], task: Task, spelt: dict[str, str]) -> tuple[str, str]:
        """What tasks on one side share, and what duplicates share."""
        pixels = "".join(image.hash for image in task.images) if task.images else ""
        if self.same:
            values = {key: pixels if key == "images" and pixels else find(data, key) for key in self.same}
            self._same_unseen -= {key for key, value in values.items() if value is not None}
            if all(value is None for value in values.values()):
                raise ValueError(f"it has no {' or '.join(self.same)}")
            whole = canonical([*map(_text, values.values())])
            return whole.casefold(), whole
        messages = [{"role": "user", "content": data["prompt"]}] if isinstance(data["prompt"], str) else data["prompt"]
        said = [(message["role"], _text(message.get("content"))) for message in messages]
        asked = " ".join([text for role, text in said if role not in ("system", "developer")]).casefold()
        rest = {key: text.strip() for key, text in spelt.items() if key in data}
        rest["prompt"], rest["images"] = pixels, "" if pixels else rest.get("images", "")
        if isinstance(extra := data.get("extra_info"), dict):
            kept = extra.keys() - BOOKKEEPING
            rest["extra_info"] = canonical({key: extra[key] for key in kept}) if kept else ""
        return asked + pixels + rest.get("files", ""), repr((said, sorted(filter(itemgetter(1), rest.items()))))


def _env(source: str) -> str:
    """A row with no environment of its own has its source's name."""
    return source.split(":")[1].split("/")[-1] if is_hub(source) else os.path.basename(source).split(".")[0]


@lru_cache(1024)
def _bookkeeping(keys: tuple[str, ...]) -> dict[str, str]:
    """How these columns spell each of `BOOKKEEPING` that they have."""
    return {name: key for key in sorted(keys) if (name := "_".join(key.lower().split())) in BOOKKEEPING}


def _label(value: Any) -> str:
    """As a person reads it: `Easy.` is `easy`, and a table's 3.0 is 3."""
    return unicodedata.normalize("NFKC", _text(value)).casefold().removesuffix(".0").rstrip(".")


def _text(value: Any) -> str:
    """Without what does not show: runs of white space, and how an accent is encoded."""
    text = "" if value is None else value if isinstance(value, str) else canonical(value)
    return " ".join(unicodedata.normalize("NFC", text).split())
