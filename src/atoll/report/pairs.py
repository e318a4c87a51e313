"""Pair two evaluations task by task.

An `eval` event has one entry for each held-out row. Rows that are copies of each other count as one task, and tasks
that were also trained on are left out.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from atoll.core.records import Event


class RewardGains(NamedTuple):
    gains: list[float]  # each task's gain in mean reward, as a share of `span`
    span: float  # the highest reward in either evaluation, less the lowest


def distinct_tasks(evaluations: Iterable[Event]) -> list[list[int]]:
    """Return the rows of each task that counts. If every task was trained on, they all count."""
    events = list(evaluations)
    rows = range(len(events[0]["solved"]) if events else 0)
    first_copy = next((event["copy_of"] for event in events if "copy_of" in event), rows)
    trained_on = {
        first_copy[row] for event in events for row, leaked in enumerate(event.get("trained_on", ())) if leaked
    }
    rows_of_task: dict[int, list[int]] = {}
    for row in rows:
        rows_of_task.setdefault(first_copy[row], []).append(row)
    unseen = [copies for task, copies in rows_of_task.items() if task not in trained_on]
    return unseen or list(rows_of_task.values())


def mean_by_task(by_row: Sequence[float], tasks: list[list[int]]) -> list[float]:
    return [fmean(by_row[row] for row in rows) for rows in tasks]


def success_gains(before: Event, after: Event) -> list[float]:
    """Return each task's gain in success rate."""
    gains = [(new - old) / after["samples"] for old, new in zip(before["solved"], after["solved"], strict=True)]
    return mean_by_task(gains, distinct_tasks([before, after]))


def reward_gains(before: Event, after: Event) -> RewardGains | None:
    """Return each task's gain in reward, or None if the rewards say no more than success does.

    A failed episode counts as the lowest reward, just as it counts as unsolved.
    """
    if "rewards" not in before or "rewards" not in after or not rewards_are_graded([before, after]):
        return None
    known = [reward for row in before["rewards"] + after["rewards"] for reward in row if reward is not None]
    lowest = min(known)
    span = max(known) - lowest

    def mean(row: list[float | None]) -> float:
        return fmean(lowest if reward is None else reward for reward in row)

    gains = [(mean(new) - mean(old)) / span for old, new in zip(before["rewards"], after["rewards"], strict=True)]
    return RewardGains(mean_by_task(gains, distinct_tasks([before, after])), span)


def verdict_gains(before: Event, after: Event) -> list[float]:
    """Return the per-task gains that decide the verdict: in reward if rewards are graded, otherwise in success rate."""
    graded = reward_gains(before, after)
    return graded.gains if graded else success_gains(before, after)


def rewards_are_graded(evaluations: Sequence[Event]) -> bool:
    """Return whether some environment gave different rewards to two successes, or to two unsolved episodes."""
    env_of_row = [env for env, ids in evaluations[-1]["task_ids"].items() for _ in ids]
    first_reward: dict[tuple[str, bool], float] = {}
    for event in evaluations:
        for env, rewards, solved in zip(env_of_row, event["rewards"], event["solved"], strict=True):
            best_first = sorted((reward for reward in rewards if reward is not None), reverse=True)
            for rank, reward in enumerate(best_first):
                is_success = rank < solved
                if first_reward.setdefault((env, is_success), reward) != reward:
                    return True
    return False
