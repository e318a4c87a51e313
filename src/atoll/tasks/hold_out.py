"""Hold out some training tasks, for a recipe that names no held-out ones."""

from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from atoll.tasks.leaks import HashedTask, question_keys

MIN_TASKS = 50  # a smaller set would leave too few held-out tasks for a verdict
SHARE = 0.2
MAX_HELD_OUT = 200  # more would make evaluation slow, and its interval only a little narrower


def hold_out(rows: Sequence[HashedTask], count: int | None) -> tuple[int, set[int]]:
    """Choose `count` distinct tasks, or by default a share. Return how many, and the index of each of their copies.

    The choice follows a hash of each task. So it does not depend on the seed or on the order of the rows.
    """
    if count == 0 or (count is None and len(rows) < MIN_TASKS):
        return 0, set()
    keys = question_keys(rows)
    distinct = sorted(set(keys), key=lambda key: xxh3_64_intdigest(key.encode()))
    if count is None:
        count = min(round(SHARE * len(distinct)), MAX_HELD_OUT) if len(distinct) >= MIN_TASKS else 0
    elif count >= len(distinct):
        raise ValueError(f"it leaves none of the {len(distinct)} distinct tasks to train on")
    chosen = set(distinct[:count])
    return count, {index for index, key in enumerate(keys) if key in chosen}
