"""Convert the values in a row, so that a task is the same whichever file format it came from."""

import datetime
import decimal
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from atoll.core.images import Image, data_uri
from atoll.tasks.formats import json_cell, parse_json

MAX_DEPTH = 64
# This is the encoder behind `json.dumps(sort_keys=True, ensure_ascii=False)`. That function builds it anew on every
# call, which takes longer than encoding a small row.
_ENCODER = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, json.JSONEncoder().default, json.encoder.encode_basestring, None, ": ", ", ", True, False, True
)
_NEEDS_NO_CONVERSION = frozenset((str, int, bool, type(None)))
# The start of a list of chat messages: [{"role": ...
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def canonical_json(value: Any) -> str:
    """Return the value as JSON with sorted keys, so that equal values give equal text."""
    return "".join(_ENCODER(value, 0))


def to_json_types(value: Any, depth: int) -> Any:
    """Convert a value to JSON's types, which every later stage can store and send. Raises `ValueError`.

    `depth` says how deeply the value is nested in its row.
    """
    if type(value) is dict and depth <= MAX_DEPTH:  # the commonest case comes first, for speed
        return {
            str(key): item if type(item) in _NEEDS_NO_CONVERSION else to_json_types(item, depth + 1)
            for key, item in value.items()
        }
    if value is None or isinstance(value, (str, int)):
        return value
    if depth > MAX_DEPTH:
        raise ValueError(f"the row is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, (list, tuple)):
        return [to_json_types(item, depth + 1) for item in value]
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, Mapping):
        return to_json_types(dict(value), depth)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return str(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:  # it is binary data, such as an image file
            return data_uri(value)
    if isinstance(value, Image):
        return data_uri(value.png)
    if type(value).__module__.startswith("PIL."):
        return data_uri(Image.of(value).png)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return to_json_types(value.tolist(), depth + 1)
    raise ValueError(f"the row holds a {type(value).__name__}, which JSON cannot store")


def as_messages(value: Any, key: str) -> Any:
    """Parse a table's cell that holds chat messages as JSON. Return any other value as it is."""
    if isinstance(value, str) and _MESSAGES.match(value):
        return to_json_types(json_cell(value, key), depth=1)
    return value


def cell_text(value: Any) -> str:
    """Return a value as a table's cell would hold it: 4, 4.0 and "4" all give "4".

    A task's id is the hash of these texts, so any change here renames tasks, and stored runs no longer resume.
    """
    if type(value) in (dict, list):
        return canonical_json(value)
    if isinstance(value, str):
        if value[:1] in ("{", "["):
            return _canonical_if_json(value)
        text = value
    elif type(value) is int:
        text = str(value)
    else:
        text = canonical_json(value)

    if len(text) < 6 and text.lower() in ("true", "false"):
        return text.lower()
    if text.endswith(".0") and re.fullmatch(r"-?\d+\.0", text):
        return text.removesuffix(".0")
    return text.replace("\r\n", "\n")


def _canonical_if_json(text: str) -> str:
    try:
        return canonical_json(to_json_types(parse_json(text), depth=1))
    except ValueError:
        return text
