"""Write rows as Parquet, so that each value comes back as it went in."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_json

from atoll.tasks.prepare.choose import SPLITS, Entry

MAX_ENVS = 64  # with more environments than this, none gets files of its own
_ARROW_TYPES = {
    "str": pa.string(),
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "chat": pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())])),
}


def value_kind(value: Any) -> str:
    """Return the value's key in `_ARROW_TYPES`, or some other name if it has to be stored as JSON."""
    name = type(value).__name__
    if name == "list" and value and all(map(_is_plain_message, value)):
        return "chat"
    if name == "int" and abs(value) >= 2**63:
        return "json"
    return name


def _is_plain_message(value: Any) -> bool:
    return type(value) is dict and len(value) == 2 and type(value.get("role")) is type(value.get("content")) is str


def to_table(rows: list[dict[str, Any]], column_kinds: Mapping[str, set[str]]) -> Any:
    """Make an Arrow table, whose types follow the kinds of value that each column has had so far."""
    columns = {key: _array([row.get(key) for row in rows], _arrow_type(kinds)) for key, kinds in column_kinds.items()}
    return pa.table(columns)


def _arrow_type(kinds: set[str]) -> Any:
    """Choose a column's type. A column whose values are nested, or of several kinds, holds JSON."""
    if len(kinds) != 1:
        return pa.json_()
    [kind] = kinds
    return _ARROW_TYPES.get(kind, pa.json_())


def _array(values: list[Any], arrow_type: Any) -> Any:
    if arrow_type == pa.json_():
        values = [None if value is None else to_json(value).decode() for value in values]
    return pa.array(values, arrow_type)


class Writer(ExitStack):
    """Writes `SPLIT.parquet` with all environments, and also `SPLIT.ENV.parquet` if there are several."""

    def __init__(self, folder: Path, column_kinds: Mapping[str, set[str]], envs: list[str]) -> None:
        super().__init__()
        self.folder = folder
        self._file_names = _file_names(envs) if 1 < len(envs) <= MAX_ENVS else {}
        self._types = {key: _arrow_type(kinds) for key, kinds in column_kinds.items()}
        self._writers: dict[str, pq.ParquetWriter] = {}

    def write(self, table: Any, entries: list[Entry]) -> None:
        """Write those rows of the table whose entries were given a split."""
        rows_by_file: defaultdict[str, list[int]] = defaultdict(list)
        for index, entry in enumerate(entries):
            if entry.decision in SPLITS:
                rows_by_file[entry.decision].append(index)
                if self._file_names:
                    rows_by_file[f"{entry.decision}.{self._file_names[entry.env]}"].append(index)
        if not rows_by_file:
            return
        columns = {key: self._in_final_type(table, key) for key in self._types}
        columns["id"] = pa.array([entry.new_id or entry.id for entry in entries], pa.string())
        table = pa.table(columns)
        for name, indices in rows_by_file.items():
            self._append(f"{name}.parquet", table.take(indices))

    def _in_final_type(self, table: Any, key: str) -> Any:
        """Return a column in its final type. Later rows may have added the column, or another kind of value to it."""
        if key not in table.column_names:
            return pa.nulls(len(table), self._types[key])
        if table[key].type == self._types[key]:
            return table[key]
        return _array(table[key].to_pylist(), self._types[key])

    def _append(self, name: str, table: Any) -> None:
        if name not in self._writers:
            writer = pq.ParquetWriter(self.folder / name, table.schema, use_dictionary=False, write_statistics=False)
            self._writers[name] = self.enter_context(writer)
        self._writers[name].write_table(table)


def _file_names(envs: list[str]) -> dict[str, str]:
    """Give each environment a distinct name that is safe in a file's name."""
    names: dict[str, str] = {}
    for env in sorted(envs):
        name = re.sub(r"[^a-z0-9_-]+", "-", env.lower()).strip("-")[:60] or "env"
        if name in names.values():
            name += f"-{len(names)}"
        names[env] = name
    return names
