"""Findings are likely reasons why a run learned less than it could. Each gives its evidence and a setting to change.

The modules of this package look for them, one topic each, and docs/troubleshooting.md lists them all. This file
decides which are looked for, and in which order they are reported.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from atoll.core.records import Event
from atoll.report.findings import ending, episodes, held_out, hints_and_taste, rewards, updates
from atoll.report.findings.history import Finding, History

__all__ = ["Finding", "NewFindings", "diagnose"]

# A finding's `code` and `about`. Two findings with the same key are about the same problem.
_Key = tuple[str, str | None]


def diagnose(
    events: Sequence[Event], evaluations: Mapping[str, Event], changed: bool, inconclusive: bool
) -> list[Finding]:
    """Return the findings of a report.

    `evaluations` may have the keys "before" and "after". `changed` says whether the policy's weights changed, and
    `inconclusive` whether that is the verdict.
    """
    # A run that is under way, or that will be resumed, needs as much evidence here as it does while it trains.
    in_progress = bool(events) and events[-1].get("reason") not in ("finished", "failed")
    run = History(events, in_progress)
    findings = [*_about_tasks(run), *ending.how_it_ended(run), *_about_training(run, changed)]

    stages = {"training": run.steps}
    for name, evaluation in evaluations.items():
        stages[f"the evaluation {name} training"] = [evaluation]
    # A report lists even a single failure or crash, however early in the run.
    as_ended = History(events)
    failures: list[Finding] = []
    crashes: list[Finding] = []
    limits: list[Finding] = []
    for stage, stage_events in stages.items():
        failures += episodes.failed(as_ended, stage, stage_events)
        crashes += episodes.crashed(as_ended, stage, stage_events)
        limits += episodes.limits(run, stage, stage_events)
    findings += [*failures, *_without_repeats(crashes, set()), *episodes.tampering(run)]
    findings += _without_repeats(limits, set())

    if inconclusive:
        findings.append(held_out.why_inconclusive(run, evaluations["before"], evaluations["after"], changed))
    return findings


class NewFindings:
    """Call this with the events of a run that is under way. It returns the findings that it has not returned before."""

    def __init__(self) -> None:
        self._reported: set[_Key] = set()

    def __call__(self, events: Sequence[Event]) -> list[Finding]:
        run = History(events, in_progress=True)
        changed = len({event["hash"] for event in events if event["type"] == "publish"}) > 1
        findings = [
            *_about_tasks(run),
            *held_out.too_few_tasks(run),
            *_about_training(run, changed),
            *episodes.tampering(run),
        ]
        for stage, stage_events in {"training": run.steps, "the latest evaluation": run.evaluations[-1:]}.items():
            findings += episodes.failures(run, stage, stage_events)
            findings += episodes.limits(run, stage, stage_events)
        return _without_repeats(findings, self._reported)


def _without_repeats(findings: Iterable[Finding], seen: set[_Key]) -> list[Finding]:
    """Return the first finding about each problem that is not in `seen`, and add those problems to `seen`."""
    new = []
    for finding in findings:
        key = (finding.code, finding.about)
        if key not in seen:
            seen.add(key)
            new.append(finding)
    return new


def _about_tasks(run: History) -> Iterator[Finding]:
    for number, note in enumerate(run.start.get("notes", []), 1):
        yield Finding("tasks", note, about=f"note {number}")
    yield from held_out.leaks(run)
    yield from held_out.copies(run)


def _about_training(run: History, changed: bool) -> Iterator[Finding]:
    if not run.steps:
        return
    collapse = list(updates.entropy_collapse(run))
    no_signal = list(rewards.no_signal(run))
    if collapse:
        # The collapse is why steps are skipped, so the advice to make them larger would not help.
        no_signal = [finding for finding in no_signal if finding.code != "skipped"]
    yield from collapse
    yield from no_signal

    is_explained = bool(collapse) or any(finding.code != "skipped" for finding in no_signal)
    if not is_explained and not held_out.is_learning(run):
        yield from rewards.little_signal(run)
    yield from rewards.no_success(run)
    yield from held_out.fall(run)
    yield from updates.not_finite(run)
    if not changed:
        yield from updates.unchanged(run)
    yield from updates.sampler_gap(run)
    yield from updates.stale(run)
    yield from updates.masked(run)
    yield from updates.weak_critic(run)
    yield from held_out.no_transfer(run)
    yield from hints_and_taste.no_hint(run)
    yield from hints_and_taste.not_rescued(run)
    yield from hints_and_taste.judge_failed(run)
