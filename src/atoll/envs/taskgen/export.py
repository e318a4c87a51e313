"""Summarise a run's proposals, and export the accepted ones as a task set."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

from atoll.core.records import Episode
from atoll.envs.taskgen.gate import STAGES, normalised


def funnel(episodes: list[Episode]) -> dict[str, int]:
    """Count the graded episodes, those that passed each stage of the gate, and those whose task was ever solved."""
    stopped_at = Counter(episode.info["gate"] for episode in episodes)
    remaining = len(episodes)
    counts = {"episodes": remaining}
    for stage in STAGES:
        remaining -= stopped_at[stage]
        counts[stage] = remaining
    counts["solved"] = sum(_was_solved(episode) for episode in episodes)
    return counts


def task_set(episodes: Iterable[Episode], solved: bool = False) -> list[dict[str, Any]]:
    """Return a row for each distinct accepted task, or with `solved`, only for those that an attempt solved.

    Where several episodes proposed the same prompt, one whose task was solved is preferred, and then the best rewarded.
    """
    by_prompt: dict[str, list[Episode]] = {}
    for episode in episodes:
        if "task" in episode.info and (_was_solved(episode) or not solved):
            by_prompt.setdefault(normalised(episode.info["task"]["prompt"]), []).append(episode)
    rows = []
    for prompt, proposers in by_prompt.items():
        best = max(proposers, key=lambda episode: (_was_solved(episode), episode.reward))
        task_id = hashlib.sha256(prompt.encode()).hexdigest()[:12]
        scores = {"bare_scores": best.info["bare"], "hinted_scores": best.info["hinted"]}
        rows.append({"id": task_id, **best.info["task"], **scores})
    return rows


def _was_solved(episode: Episode) -> bool:
    scores = episode.info.get("bare", []) + episode.info.get("hinted", [])
    return 1 in scores
