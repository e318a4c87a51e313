"""Read the rows of a JSON Lines, JSON, CSV or Parquet file, which may be gzipped."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from atoll.core.errors import UserError
from atoll.store.download import local

Row = tuple[str, Any]  # the row's place, such as "line 3", and its content
# Takes a row's index, and says whether the caller needs that row. A row that is not needed may be yielded as None.
RowFilter = Callable[[int], bool]

MAX_FILE_BYTES = 1 << 30  # after decompression
MAX_ROW_BYTES = 16 << 20
MAX_HEADER_LINE = 20  # a table's header may have title lines above it
_ATOLL_KEYS = {"id", "prompt", "files", "check", "answer", "max_turns"}
# White space between rows. Files that were joined by `cat` keep their byte-order marks there.
_SPACE = re.compile(r"[\s\ufeff]*")

# The first bytes of a file in each binary format.
_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1"
_ZIP_OR_EXCEL = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_rows(path: str, key_columns: Sequence[str], row_filter: RowFilter | None) -> Iterator[Row]:
    """Yield a file's rows, each of which has one of `key_columns`. Raises `UserError`.

    The content decides the format, since a file's name is often wrong.
    """
    try:
        data = _read_bytes(str(local(path)))
        if data.startswith(_PARQUET):
            from atoll.tasks.parquet import parquet_rows

            yield from parquet_rows(data, MAX_FILE_BYTES, row_filter)
            return
        if data.startswith(_ZIP_OR_EXCEL):
            raise ValueError("this is a zip archive or a spreadsheet; unpack it, or save it as CSV")
        text = _without_code_fence(data.decode(json.detect_encoding(data)))
        del data  # it may take a gigabyte
        has_json_name = re.search(r"jsonl?(\.gz)?$", path.lower())
        if has_json_name or re.match(r"\s*[\[{]", text):
            yield from _json_rows(text, key_columns)
        else:
            yield from _csv_rows(text, key_columns)
    except FileNotFoundError:
        raise UserError(f"{path}: no such file") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeDecodeError as error:
        raise encoding_error(path, error) from None
    except ValueError as error:
        names_a_place = str(error).startswith(("line ", "row "))
        raise UserError(f"{path}, {error}" if names_a_place else f"{path}: {error}") from None


def encoding_error(path: str | Path, error: UnicodeDecodeError) -> UserError:
    """Refuse a file in another encoding. Its bytes do not say which one it is, and a guess would garble prompts."""
    line = error.object.count(b"\n", 0, error.start) + 1
    return UserError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text; save the file as UTF-8")


@lru_cache(1024)
def standard_key(name: str) -> str:
    """Turn any spelling of one of atoll's own keys, such as `Max Turns`, into that key. Other names stay."""
    key = snake_case(name)
    return key if key in _ATOLL_KEYS else name


