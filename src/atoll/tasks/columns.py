"""Find a row's columns by name, and rename them as the recipe's `columns` setting says."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from atoll.core.records import Task
from atoll.tasks.formats import parse_json, snake_case


def snake_case_row(task: Task) -> dict[str, Any]:
    """Return the task's row with `Entry Point` as `entry_point`.

    `task.data` keeps the file's own spelling, since the task's id depends on it.
    """
    return {snake_case(key): value for key, value in task.data.items()}


class Columns:
    """Renames a file's columns to atoll's keys, and remembers which of the columns it never found.

    `names` maps each key to the column that holds it, as in `{"answer": "reward_model.ground_truth"}`. Case does not
    matter, and a dot reaches inside a column.
    """

    def __init__(self, names: Mapping[str, str]) -> None:
        self.names = names
        self._not_found = dict(names)  # the entries whose column no row has had yet
        self._seen_columns: set[Any] = set()  # the columns that rows had instead

    @property
    def header_names(self) -> list[str]:
        """The names by which a table's header can be recognised."""
        return [part.strip().lower() for name in self.names.values() for part in (name, name.split(".")[0])]

    def rename(self, row: Any) -> Any:
        if not self.names or not isinstance(row, Mapping):
            return row
        renamed = {}
        for key, name in self.names.items():
            value = find(row, name)
            if value is not None:
                renamed[key] = value
        for key in renamed:
            self._not_found.pop(key, None)
        if self._not_found:
            self._seen_columns.update(row)
        replaced = {name.lower() for key in renamed for name in (key, self.names[key])}
        others = {name: value for name, value in row.items() if str(name).strip().lower() not in replaced}
        return others | renamed

    def merge(self, other: "Columns") -> None:
        """Add what another process found in its share of the rows."""
        self._not_found = {key: name for key, name in self._not_found.items() if key in other._not_found}
        self._seen_columns |= other._seen_columns

    def missing(self, strict: bool = False) -> str:
        """Describe the columns that no row had, or return an empty string.

        A file that already has atoll's key needs no renaming, so its column may be absent. That is still reported if
        the name looks misspelt, or with `strict`.
        """
        seen = {str(name).strip().lower() for name in self._seen_columns}
        problems = []
        for key, name in self._not_found.items():
            of_similar_length = [other for other in seen - {name.lower()} if abs(len(other) - len(name)) < 2]
            similar = get_close_matches(name.lower(), of_similar_length, n=1, cutoff=0.8)
            if similar:
                problems.append(f"found no column {name!r} for `{key}`, but {similar[0]!r}")
            elif strict or key.lower() not in seen:
                problems.append(f"found no column {name!r} for `{key}`")
        return "; ".join(problems)


def find(row: Any, name: str) -> Any:
    """Return the value of a column, or None. Case does not matter, and `a.b` means `b` inside the column `a`."""
    if isinstance(row, str) and row.startswith("{"):  # a table's cell holds an object as JSON
        row = parse_json(row)
    if not isinstance(row, (dict, Mapping)):
        return None
    if name in row:
        return row[name]
    outer, _, inner = name.partition(".")
    if outer in row:
        return find(row[outer], inner)
    by_lower_name = {str(key).strip().lower(): value for key, value in row.items()}
    nested = find(by_lower_name.get(outer.lower()), inner) if inner else None
    return by_lower_name.get(name.lower(), nested)
