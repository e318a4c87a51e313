"""Did the policy get better? Decided from the tape alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from atoll.core.records import Event
from atoll.report.comparison import by_environment, compare
from atoll.report.findings import Finding, diagnose
from atoll.report.findings.history import finished
from atoll.report.pairs import judged_gains, reward_gains
from atoll.report.statistics import gain_interval
from atoll.store.folder import RunFolder

Verdict = Literal["improved", "no_change", "worse", "inconclusive", "not_evaluated"]
NEGLIGIBLE = 0.05
# With fewer successes than this, before and after together, the tasks were out of reach and show nothing.
FEW = 5


@dataclass(frozen=True)
class Report:
    """`before`, `after`, `gain` and `gain_ci95` are of held-out pass@1.

    If the reward is graded, `reward_gain` and `reward_gain_ci95` are given too, and the verdict rests on those.
    """

    verdict: Verdict
    policy_changed: bool
    steps: int
    before: float | None = None
    after: float | None = None
    gain: float | None = None
    gain_ci95: tuple[float, float] | None = None
    tasks: int = 0  # held out
    pass_at_k: dict[str, list[float]] = field(default_factory=dict)  # for "before" and "after", from k = 1
    reward_before: float | None = None
    reward_after: float | None = None
    train_reward_first: float | None = None  # over the first and the last tenth of the steps
    train_reward_last: float | None = None
    held_out: dict[str, dict[str, float]] = field(default_factory=dict)  # of a file's rows, for "before" and "after"
    findings: list[Finding] = field(default_factory=list)
    served: dict[str, Any] | None = None  # by `eval --checkpoint`: which weights, and how many tensors had changed
    out: str = ""
    model: str | None = None  # the trained model's folder
    failed: dict[str, dict[str, int]] = field(default_factory=dict)  # held-out rollouts by class, "before" and "after"
    gained: list[str] = field(default_factory=list)  # ids of tasks that no rollout solved before, and one does after
    lost: list[str] = field(default_factory=list)
    envs: dict[str, dict[str, Any]] = field(default_factory=dict)  # the held-out figures again, for each environment
    reward_gain: float | None = None
    reward_gain_ci95: tuple[float, float] | None = None


def judge(events: Sequence[Event], out: str = "", model: str | None = None) -> Report:
    """`events` are those of a tape that no rollback undid."""
    steps = [event for event in events if event["type"] == "step"]
    hashes = [event["hash"] for event in events if event["type"] == "publish"]
    before, after = _pair(events)
    evaluations = {name: event for name, event in {"before": before, "after": after}.items() if event}
    figures = compare(evaluations)
    verdict: Verdict = _verdict(before, after) if before and after and finished(events) else "not_evaluated"
    rewards, tenth = [step["reward"] for step in steps if step["reward"] is not None], max(1, len(steps) // 10)
    scored = zip(("before", "after"), _pair(events, "held_out"), strict=True)
    changed = before["weights"] != after["weights"] if before and after else bool(hashes) and hashes[0] != hashes[-1]
    return Report(
        verdict=verdict,
        policy_changed=changed,
        steps=steps[-1]["step"] if steps else after["step"] if after else 0,
        **figures,
        envs=by_environment(evaluations),
        reward_before=before["reward"] if before else None,
        reward_after=after["reward"] if after else None,
        train_reward_first=fmean(rewards[:tenth]) if rewards else None,
        train_reward_last=fmean(rewards[-tenth:]) if rewards else None,
        held_out={name: event["measures"] for name, event in scored if event},
        findings=diagnose(events, evaluations, changed, verdict == "inconclusive"),
        served=_served(events, after),
        out=out,
        model=model,
    )


def _served(events: Sequence[Event], after: Event | None) -> dict[str, Any] | None:
    loaded = next((event for event in reversed(events) if event["type"] == "loaded"), None)
    if not loaded or not after:
        return None
    return {key: loaded[key] for key in ("checkpoint", "tensors", "changed", "weights")} | {"hash": after["weights"]}


def _pair(events: Sequence[Event], kind: str = "eval") -> tuple[Event | None, Event | None]:
    """The base policy's evaluation and the latest policy's, both under the run's latest evaluation settings."""
    start = next((event for event in reversed(events) if event["type"] == "start"), {})
    last = max((event["step"] for event in events if event["type"] == "step"), default=1)
    alike = [event for event in events if event["type"] == kind and event["settings"] == start.get("evaluation")]
    before, after = [e for e in alike if e["step"] == 0], [e for e in alike if e["step"] >= last]
    return before[-1] if before else None, after[-1] if after else None


def _verdict(before: Event, after: Event) -> Verdict:
    low, high = gain_interval(judged_gains(before, after))
    in_reach = sum(before["solved"]) + sum(after["solved"]) >= FEW or reward_gains(before, after)
    # Failed episodes count as unsolved, so fewer of them would pass for a gain.
    mended = (sum(before["failures"].values()) - sum(after["failures"].values())) / after["episodes"]
    if low > 0 or high < 0:
        real = before["weights"] != after["weights"] and (low > mended if low > 0 else high < mended)
        return "inconclusive" if not real else "improved" if low > 0 else "worse"
    return "no_change" if low > -NEGLIGIBLE and high < NEGLIGIBLE and in_reach else "inconclusive"


def report_on(folder: RunFolder) -> Report:
    return judge(folder.log.live(), folder.name, folder.model)