def snake_case(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def json_cell(text: str, key: str) -> Any:
    """Parse the JSON in a table's cell. Raises `ValueError`, which names the column `key`."""
    try:
        return parse_json(text)
    except ValueError as error:
        raise ValueError(f"`{key}` is not valid JSON: {error}") from None


def parse_json(text: str) -> Any:
    """Parse JSON, and raise `ValueError` also for a repeated key or for very deep nesting."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key!r} appears twice")
            seen.add(key)
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_dict_without_repeats, strict=False)


def _read_bytes(path: str) -> bytes:
    too_large = ValueError(f"the file is over the limit of {MAX_FILE_BYTES >> 20} MB")
    if Path(path).stat().st_size > MAX_FILE_BYTES:
        raise too_large
    with open(path, "rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        data = io.BytesIO()
        while chunk := stream.read(1 << 20):
            data.write(chunk)
            if data.tell() > MAX_FILE_BYTES:
                raise too_large
    return data.getvalue()


def _without_code_fence(text: str) -> str:
    """Drop the Markdown fence round a file that was copied from a chat. Lines keep their numbers.

    In a table, the closing fence would otherwise be read as one more task.
    """
    if text.startswith("```") and text.rstrip().endswith("\n```"):
        return text[text.index("\n") :].rstrip().removesuffix("```")
    return text


def _json_rows(text: str, key_columns: Sequence[str]) -> Iterator[Row]:
    """Read a series of objects, a list of objects, or one object that wraps such a list.

    Rows are decoded one at a time, so that each has its line number.
    """
    if "\n" not in text:
        text = text.replace("\r", "\n")
    position = _skip_space(text, 0)
    in_list = text.startswith("[", position)
    if in_list:
        position = _skip_space(text, position + 1)

    count = 0
    line = 1
    row_start = 0  # the position whose line number `line` is
    while position < len(text) and not (in_list and text[position] == "]"):
        count += 1
        line += text.count("\n", row_start, position)
        row_start = position
        place = f"line {line} (row {count})" if in_list else f"line {line}"
        try:
            row, row_end = _DECODER.raw_decode(text, row_start)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {_describe_json_error(error, line)}") from None
        position = _skip_space(text, row_end)

        is_whole_file = not in_list and count == 1 and position == len(text)
        inner_rows = _wrapped_rows(row, key_columns) if is_whole_file else None
        if inner_rows:
            for number, inner_row in enumerate(inner_rows, 1):
                yield f"row {number}", inner_row
            return
        yield place, row
        if in_list and text.startswith(",", position):
            position = _skip_space(text, position + 1)

    if in_list and text[position:].strip() != "]":
        line += text.count("\n", row_start, position)
        problem = "text follows the list" if text[position:] else "the list is not closed"
        raise ValueError(f"line {line}: {problem}")


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _describe_json_error(error: Exception, row_line: int) -> str:
    if isinstance(error, json.JSONDecodeError):
        where = f"column {error.colno}" if error.lineno == row_line else f"line {error.lineno}, column {error.colno}"
        return f"not valid JSON: {error.msg.removesuffix(' at')} at {where}"
    return "nested too deeply" if isinstance(error, RecursionError) else str(error)


def _has_key_column(names: Iterable[str], key_columns: Sequence[str]) -> bool:
    return any(name.strip().lower() in key_columns for name in names)


def _wrapped_rows(document: Any, key_columns: Sequence[str]) -> list[Any] | None:
    """Return the rows of a document such as {"version": 1, "tasks": [...]}, or None if it is not one."""
    if not isinstance(document, dict) or _has_key_column(document, key_columns):
        return None
    lists = [value for value in document.values() if isinstance(value, list) and value]
    row_lists = [rows for rows in lists if isinstance(rows[0], dict) and _has_key_column(rows[0], key_columns)]
    return row_lists[0] if len(row_lists) == 1 else None


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    space_after_delimiter: bool


def _csv_rows(text: str, key_columns: Sequence[str]) -> Iterator[Row]:
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = io.StringIO(text, newline=None)
    header = _read_header(lines, key_columns)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.space_after_delimiter, strict=True)
    while True:
        place = f"line {header.line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(f"{place}: not valid CSV ({error}); check its quotes") from None
        if cells is None:
            return
        is_empty = not any(cell.strip() for cell in cells)
        if is_empty or _column_names(cells) == header.names:  # joined files repeat their header
            continue
        if any(cell.strip() for cell in cells[len(header.names) :]):
            raise ValueError(
                f"{place}: more cells than the header has; put quotes round text that holds {header.delimiter!r}"
            )
        yield place, {name: cell for name, cell in zip(header.names, cells, strict=False) if name}


def _read_header(lines: io.StringIO, key_columns: Sequence[str]) -> _Header:
    """Read up to the first line that names one of `key_columns`."""
    first_line = ""
    for number, line in enumerate(islice(lines, MAX_HEADER_LINE), 1):
        first_line = first_line or line.strip()
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            names = _column_names(cells)
            if not _has_key_column(names, key_columns):
                continue
            while not names[-1]:
                names.pop()
            if repeated := [name for name in names if name and names.count(name) > 1]:
                raise ValueError(f"line {number}: the column {repeated[0]!r} appears twice")
            return _Header(number, names, delimiter, space_after_delimiter=f"{delimiter} " in line)
    expected = "` or `".join(dict.fromkeys(key_columns))
    raise ValueError(f"found neither JSON nor a table with a `{expected}` column; the file starts {first_line[:80]!r}")


def _column_names(cells: list[str]) -> list[str]:
    return [standard_key(cell.strip()) for cell in cells]
