"""Decide from the event log alone whether the policy got better, and add to that what the stored episodes show."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

from atoll.core.records import Event
from atoll.report.best import best_figures
from atoll.report.breakdown import Breakdown, HeldOutTasks
from atoll.report.changes import Changes, Learned, what_changed
from atoll.report.comparison import compare, compare_by_environment
from atoll.report.curves import Points, curves, grader_figures
from atoll.report.findings import Finding, diagnose
from atoll.report.findings.ending import with_state_of_lock
from atoll.report.findings.history import History
from atoll.report.never_solved import NeverSolved, never_solved
from atoll.report.notebook import report_html
from atoll.report.pairs import reward_gains, verdict_gains
from atoll.report.statistics import NEGLIGIBLE, gain_interval
from atoll.report.usage import hosted_totals, judge_change, judge_totals
from atoll.store.events import has_finished, last_event
from atoll.store.folder import RunFolder

Verdict = Literal["improved", "no_change", "worse", "inconclusive", "not_evaluated"]
# With fewer successes than this, before and after together, the tasks were too hard to show that nothing changed.
MIN_SUCCESSES = 5


@dataclass(frozen=True)
class Report:
    """A run's verdict, the figures that it rests on, and the findings that explain it.

    The verdict rests on the gain in held-out success. If the reward is graded, so that it says more than success
    does, the report also has `reward_gain` and `reward_gain_ci95`, and the verdict rests on those.
    A field that is a dict by evaluation has the keys "before" and "after".
    """

    verdict: Verdict
    policy_changed: bool  # whether the weights differ from the base policy's
    steps: int
    before: float | None = None  # held-out pass@1 of the base policy
    after: float | None = None  # held-out pass@1 of the trained policy
    gain: float | None = None  # after − before
    gain_ci95: tuple[float, float] | None = None  # the 95% interval of `gain`
    tasks: int = 0  # the number of distinct held-out tasks
    pass_at_k: dict[str, list[float]] = field(default_factory=dict)  # by evaluation: pass@1, pass@2 and so on
    reward_before: float | None = None  # the mean held-out reward of the base policy
    reward_after: float | None = None  # the mean held-out reward of the trained policy
    train_reward_first: float | None = None  # the mean training reward over the first tenth of the steps
    train_reward_last: float | None = None  # the same over the last tenth
    held_out: dict[str, dict[str, float]] = field(default_factory=dict)  # by evaluation: scores on a file's rows
    findings: list[Finding] = field(default_factory=list)
    served: dict[str, Any] | None = None  # with `eval --checkpoint`: which weights, and how many tensors had changed
    out: str = ""  # the run's folder
    model: str | None = None  # the trained model's folder
    failed: dict[str, dict[str, int]] = field(default_factory=dict)  # by evaluation: failed rollouts of each class
    gained: list[str] = field(default_factory=list)  # ids of the tasks that are solved only after training
    lost: list[str] = field(default_factory=list)  # ids of the tasks that were solved only before
    envs: dict[str, dict[str, Any]] = field(default_factory=dict)  # the held-out figures again, for each environment
    reward_gain: float | None = None
    reward_gain_ci95: tuple[float, float] | None = None
    judge: dict[str, int] | None = None  # its calls and tokens, and the episodes that it scored
    hosted: dict[str, Any] | None = None  # the hosted model that was evaluated, on which split, and its usage
    best: dict[str, Any] | None = None  # the best checkpoint's step, and its figures on tasks that did not choose it
    parent: dict[str, Any] | None = None  # the `run` and the `step` that the model is from, if it is from a run
    graders: dict[str, dict[str, float]] = field(default_factory=dict)  # with a list of them; see `grader_figures`
    curves: dict[str, Points] = field(default_factory=dict, repr=False)  # by title
    # The next fields come from the stored episodes, so `make_report` leaves them empty.
    changes: list[Changes] = field(default_factory=list, repr=False)  # the behaviours that rose and fell
    by: dict[str, Breakdown] = field(default_factory=dict, repr=False)  # the held-out figures, by a column's values
    never_solved: dict[str, NeverSolved] = field(default_factory=dict, repr=False)  # for "eval" and for "train"

    def _repr_html_(self) -> str:
        """A notebook calls this to display the report."""
        return report_html(vars(self))


def report_on(folder: RunFolder, by: Sequence[str] = ()) -> Report:
    """Return the whole report. Results are broken down `by` these columns, or by those that look like kinds."""
    events = folder.log.live()
    report = make_report(events, folder.name, folder.model)
    held_out = HeldOutTasks(folder, before_and_after(events, "eval"))
    breakdowns = {column: held_out.by(column) for column in by or held_out.suggested()}
    run = History(events)
    learned = what_changed(folder, run)
    if held_out.problem:
        learned.problems.append(held_out.problem)
    unsolved = never_solved(folder, run, held_out, learned.problems)
    findings = with_state_of_lock(with_learned(report.findings, learned), folder.in_use)
    return replace(report, findings=findings, changes=learned.changes, by=breakdowns, never_solved=unsolved)


def with_learned(findings: Sequence[Finding], learned: Learned) -> list[Finding]:
    """Add the findings from the episodes to those from the event log. One that both have only gains its evidence."""
    evidence = {finding.code: finding.evidence for finding in reversed(learned.findings)}
    logged = {finding.code for finding in findings}
    merged = [finding for finding in learned.findings if finding.code not in logged]
    merged += [replace(finding, evidence=evidence.get(finding.code)) for finding in findings]
    merged.sort(key=lambda finding: not finding.evidence)
    problems = list(dict.fromkeys(learned.problems))
    if problems:
        others = f", and so are those of {len(problems) - 1} more files" if problems[1:] else ""
        merged.append(Finding("unreadable", f"{problems[0]}{others}. The verdict does not depend on them."))
    return merged


def make_report(events: Sequence[Event], out: str = "", model: str | None = None) -> Report:
    """`events` must be those that no rollback undid."""
    evaluations = before_and_after(events, "eval")
    before, after = evaluations.get("before"), evaluations.get("after")
    verdict: Verdict = "not_evaluated"
    if before and after and has_finished(events):
        verdict = _verdict(before, after)

    if before and after:
        changed = before["weights"] != after["weights"]
    else:
        hashes = [event["hash"] for event in events if event["type"] == "publish"]
        changed = bool(hashes) and hashes[0] != hashes[-1]

    steps = [event for event in events if event["type"] == "step"]
    rewards = [step["reward"] for step in steps if step["reward"] is not None]
    tenth = max(1, len(steps) // 10)
    # `atoll eval --checkpoint` takes no steps of its own, but its evaluation has the checkpoint's step.
    latest = steps[-1] if steps else after
    return Report(
        verdict=verdict,
        policy_changed=changed,
        steps=latest["step"] if latest else 0,
        **compare(evaluations),
        envs=compare_by_environment(evaluations),
        reward_before=before["reward"] if before else None,
        reward_after=after["reward"] if after else None,
        train_reward_first=fmean(rewards[:tenth]) if rewards else None,
        train_reward_last=fmean(rewards[-tenth:]) if rewards else None,
        held_out={name: event["measures"] for name, event in before_and_after(events, "held_out").items()},
        findings=diagnose(events, evaluations, changed, inconclusive=verdict == "inconclusive"),
        served=_served(events, after),
        best=best_figures(events),
        parent=last_event(events, "start").get("parent"),
        graders=grader_figures(steps, evaluations),
        curves=curves(steps, History(events).evaluations),
        judge=judge_totals(events),
        hosted=hosted_totals(events),
        out=out,
        model=model,
    )


def _verdict(before: Event, after: Event) -> Verdict:
    if judge_change(before, after):
        return "inconclusive"
    low, high = gain_interval(verdict_gains(before, after))
    if low > 0 or high < 0:
        if before["weights"] == after["weights"]:
            return "inconclusive"
        # Failed episodes count as unsolved, so a change in their number alone would pass for a gain or a loss.
        gain_from_failures = (sum(before["failures"].values()) - sum(after["failures"].values())) / after["episodes"]
        if low > 0:
            return "improved" if low > gain_from_failures else "inconclusive"
        return "worse" if high < gain_from_failures else "inconclusive"

    is_negligible = low > -NEGLIGIBLE and high < NEGLIGIBLE
    successes = sum(before["solved"]) + sum(after["solved"])
    could_show_a_change = successes >= MIN_SUCCESSES or reward_gains(before, after) is not None
    return "no_change" if is_negligible and could_show_a_change else "inconclusive"


def before_and_after(events: Sequence[Event], kind: str) -> dict[str, Event]:
    """Return the base policy's evaluation as "before" and the latest policy's as "after", if the log has them.

    Only evaluations under the run's latest evaluation settings count.
    """
    settings = last_event(events, "start").get("evaluation")
    last_step = max((event["step"] for event in events if event["type"] == "step"), default=1)
    comparable = [event for event in events if event["type"] == kind and event["settings"] == settings]
    candidates = {
        "before": [event for event in comparable if event["step"] == 0],
        "after": [event for event in comparable if event["step"] >= last_step],
    }
    return {name: found[-1] for name, found in candidates.items() if found}


def _served(events: Sequence[Event], after: Event | None) -> dict[str, Any] | None:
    loaded = last_event(events, "loaded")
    if not loaded or not after:
        return None
    return {key: loaded[key] for key in ("checkpoint", "tensors", "changed", "weights")} | {"hash": after["weights"]}
