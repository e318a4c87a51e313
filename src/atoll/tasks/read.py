"""Turn the rows of a file or a function into checked tasks."""

import datetime
import decimal
import hashlib
import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from atoll.core import plugins
from atoll.core.errors import UserError, describe
from atoll.core.images import Image, data_uri
from atoll.core.records import Task
from atoll.core.settings import REFERENCE, is_gym, is_hub
from atoll.tasks.columns import Columns
from atoll.tasks.formats import MAX_ROW_BYTES, Row, Wanted, column, json_cell, parse_json, read_rows
from atoll.tasks.hub import hub_rows
from atoll.tasks.pictures import with_images

MAX_TASKS = 2_000_000
MAX_DEPTH = 64
# What `json.dumps(sort_keys=True, ensure_ascii=False)` builds anew for each call, which takes longer than a small row.
_ENCODER = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, json.JSONEncoder().default, json.encoder.encode_basestring, None, ": ", ", ", True, False, True
)
_SIMPLE = frozenset((str, int, bool, type(None)))
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def canonical(value: Any) -> str:
    return "".join(_ENCODER(value, 0))


def read_tasks(
    source: str,
    check: Callable[[Task], object],
    recast: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    leads: Sequence[str] = ("prompt",),
    columns: Mapping[str, str] | None = None,
) -> list[Task]:
    """Read a task set. `check` raises `ValueError` for a task that cannot run; every fault becomes a `UserError`.

    `recast` gives a `prompt` to rows of another layout, which have one of the keys `leads`.
    """
    tasks: list[Task] = []
    places: dict[str, str] = {}
    repeats: Counter[str] = Counter()
    named = Columns(columns or {})
    for place, row in source_rows(source, [*leads, *named.leads]):
        try:
            if len(tasks) == MAX_TASKS:
                raise ValueError(f"a task set holds at most {MAX_TASKS:,} tasks")
            task, _ = to_task(named.rename(row), repeats, recast)
            if task.id in places:
                raise ValueError(f"the id {task.id!r} is already used at {places[task.id]}")
            check(task)
        except ValueError as error:
            raise UserError(f"{source}, {place}: {error}" + f" ({named.missing()})" * bool(named.missing())) from None
        places[task.id] = place
        tasks.append(task)
    if not tasks:
        raise UserError(f"{source} holds no tasks")
    if named.missing():
        raise UserError(f"{source}: {named.missing()}")
    home = "" if is_hub(source) else os.path.dirname(source)
    return with_images(tasks, lambda task: f"{source}, {places[task.id]}", home)


def source_rows(source: str, leads: Sequence[str], wanted: Wanted = None) -> Iterator[Row]:
    """The rows, unchecked, of a file, a data set of the hub or a function. Raises `UserError`."""
    if is_gym(source):
        raise UserError(f'{source} gives tasks only to an environment of kind "answer"')
    if is_hub(source):
        return hub_rows(source)
    generated = REFERENCE.fullmatch(source) and not os.path.exists(source)
    return _generate(source) if generated else read_rows(source, leads, wanted)


def _generate(reference: str) -> Iterator[Row]:
    function = plugins.load(reference)
    number = 0
    try:
        for number, row in enumerate(function(), 1):
            yield f"row {number}", row
    except (Exception, SystemExit) as error:
        raise UserError(f"{reference}, row {number + 1}: {describe(error)}") from error


def to_task(
    row: Any, repeats: Counter[str], recast: Callable[[dict[str, Any]], dict[str, Any]] = dict
) -> tuple[Task, dict[str, str]]:
    """The task, and its values as text. `repeats` counts the ids derived so far. Raises `ValueError`."""
    if not isinstance(row, (dict, Mapping)):
        raise ValueError(f"a task must be an object with a `prompt`, not {row!r:.60}")
    data = {column(key): value for key, value in _plain(row, 0).items()}
    if len(data) < len(row):
        raise ValueError(f"two keys differ only in case or spacing: {', '.join(map(str, row))}")
    if isinstance(data.get("files"), str):
        data["files"] = _plain(json_cell(data["files"], "files"), 1) if data["files"].strip() else None
    data["prompt"] = as_messages(data.get("prompt"), "prompt")
    # No format can tell a missing value from a null in all cases, so neither is kept.
    data = recast({key: value for key, value in data.items() if value is not None})
    _check_prompt(data)
    try:
        spelt = {key: _spelling(value) for key, value in data.items() if value not in ("", {})}
        encoded = canonical(spelt).encode()
    except UnicodeEncodeError:
        raise ValueError("the row holds half of a surrogate pair, which is not text") from None
    if len(encoded) > MAX_ROW_BYTES:
        raise ValueError(f"the row is over the limit of {MAX_ROW_BYTES >> 20} MB")
    if isinstance(data.get("id"), (list, dict, bool)):
        raise ValueError("`id` must be text or a number")
    if not (name := spelt.get("id", "").strip()):
        name = hashlib.sha256(encoded).hexdigest()[:12]
        count = repeats[name] = repeats.get(name, 0) + 1
        name += f"-{count}" if count > 1 else ""
    return Task(name, data["prompt"], data), spelt


def _spelling(value: Any) -> str:
    """A value as a table's cell would hold it, so that a derived id does not depend on the format."""
    if type(value) in (dict, list):
        return canonical(value)
    if isinstance(value, str) and value[:1] in ("{", "["):
        try:
            return canonical(_plain(parse_json(value), 1))
        except ValueError:
            return value
    text = value if isinstance(value, str) else str(value) if type(value) is int else canonical(value)
    if len(text) < 6 and text.lower() in ("true", "false"):
        return text.lower()
    return text[:-2] if text.endswith(".0") and re.fullmatch(r"-?\d+\.0", text) else text.replace("\r\n", "\n")


def as_messages(value: Any, key: str) -> Any:
    """A table's cell holds chat messages as JSON. Any other value stays as it is."""
    return _plain(json_cell(value, key), 1) if isinstance(value, str) and _MESSAGES.match(value) else value


def _plain(value: Any, depth: int) -> Any:
    """The value in JSON's types, which every later stage can store and send."""
    if type(value) is dict and depth <= MAX_DEPTH:  # first, for speed
        return {str(key): item if type(item) in _SIMPLE else _plain(item, depth + 1) for key, item in value.items()}
    if value is None or isinstance(value, (str, int)):
        return value
    if depth > MAX_DEPTH:
        raise ValueError(f"the row is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, (list, tuple)):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, Mapping):
        return _plain(dict(value), depth)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:  # such as an image's file
            return data_uri(value)
    if isinstance(value, Image) or type(value).__module__.startswith("PIL."):
        return data_uri(value.png if isinstance(value, Image) else Image.of(value).png)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return _plain(value.tolist(), depth + 1)
    raise ValueError(f"the row holds a {type(value).__name__}, which JSON cannot")


def _check_prompt(data: dict[str, Any]) -> None:
    prompt = data.get("prompt")
    if prompt is None:
        raise ValueError(f"there is no `prompt`; the row has {', '.join(data) or 'nothing':.200}")
    if not isinstance(prompt, (str, list)):
        raise ValueError(f"`prompt` must be text or a list of chat messages, not {prompt!r:.60}")
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ValueError("`prompt` is empty")
    for number, message in enumerate(prompt if isinstance(prompt, list) else (), 1):
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise ValueError(f"message {number} of `prompt` needs a `role`, one of {', '.join(_ROLES)}")
        if not isinstance(message.get("content"), (str, list)) and not message.get("tool_calls"):
            raise ValueError(f"message {number} of `prompt` needs `content`, as text")
