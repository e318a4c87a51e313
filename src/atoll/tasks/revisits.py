"""Draw tasks by their measured pass rate, after DOTS (arXiv 2506.05316).

    pass rate of a group    its task
    0                       comes back after `FIRST_WAIT` steps, and then after twice as many each time
    up to a half            comes back in the next step, since a rare success teaches most
    1                       is left out of the next `SKIPPED_EPOCHS` epochs

A task comes back at most `MAX_VISITS` times for each time that the epoch's order reaches it.
"""

from typing import Any, NamedTuple

from atoll.tasks.draw import MixedOrder

FIRST_WAIT = 4
MAX_VISITS = 3
SKIPPED_EPOCHS = 2


class Revisit(NamedTuple):
    due: int  # the first step that may draw it
    cursor: int
    visit: int  # 1 the first time that it comes back


class Revisits:
    """Keeps the tasks that are to come back or be left out. `state` is what `state()` returned before a resume."""

    def __init__(self, order: MixedOrder, state: dict[str, Any] | None = None) -> None:
        state = state or {"promising": [], "too_hard": [], "skips": []}
        self._order = order
        self._promising = [Revisit(*entry) for entry in state["promising"]]
        self._too_hard = [Revisit(*entry) for entry in state["too_hard"]]
        self._skips: dict[int, int] = dict(state["skips"])  # for how many more epochs each task is left out

    def note(self, cursor: int, visit: int, pass_rate: float, step: int) -> None:
        """Take in the result of a group that ended in this step."""
        if pass_rate == 1:
            self._skips[self._order[cursor]] = SKIPPED_EPOCHS
        elif visit < MAX_VISITS and pass_rate == 0:
            self._too_hard.append(Revisit(step + FIRST_WAIT * 2**visit, cursor, visit + 1))
        elif visit < MAX_VISITS and pass_rate <= 0.5:
            self._promising.append(Revisit(step + 1, cursor, visit + 1))

    def take(self, step: int) -> Revisit | None:
        """Remove and return a task that is due, if there is one. Those with a recent success come first."""
        if self._promising:
            return self._promising.pop()
        due = min(self._too_hard, default=None)
        if due is None or due.due > step:
            return None
        self._too_hard.remove(due)
        return due

    def skips(self, cursor: int) -> bool:
        """Return whether this epoch leaves the task out, and count that."""
        task = self._order[cursor]
        left = self._skips.pop(task, 0)
        if left > 1:
            self._skips[task] = left - 1
        return left > 0

    def state(self) -> dict[str, Any]:
        return {"promising": [*self._promising], "too_hard": [*self._too_hard], "skips": [*self._skips.items()]}
