"""What the models outside a run were asked, and what they cost: a judge, and a hosted model that is evaluated."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, TypedDict

from atoll.core.records import Episode, Event
from atoll.store.events import last_event

COUNTS = ("calls", "prompt_tokens", "completion_tokens")


class JudgeMetrics(TypedDict):
    calls: int  # requests, with retries and control questions
    prompt_tokens: int
    completion_tokens: int
    scored: int  # episodes that got a score
    ranked: int  # those of `scored` whose score compares only within their group
    score: float | None  # their mean score, from 0 to 1
    models: list[str]  # the names under which the judge answered


def judge_metrics(episodes: Sequence[Episode]) -> JudgeMetrics | None:
    """Return None if no episode has a judge."""
    judgements = [episode.judgement for episode in episodes if episode.judgement]
    if not judgements:
        return None
    usage: Counter[str] = Counter()
    for judgement in judgements:
        usage.update(judgement.get("usage", {}))
    scored = [judgement for judgement in judgements if "score" in judgement]
    return JudgeMetrics(
        calls=usage["calls"],
        prompt_tokens=usage["prompt_tokens"],
        completion_tokens=usage["completion_tokens"],
        scored=len(scored),
        ranked=sum("ranked" in judgement for judgement in scored),
        score=fmean(judgement["score"] for judgement in scored) if scored else None,
        models=sorted({judgement["model"] for judgement in scored}),
    )


def judge_totals(events: Sequence[Event]) -> dict[str, int] | None:
    """Add up the judge's metrics over a run's steps and evaluations."""
    metrics = [event["judge"] for event in events if "judge" in event]
    return {key: sum(each[key] for each in metrics) for key in (*COUNTS, "scored", "ranked")} if metrics else None


def judge_change(before: Event, after: Event) -> str | None:
    """Say how the judge of two evaluations differs, as when a provider has moved a name to a newer model."""
    for env, metrics in after.get("envs", {}).items():
        new = metrics.get("judge", {}).get("models")
        old = before.get("envs", {}).get(env, {}).get("judge", {}).get("models")
        if old and new and old != new:
            return f"{', '.join(old)} before training, and {', '.join(new)} after"
    return None


def hosted_totals(events: Sequence[Event]) -> dict[str, Any] | None:
    """Return the hosted model that the run evaluated, with its `split` and its usage over all starts."""
    hosted = last_event(events, "start").get("hosted")
    if not hosted:
        return None
    usages = [event["usage"] for event in events if "usage" in event]
    return {**hosted, **{key: sum(usage.get(key, 0) for usage in usages) for key in COUNTS}}


def describe_usage(judge: Mapping[str, int] | None, hosted: Mapping[str, Any] | None) -> list[str]:
    """Return the lines that these totals add to a report. Each is a label, a colon and a value."""
    lines = []
    if hosted:
        lines.append(f"Hosted model {hosted['name']}: {_describe_counts(hosted)}")
    if judge:
        lines.append(f"Judge: {judge['scored']:,} episodes scored, {_describe_counts(judge)}")
    if judge and judge["ranked"]:
        lines.append("Training rewards: ranked within each group, so only held-out rewards show progress")
    return lines


def _describe_counts(usage: Mapping[str, Any]) -> str:
    return f"{usage['calls']:,} calls, {usage['prompt_tokens']:,} tokens read, {usage['completion_tokens']:,} written"
