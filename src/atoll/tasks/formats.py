"""Read the rows of a JSON Lines, JSON, CSV or Parquet file, however it was saved."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from atoll.core.errors import UserError
from atoll.core.records import Task
from atoll.store.download import local

Row = tuple[str, Any]  # where it is ("line 3"), and what it holds
Wanted = Callable[[int], bool] | None  # by a row's index. The others may come as None

MAX_FILE_BYTES = 1 << 30  # after decompression
MAX_ROW_BYTES = 16 << 20
_KEYS = {"id", "prompt", "files", "check", "answer", "max_turns"}
_BETWEEN = re.compile(r"[\s\ufeff]*")  # files joined by `cat` keep their byte-order marks


def read_rows(path: str, leads: Sequence[str], wanted: Wanted) -> Iterator[Row]:
    """The format is told from the content, since names lie. A row has one of the keys `leads`. Raises `UserError`."""
    try:
        data = _load(str(local(path)))
        if data.startswith(b"PAR1"):
            from atoll.tasks.parquet import parquet_rows

            yield from parquet_rows(data, MAX_FILE_BYTES, wanted)
            return
        text = _unfenced(_decode(data))
        del data
        named_json = re.search(r"json[l]?(\.gz)?$", path.lower())
        yield from (_json_rows if named_json or re.match(r"\s*[\[{]", text) else _table_rows)(text, leads)
    except FileNotFoundError:
        raise UserError(f"{path}: no such file") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    except ValueError as error:
        raise UserError(f"{path}{',' if str(error).startswith(('line ', 'row ')) else ':'} {error}") from None


@lru_cache(1024)
def column(name: str) -> str:
    """One of atoll's own keys in any spelling (`Max Turns`) becomes that key. Other keys stay as they are."""
    return key if (key := folded(name)) in _KEYS else name


def folded(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def row_of(task: Task) -> dict[str, Any]:
    """The task's columns, with `Entry Point` as `entry_point`. Its id depends on its own spelling, so that stays."""
    return {folded(key): value for key, value in task.data.items()}


def json_cell(text: str, key: str) -> Any:
    """A table's cell holds a list or an object as JSON. Raises `ValueError`."""
    try:
        return parse_json(text)
    except ValueError as error:
        raise ValueError(f"`{key}` is not valid JSON: {error}") from None


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key!r} appears twice")
            seen.add(key)
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, strict=False)


def _load(path: str) -> bytes:
    too_large = ValueError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MB")
    if Path(path).stat().st_size > MAX_FILE_BYTES:
        raise too_large
    with open(path, "rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        data = io.BytesIO()
        while chunk := stream.read(1 << 20):
            if data.write(chunk) and data.tell() > MAX_FILE_BYTES:
                raise too_large
    return data.getvalue()


def _decode(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError("this is a zip archive or a spreadsheet; unpack it, or save it as CSV")
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, with or without a byte-order mark
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        # Excel's plain "CSV" is in the machine's code page, which the bytes do not name: a guess would garble prompts.
        line = error.object[: error.start].count(b"\n") + 1
        name = codecs.lookup(encoding).name.removesuffix("-sig").upper()
        raise ValueError(f"line {line}: this is not {name} text; save the file as UTF-8") from None


def _unfenced(text: str) -> str:
    """Without the Markdown fence that comes along when a file is copied from a chat. Lines keep their numbers."""
    if text.startswith("```") and text.rstrip().endswith("\n```"):
        return text[text.index("\n") :].rstrip().removesuffix("```")
    return text


def _json_rows(text: str, leads: Sequence[str]) -> Iterator[Row]:
    """Objects one after another, on a line each or not; a list of them; or one object that wraps such a list."""
    if "\n" not in text:
        text = text.replace("\r", "\n")
    line, counted = 1, 0

    def skip(position: int) -> int:
        match = _BETWEEN.match(text, position)
        return match.end() if match else position

    position = skip(0)
    listed = text.startswith("[", position)
    position, count = skip(position + listed), 0
    while position < len(text) and not (listed and text[position] == "]"):
        line, counted, count = line + text.count("\n", counted, position), position, count + 1
        place = f"line {line} (row {count})" if listed else f"line {line}"
        try:
            row, end = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            where = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}, column {error.colno}"
            raise ValueError(f"{place}: not valid JSON: {error.msg.removesuffix(' at')} at {where}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error if isinstance(error, ValueError) else 'nested too deeply'}") from None
        position = skip(end)
        if not listed and count == 1 and position == len(text) and (rows := _wrapped(row, leads)):
            yield from ((f"row {number}", item) for number, item in enumerate(rows, 1))
            return
        yield place, row
        if listed and text.startswith(",", position):
            position = skip(position + 1)
    if listed and text[position:].strip() != "]":
        line += text.count("\n", counted, position)
        raise ValueError(f"line {line}: " + ("text follows the list" if text[position:] else "the list is not closed"))


def _leads(names: Iterable[str], leads: Sequence[str]) -> bool:
    return any(name.strip().lower() in leads for name in names)


def _wrapped(value: Any, leads: Sequence[str]) -> list[Any] | None:
    """The rows of a document such as {"version": 1, "tasks": [...]}."""
    if not isinstance(value, dict) or _leads(value, leads):
        return None
    lists = [rows for rows in value.values() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    lists = [rows for rows in lists if _leads(rows[0], leads)]
    return lists[0] if len(lists) == 1 else None


def _table_rows(text: str, leads: Sequence[str]) -> Iterator[Row]:
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = io.StringIO(text, newline=None)
    above, delimiter, padded, names = _header(lines, leads)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        place = f"line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(f"{place}: not valid CSV ({error}); check its quotes") from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells) or [column(cell.strip()) for cell in cells] == names:
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            raise ValueError(f"{place}: more cells than the header has; put quotes round text that holds {delimiter!r}")
        yield place, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _header(lines: io.StringIO, leads: Sequence[str]) -> tuple[int, str, bool, list[str]]:
    """Find the line that names one of `leads`: its number, its delimiter, whether spaces follow that, its names."""
    first = ""
    for number, line in zip(range(1, 21), lines, strict=False):
        first = first or line.strip()
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            names = [column(cell.strip()) for cell in cells]
            if _leads(names, leads):
                while not names[-1]:
                    names.pop()
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise ValueError(f"line {number}: the column {twice[0]!r} appears twice")
                return number, delimiter, f"{delimiter} " in line, names
    wanted = "` or `".join(dict.fromkeys(leads))
    raise ValueError(f"found neither JSON nor a table with a `{wanted}` column; the file starts {first[:80]!r}")
