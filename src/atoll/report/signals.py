"""What the tape says of some episodes so that findings need not read them: what they teach, and what held them back."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from atoll.algorithms.credit import reward
from atoll.core.records import Episode
from atoll.core.sampling import Budget


def signals(episodes: Sequence[Episode], budget: Budget | None) -> dict[str, Any]:
    """Of the groups that were graded, those whose rewards are `equal`, and those that `taught`: had an advantage.

    `limits` counts the episodes that met each limit, and `limits_rewarded` those of them that earned something anyway.
    """
    graded = [episode for episode in episodes if episode.status == "ok"]
    groups: dict[str, list[Episode]] = {}
    for episode in graded:
        if episode.reward is not None and episode.dropped != "stale":
            groups.setdefault(episode.group, []).append(episode)
    rewards = [{*map(reward, group)} for group in groups.values()]
    met = [(_limits(episode, budget), episode.success or (episode.reward or 0) > 0) for episode in graded]
    return {
        "groups": len(groups),
        "equal": sum(len(each) == 1 for each in rewards),
        "taught": sum(any(node.advantage for root in group for node in root.tree) for group in groups.values()),
        "reward_range": [min(map(min, rewards)), max(map(max, rewards))] if rewards else None,
        "failure_examples": {episode.failure: episode.detail for episode in reversed(episodes) if episode.failure},
        "crash_examples": {episode.crash: episode.detail for episode in reversed(episodes) if episode.crash},
        "rewarded": sum(rewarded for _, rewarded in met),
        "limits": Counter(limit for limits, _ in met for limit in limits),
        "limits_rewarded": Counter(limit for limits, rewarded in met if rewarded for limit in limits),
    } | _tampering(graded)


def _tampering(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Count the episodes whose verifier found a reward `forged`, or `withheld` changes from the tests, if any did."""
    counts, examples = Counter[str](), {}
    for episode in episodes:
        for kind in ("forged", "withheld"):
            if "evidence" in episode.info and (what := episode.info.get(kind)):
                counts[kind] += 1
                examples[kind] = f"{episode.task_id}: {what if isinstance(what, str) else what[0]}"
    return {"tampering": counts, "tampering_examples": examples} if counts else {}


def _limits(episode: Episode, budget: Budget | None) -> list[str]:
    """The one that ended it, and those that cut a reply short. `reply` is `sampling.max_tokens`."""
    met = {str(episode.stop)} - {"done"}
    acts = sum(turn.used and turn.kind == "act" for turn in episode.turns)
    if episode.stop == "turns" and budget and acts < (budget.max_turns or 0):
        met = {"task_turns"}
    sampled = 0
    for turn in episode.turns:
        sampled += len(turn.completion_ids)
        if budget and turn.used and turn.finish == "length":
            if len(turn.completion_ids) >= budget.max_tokens:
                met.add("reply")
            elif turn.length >= budget.context:
                met.add("context")
            elif sampled == budget.episode_tokens:  # or else the agent asked for fewer
                met.add("tokens")
    return sorted(met)
