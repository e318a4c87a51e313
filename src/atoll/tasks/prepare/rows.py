"""Read rows of any layout as tasks, hash them, and find those that are broken or of the wrong difficulty."""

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
from atoll.tasks.images import load_images, may_have_images
from atoll.tasks.prepare.write import value_kind
from atoll.tasks.read import MAX_TASKS, source_rows, to_task
from atoll.tasks.values import canonical_json

MAX_ROWS = 5 * MAX_TASKS
# verl and SkyRL keep a task's answer inside one of these columns, as `ground_truth`.
REWARD_COLUMNS = ("reward_model", "reward_spec")
# atoll, SkyRL and verl name a task's environment in these.
ENV_COLUMNS = ("env", "env_class", "data_source")
# These say where a row came from, and not what the task is.
METADATA = {"id", "uid", "uuid", "idx", "index", "__index_level_0__", "split", "source", "difficulty", *ENV_COLUMNS}


class Row(NamedTuple):
    place: str  # its file and line
    data: dict[str, Any]  # the columns to write
    drop_reason: str = ""
    env: str = ""
    question_hash: int = 0  # tasks that share it go to the same split
    task_hash: int = 0  # tasks that share it are duplicates
    task: Task | None = None  # the row as a run reads it


class Reader:
    """Reads one process's share of the rows, and notes which columns and difficulty labels it has seen."""

    def __init__(self, columns: Columns, same: Sequence[str], difficulty: Sequence[str], seed: int, out: Path) -> None:
        self._columns = columns
        self._same = same
        self._seed = seed % 2**64
        self._out = out
        self._labels = {_label(name) for name in difficulty}
        self._labels_seen: set[str] = set()
        self._same_not_found = set(same)
        self.column_kinds: defaultdict[str, set[str]] = defaultdict(set)  # each column's results of `value_kind`

    def rows(self, sources: Sequence[str], in_shard: Callable[[int], bool]) -> Iterator[Row]:
        """Yield the rows whose number `in_shard` accepts, counting from 0 over all sources. Raises `UserError`."""
        count = 0
        source_start = 0

        def row_filter(index: int) -> bool:
            return in_shard(source_start + index)

        for source in sources:
            source_start = count
            default_env = _source_name(source)
            hash_counts: Counter[str] = Counter()
            for place, row in source_rows(source, ["prompt", *self._columns.header_names], row_filter):
                count += 1
                if count > MAX_ROWS:
                    raise UserError(f"{source}, {place}: there are over {MAX_ROWS:,} rows")
                if not in_shard(count - 1):
                    continue
                try:
                    task, cells = to_task(self._columns.rename(row), hash_counts)
                    if may_have_images(task):
                        task = self._with_images(task, source)
                    yield self._to_row(f"{source}, {place}", task, cells, default_env)
                except (ValueError, UserError) as error:
                    yield Row(f"{source}, {place}", {}, f"not a task: {str(error).removeprefix(': ')}")
        if not count:
            raise UserError(f"there are no rows in {', '.join(sources)}")

    def finish(self, others: Sequence["Reader"]) -> None:
        """Add what the other processes' readers saw. Raise `UserError` for a flag that matched no row at all."""
        for other in others:
            self._columns.merge(other._columns)
            self._same_not_found &= other._same_not_found
            self._labels_seen |= other._labels_seen
            for key, kinds in other.column_kinds.items():
                self.column_kinds[key] |= kinds
        if missing := self._columns.missing(strict=True):
            raise UserError(f"--column: {missing}")
        if self._same_not_found:
            raise UserError(f"--same: no row has the column {min(self._same_not_found)!r}")
        if unknown := self._labels - self._labels_seen:
            seen = ", ".join(sorted(self._labels_seen - {""}))
            if not seen:
                seen = "none: name their column, as --column difficulty=level"
            raise UserError(f"--difficulty: no row has the label {min(unknown)!r}. The labels are {seen:.300}")

    def _with_images(self, task: Task, source: str) -> Task:
        """Load the task's images, and refer to them in `images` in a way that works from the output folder."""
        folder = "" if is_hub(source) else os.path.dirname(source)
        [task] = load_images([task], lambda _: "", folder)
        references = [
            os.path.relpath(image.path, self._out) if image.path else data_uri(image.data) for image in task.images
        ]
        data = {**task.data, "images": references} if references else task.data
        return Task(task.id, task.prompt, data, task.images)

    def _to_row(self, place: str, task: Task, cells: dict[str, str], env: str) -> Row:
        data = {"id": "", **task.data}  # the id is the first column
        data["id"] = task.id
        for key in REWARD_COLUMNS:
            if key in data and "answer" not in data:
                answer = find(data[key], "ground_truth")
                if answer is not None:
                    data["answer"] = answer

        if self._labels:
            label = _label(find(data, "difficulty"))
            self._labels_seen.add(label)
            if label not in self._labels:
                return Row(place, data, sys.intern(f"another difficulty: {label!r:.60}"))

        metadata_keys = _metadata_keys(tuple(data))
        for key in metadata_keys.values():
            cells.pop(key, None)
        question, whole_task = self._texts_to_hash(data, task, cells)
        task_hash = xxh3_64_intdigest(whole_task.encode(), self._seed)
        question_hash = xxh3_64_intdigest(question.encode(), self._seed)

        for name in ENV_COLUMNS:
            own_env = _normalized_text(data[metadata_keys[name]]) if name in metadata_keys else ""
            if own_env:
                env = sys.intern(own_env)
                break
        data.pop(metadata_keys.get("env", "env"), None)
        data["env"] = env

        for key, value in data.items():
            self.column_kinds[key].add("str" if type(value) is str else value_kind(value))
        return Row(place, data, "", env, question_hash, task_hash, task)

    def _texts_to_hash(self, data: dict[str, Any], task: Task, cells: dict[str, str]) -> tuple[str, str]:
        """Return a text for the task's question, and one for the whole task. See the two hashes of `Row`."""
        image_hashes = "".join(image.hash for image in task.images) if task.images else ""
        if self._same:
            whole_task = self._same_columns_text(data, image_hashes)
            return whole_task.casefold(), whole_task

        prompt = data["prompt"]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = [(message["role"], _normalized_text(message.get("content"))) for message in messages]
        question = " ".join([text for role, text in turns if role not in ("system", "developer")]).casefold()

        # `turns` stands for the prompt's text, and the images count by their content and not by their paths.
        details = {key: text.strip() for key, text in cells.items() if key in data}
        details["prompt"] = image_hashes
        if image_hashes:
            details["images"] = ""
        extra_info = data.get("extra_info")
        if isinstance(extra_info, dict):
            kept = extra_info.keys() - METADATA
            details["extra_info"] = canonical_json({key: extra_info[key] for key in kept}) if kept else ""
        filled_details = sorted(filter(itemgetter(1), details.items()))
        return question + image_hashes + details.get("files", ""), repr((turns, filled_details))

    def _same_columns_text(self, data: dict[str, Any], image_hashes: str) -> str:
        values = {key: image_hashes if key == "images" and image_hashes else find(data, key) for key in self._same}
        self._same_not_found -= {key for key, value in values.items() if value is not None}
        if all(value is None for value in values.values()):
            raise ValueError(f"it has no {' or '.join(self._same)}")
        return canonical_json([_normalized_text(value) for value in values.values()])


def _source_name(source: str) -> str:
    """Return "gsm8k" for `hub:openai/gsm8k:main:train`, and for `data/gsm8k.jsonl`."""
    if is_hub(source):
        return source.split(":")[1].split("/")[-1]
    return os.path.basename(source).split(".")[0]


@lru_cache(1024)
def _metadata_keys(keys: tuple[str, ...]) -> dict[str, str]:
    """Map each name in `METADATA` to the way in which these keys spell it, as in {"data_source": "Data Source"}."""
    spellings = {"_".join(key.lower().split()): key for key in sorted(keys)}
    return {name: key for name, key in spellings.items() if name in METADATA}


def _label(value: Any) -> str:
    """Normalize a difficulty label: `Easy.` is `easy`, and a table's 3.0 is 3."""
    return unicodedata.normalize("NFKC", _normalized_text(value)).casefold().removesuffix(".0").rstrip(".")


def _normalized_text(value: Any) -> str:
    """Return the value as text, without invisible differences: runs of white space, and how an accent is encoded."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else canonical_json(value)
    return " ".join(unicodedata.normalize("NFC", text).split())
