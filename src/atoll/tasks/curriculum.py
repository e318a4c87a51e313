"""Draw tasks by their measured pass rate, after DOTS (arXiv 2506.05316).

Each epoch spreads a family's tasks evenly over its order, and only a share of them are taken:

    share = (1 − the family's pass rate) ^ 4

A family is the tasks with one value in the `family` column, so what was measured on one of them holds for those that
have not been tried. A task with no such value is a family by itself, and its power is 1.

A family's first success must be found early, since the policy grows less varied as it learns the others. So while a
family has had no success, the others get only a quarter of their shares.
"""

import json
from collections import Counter
from typing import Any

from atoll.core.records import Task
from atoll.tasks.columns import find
from atoll.tasks.draw import MixedOrder

LEAST_SHARE = 0.1  # a mastered family is still measured, since it may be forgotten
POWER = 4
PATIENCE = 48  # after this many groups in a row with no success, a family has the least share until it has one
PRIORITY = 4  # the other shares are divided by this while a family waits for its first success


def family_of(env: int, task: Task) -> str:
    """Return a key that is equal for the tasks of one family, and differs between environments."""
    family = find(task.data, "family")
    if isinstance(family, float) and family.is_integer():  # as a spreadsheet or a data frame saves a number
        family = int(family)
    name = "" if family is None else str(family).strip().casefold()
    return json.dumps([env, "family", name] if name else [env, "task", task.id])


class Curriculum:
    """`order` must have the tasks' families. `state` is what `state()` returned before a resume."""

    def __init__(self, order: MixedOrder, state: dict[str, Any] | None = None) -> None:
        self._order = order
        self._sizes = Counter(order.families)
        self._pass_rates: dict[str, float] = dict(state["pass_rates"]) if state else {}
        self._owed: dict[str, float] = dict(state["owed"]) if state else {}  # each family's fraction of a draw so far
        self._failures: dict[str, int] = dict(state.get("failures", {})) if state else {}  # groups since a success
        self._waiting = set(filter(self._is_waiting, self._pass_rates))

    def note(self, cursor: int, pass_rate: float) -> None:
        """Take in a group's result. It counts as much as all the family's earlier ones, since the policy changes."""
        family = self._order.families[self._order[cursor]]
        self._pass_rates[family] = (self._pass_rates.get(family, pass_rate) + pass_rate) / 2
        self._failures[family] = 0 if pass_rate else self._failures.get(family, 0) + 1
        if self._is_waiting(family):
            self._waiting.add(family)
        else:
            self._waiting.discard(family)

    def skips(self, cursor: int) -> bool:
        """Return whether this epoch leaves the task out. Ask once for each cursor."""
        family = self._order.families[self._order[cursor]]
        if family not in self._pass_rates:
            return False
        share = self._share(family)
        if self._waiting and family not in self._waiting:
            share /= PRIORITY
        draws, self._owed[family] = divmod(self._owed.get(family, 0.0) + share, 1)
        return not draws

    def _is_waiting(self, family: str) -> bool:
        """Return whether a family of several tasks has never had a success, and has not been given up."""
        return self._sizes[family] > 1 and not self._pass_rates[family] and self._failures.get(family, 0) < PATIENCE

    def _share(self, family: str) -> float:
        if self._failures.get(family, 0) >= PATIENCE:
            return LEAST_SHARE
        power = POWER if self._sizes[family] > 1 else 1
        return max(LEAST_SHARE, (1 - self._pass_rates[family]) ** power)

    def state(self) -> dict[str, Any]:
        return {"pass_rates": dict(self._pass_rates), "owed": dict(self._owed), "failures": dict(self._failures)}
