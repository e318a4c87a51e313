"""Give a row's columns the names that atoll knows."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from atoll.tasks.formats import parse_json


class Columns:
    """`names` has, for a key of atoll's, the column that holds it: in any case, with dots to reach inside one."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self.names = names
        self._unseen = dict(names)  # those that no row has had
        self._others: set[Any] = set()  # what the rows have instead

    @property
    def leads(self) -> list[str]:
        """Any of these marks a table's header."""
        return [part.strip().lower() for name in self.names.values() for part in (name, name.split(".")[0])]

    def rename(self, row: Any) -> Any:
        if not self.names or not isinstance(row, Mapping):
            return row
        found = {key: value for key, name in self.names.items() if (value := find(row, name)) is not None}
        for key in found.keys() & self._unseen.keys():
            del self._unseen[key]
        self._others.update(row if self._unseen else ())
        gone = {name.lower() for key in found for name in (key, self.names[key])}
        return {name: value for name, value in row.items() if str(name).strip().lower() not in gone} | found

    def merge(self, other: "Columns") -> None:
        """Take in what another reader found in other rows."""
        self._unseen = {key: name for key, name in self._unseen.items() if key in other._unseen}
        self._others |= other._others

    def missing(self, strict: bool = False) -> str:
        """Unless `strict`, rows that have atoll's key already will do, where the name does not look misspelt."""
        faults, has = [], {str(name).strip().lower() for name in self._others}
        for key, name in self._unseen.items():
            near = get_close_matches(
                name.lower(), [e for e in has - {name.lower()} if abs(len(e) - len(name)) < 2], 1, 0.8
            )
            if strict or near or key.lower() not in has:
                faults.append(f"found no column {name!r} for `{key}`" + "".join(f", but {each!r}" for each in near))
        return "; ".join(faults)


def find(value: Any, name: str) -> Any:
    if isinstance(value, str) and value.startswith("{"):  # a table's cell
        value = parse_json(value)
    if not isinstance(value, (dict, Mapping)):
        return None
    if name in value:
        return value[name]
    first, _, rest = name.partition(".")
    if first in value:
        return find(value[first], rest)
    named = {str(key).strip().lower(): item for key, item in value.items()}
    return named.get(name.lower(), find(named.get(first.lower()), rest) if rest else None)
