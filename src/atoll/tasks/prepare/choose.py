"""Decide which tasks are kept, and which of those are held out.

The choices follow seeded hashes of the tasks, so the order of the rows decides only which duplicate stays.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter

SPLITS = ("train", "eval")


@dataclass(slots=True)
class Entry:
    """What is kept in memory of one row."""

    id: str
    env: str
    question_hash: int  # tasks that share it go to the same split
    task_hash: int  # tasks that share it are duplicates
    decision: str  # one of `SPLITS`, or the reason why the row is dropped; empty until that is decided
    pass_rate_problem: str = ""  # a reason to drop the row, unless it is held out
    new_id: str = ""  # set if an earlier task has its id


def drop_duplicates(entries: list[Entry]) -> int:
    """Keep the first copy of each task. Give a suffix to each id that is already taken, and return how many were."""
    seen_hashes: set[int] = set()
    taken_ids: set[str] = set()
    renamed = 0
    for entry in entries:
        if entry.decision:
            continue
        if entry.task_hash in seen_hashes:
            entry.decision = "a duplicate"
            continue
        if entry.id in taken_ids:
            entry.new_id = f"{entry.id}-{entry.task_hash:x}"
            renamed += 1
        seen_hashes.add(entry.task_hash)
        taken_ids.add(entry.new_id or entry.id)
    return renamed


def drop_over_cap(entries: list[Entry], caps: Mapping[str, int]) -> None:
    if not caps:
        return
    for env, members in _undecided_by_env(entries).items():
        cap = caps.get(env, caps.get("", len(members)))
        for entry in sorted(members, key=attrgetter("task_hash"))[cap:]:
            entry.decision = "over the cap"


def assign_splits(entries: list[Entry], eval_share: float) -> None:
    """Hold out `eval_share` of each environment, and at least one task if that leaves one to train on."""
    is_held_out: dict[int, bool] = {}  # by question, which several environments may share
    for members in _undecided_by_env(entries).values():
        sizes = Counter(entry.question_hash for entry in members)
        room = _eval_size(len(members), eval_share)
        room -= sum(size for question, size in sizes.items() if is_held_out.get(question))
        for question in sorted(sizes.keys() - is_held_out.keys()):
            is_held_out[question] = sizes[question] <= room
            if is_held_out[question]:
                room -= sizes[question]
        for entry in members:
            # Pass rates filter only the training tasks. Held-out tasks that were chosen by their luck in one
            # evaluation would show a false change in the next.
            if is_held_out[entry.question_hash]:
                entry.decision = "eval"
            else:
                entry.decision = entry.pass_rate_problem or "train"


def _eval_size(tasks: int, eval_share: float) -> int:
    if not eval_share:
        return 0
    return min(max(round(eval_share * tasks), 1), tasks - 1)


def _undecided_by_env(entries: list[Entry]) -> dict[str, list[Entry]]:
    members: dict[str, list[Entry]] = {}
    for entry in entries:
        if not entry.decision:
            members.setdefault(entry.env, []).append(entry)
    return dict(sorted(members.items()))
