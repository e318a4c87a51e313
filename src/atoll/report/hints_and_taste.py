"""A step's metrics of hints and of the taste judge."""

from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict

from atoll.core.records import Episode, Event


class HintMetrics(TypedDict):
    hinted: int  # groups that got hinted rollouts
    rescued: int  # hinted groups in which a hint raised the best reward
    missing: int  # groups that needed a hint and got none
    cause: str | None  # why the first of those got none
    episodes: int  # hinted episodes
    failed: int  # hinted episodes that failed
    reward: float | None  # the verifier's mean reward of the hinted episodes


class TasteMetrics(TypedDict):
    mean: float | None  # the judge's mean score
    judged: int  # episodes that the judge scored
    gated_reward: float | None  # the mean reward of the unhinted episodes, once the judge's score is applied
    groups: int  # groups that the judge scored
    fallbacks: int  # groups that kept the verifier's reward, because the judge failed
    cause: str | None  # why the judge failed on the first of those


def hint_metrics(episodes: Sequence[Episode]) -> HintMetrics | None:
    """Return None if no group needed a hint."""
    hinted = [episode for episode in episodes if episode.hint is not None]
    why_missing = _why_skipped(episodes, "hints")
    if not hinted and not why_missing:
        return None
    hinted_groups: dict[str, list[Episode]] = {episode.group: [] for episode in hinted}
    for episode in episodes:
        if episode.group in hinted_groups:
            hinted_groups[episode.group].append(episode)
    return HintMetrics(
        hinted=len(hinted_groups),
        rescued=sum(_is_rescued(group) for group in hinted_groups.values()),
        missing=len(why_missing),
        cause=next(iter(why_missing.values()), None),
        episodes=len(hinted),
        failed=sum(bool(episode.failure) for episode in hinted),
        reward=_mean([episode.verified for episode in hinted]),
    )


def taste_metrics(episodes: Sequence[Episode]) -> TasteMetrics | None:
    """Return None if the judge was not asked about any group."""
    judged = [episode for episode in episodes if episode.taste is not None]
    why_failed = _why_skipped(episodes, "taste")
    if not judged and not why_failed:
        return None
    return TasteMetrics(
        mean=_mean([episode.taste for episode in judged]),
        judged=len(judged),
        gated_reward=_mean([episode.reward for episode in episodes if episode.hint is None]),
        groups=len({episode.group for episode in judged}),
        fallbacks=len(why_failed),
        cause=next(iter(why_failed.values()), None),
    )


def describe_hints_and_taste(step: Event) -> str:
    """Return the text that these metrics add to a step's progress line."""
    phrases = []
    if hints := step.get("hints"):
        if hints["hinted"]:
            phrases.append(f"{hints['rescued']} of {hints['hinted']} hinted groups rescued")
        if hints["missing"]:
            phrases.append(f"no hint for {hints['missing']}")
    if taste := step.get("taste"):
        if taste["judged"]:
            phrases.append(f"taste {taste['mean']:.2f}")
        if taste["fallbacks"]:
            phrases.append(f"judge failed in {taste['fallbacks']} of {taste['fallbacks'] + taste['groups']} groups")
    return "".join(f"  {phrase}" for phrase in phrases)


def _why_skipped(episodes: Sequence[Episode], part: str) -> dict[str, str]:
    """Return the reason for each group that had to go without `part`, which is "hints" or "taste"."""
    return {episode.group: episode.unrevised[part] for episode in episodes if part in episode.unrevised}


def _is_rescued(group: list[Episode]) -> bool:
    hinted = [episode for episode in group if episode.hint is not None]
    unhinted = [episode for episode in group if episode.hint is None]
    return _best_reward(hinted) > _best_reward(unhinted)


def _best_reward(episodes: list[Episode]) -> float:
    return max((episode.verified for episode in episodes if episode.verified is not None), default=float("-inf"))


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
