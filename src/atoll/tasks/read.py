"""Read a task set.

`source_rows` yields the rows of a file, a hub data set or a function. `to_task` turns one row into a `Task`.
`read_tasks` does both for a whole set, and is what environments call.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from atoll.core import objects, plugins
from atoll.core.errors import UserError, describe
from atoll.core.records import Task
from atoll.core.settings import REFERENCE, is_gym, is_hub
from atoll.tasks.columns import Columns
from atoll.tasks.formats import MAX_ROW_BYTES, Row, RowFilter, json_cell, read_rows, standard_key
from atoll.tasks.hub import hub_rows
from atoll.tasks.images import load_images
from atoll.tasks.values import as_messages, canonical_json, cell_text, to_json_types

MAX_TASKS = 2_000_000
ROLES = ("system", "developer", "user", "assistant", "tool")

# A function that rewrites a row of another layout, such as a stored conversation, so that it has a `prompt`.
ConvertRow = Callable[[dict[str, Any]], dict[str, Any]]


def read_tasks(
    source: str,
    check: Callable[[Task], object],
    convert: ConvertRow = dict,
    key_columns: Sequence[str] = ("prompt",),
    columns: Mapping[str, str] | None = None,
    wrap: Callable[[Any], Any] | None = None,
) -> list[Task]:
    """Read every task of a source. A bad row raises `UserError`, which names its file and line.

    Args:
        source: A file, `hub:OWNER/NAME:SPLIT`, or a function as `file.py:name`.
        check: The environment's own check. It raises `ValueError` for a task that it cannot run.
        convert: Gives a `prompt` to a row of another layout. By default, rows stay as they are.
        key_columns: Every row has one of these columns. They tell a table's header from a title above it.
        columns: The recipe's `columns` setting, such as `{"prompt": "question"}`.
        wrap: Gets each row before atoll's rules for its own columns change it, and returns the row to use.
    """
    name = objects.with_names(source)
    renamer = Columns(columns or {})
    tasks: list[Task] = []
    place_of: dict[str, str] = {}  # for each task's id, where its row is, such as "line 3"
    hash_counts: Counter[str] = Counter()

    for place, row in source_rows(source, [*key_columns, *renamer.header_names]):
        try:
            if len(tasks) == MAX_TASKS:
                raise ValueError(f"a task set holds at most {MAX_TASKS:,} tasks")
            renamed = renamer.rename(row)
            task, _ = to_task(wrap(renamed) if wrap else renamed, hash_counts, convert)
            if task.id in place_of:
                raise ValueError(f"the id {task.id!r} is already used at {place_of[task.id]}")
            check(task)
        except ValueError as error:
            message = f"{name}, {place}: {error}"
            if renamer.missing():  # a misspelt column is then the likely cause
                message += f" ({renamer.missing()})"
            raise UserError(message) from None
        place_of[task.id] = place
        tasks.append(task)

    if not tasks:
        raise UserError(f"{name} holds no tasks")
    if renamer.missing():
        raise UserError(f"{name}: {renamer.missing()}")
    folder = "" if is_hub(source) else os.path.dirname(source)
    return load_images(tasks, lambda task: f"{name}, {place_of[task.id]}", folder)


def source_rows(source: str, key_columns: Sequence[str], row_filter: RowFilter | None = None) -> Iterator[Row]:
    """Yield each row of a source with its place, unchecked. Raises `UserError`."""
    if is_gym(source):
        raise UserError(f'{source} gives tasks only to an environment of kind "answer"')
    if is_hub(source):
        return hub_rows(source)
    if REFERENCE.fullmatch(source) and not os.path.exists(source):
        return _function_rows(source)
    return read_rows(source, key_columns, row_filter)


def _function_rows(reference: str) -> Iterator[Row]:
    function = plugins.load(reference)
    number = 0
    try:
        for number, row in enumerate(function(), 1):
            yield f"row {number}", row
    except (Exception, SystemExit) as error:
        raise UserError(f"{objects.with_names(reference)}, row {number + 1}: {describe(error)}") from error


def to_task(row: Any, hash_counts: Counter[str], convert: ConvertRow = dict) -> tuple[Task, dict[str, str]]:
    """Return the row's task, and its values as text, which are the same in every file format. Raises `ValueError`.

    A row without an `id` is named by the hash of those values. `hash_counts` counts the hashes so far, so that a
    second copy of a row gets the id `HASH-2`.
    """
    data = convert(_row_data(row))
    _check_prompt(data)

    try:
        cells = {key: cell_text(value) for key, value in data.items() if value not in ("", {})}
        encoded = canonical_json(cells).encode()
    except UnicodeEncodeError:
        raise ValueError("the row holds half of a surrogate pair, which is not text") from None
    if len(encoded) > MAX_ROW_BYTES:
        raise ValueError(f"the row is over the limit of {MAX_ROW_BYTES >> 20} MB")

    if isinstance(data.get("id"), (list, dict, bool)):
        raise ValueError("`id` must be text or a number")
    task_id = cells.get("id", "").strip() or _id_from_hash(encoded, hash_counts)
    return Task(task_id, data["prompt"], data), cells


def _row_data(row: Any) -> dict[str, Any]:
    """Return the row as plain JSON values, with atoll's own keys in their standard spelling."""
    if not isinstance(row, (dict, Mapping)):
        raise ValueError(f"a task must be an object with a `prompt`, not {row!r:.60}")
    data = {standard_key(key): value for key, value in to_json_types(row, depth=0).items()}
    if len(data) < len(row):
        raise ValueError(f"two keys differ only in case or spacing: {', '.join(map(str, row))}")

    # A CSV file holds only text, so it has `files` and chat messages as JSON inside a cell.
    files = data.get("files")
    if isinstance(files, str):
        data["files"] = to_json_types(json_cell(files, "files"), depth=1) if files.strip() else None
    data["prompt"] = as_messages(data.get("prompt"), "prompt")

    # No format can always tell a null from a missing value, so nulls are dropped.
    return {key: value for key, value in data.items() if value is not None}


def _check_prompt(data: dict[str, Any]) -> None:
    prompt = data.get("prompt")
    if prompt is None:
        raise ValueError(f"there is no `prompt`; the row has {', '.join(data) or 'nothing':.200}")
    if isinstance(prompt, str):
        if not prompt.strip():
            raise ValueError("`prompt` is empty")
    elif isinstance(prompt, list):
        _check_messages(prompt)
    else:
        raise ValueError(f"`prompt` must be text or a list of chat messages, not {prompt!r:.60}")


def _check_messages(messages: list[Any]) -> None:
    if not messages:
        raise ValueError("`prompt` is empty")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            raise ValueError(f"message {number} of `prompt` needs a `role`, one of {', '.join(ROLES)}")
        if not isinstance(message.get("content"), (str, list)) and not message.get("tool_calls"):
            raise ValueError(f"message {number} of `prompt` needs `content`, as text")


def _id_from_hash(encoded_row: bytes, hash_counts: Counter[str]) -> str:
    digest = hashlib.sha256(encoded_row).hexdigest()[:12]
    count = hash_counts.get(digest, 0) + 1
    hash_counts[digest] = count
    return digest if count == 1 else f"{digest}-{count}"
