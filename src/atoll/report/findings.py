"""Why a run may have learned less than it could: the cause, the evidence, and the setting to change."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from atoll.core.records import Event
from atoll.core.settings import REFERENCE

LIMITS = {"tokens": "sampling.episode_tokens", "context": "sampling.context", "time": "agent.timeout"}
# A mean gap above this is more than rounding.
GAP = {"fp32": 1e-3, "bf16": 0.1}


@dataclass(frozen=True)
class Finding:
    code: str
    message: str


def diagnose(
    events: Sequence[Event], evaluations: Mapping[str, Event], changed: bool, undecided: tuple[float, float] | None
) -> list[Finding]:
    start = next((event for event in reversed(events) if event["type"] == "start"), {})
    steps = [event for event in events if event["type"] == "step"]
    found = [Finding("tasks", note) for note in start.get("notes", [])]
    if events and not (events[-1]["type"] == "stop" and events[-1]["reason"] == "finished"):
        why = events[-1].get("error") or (
            "it was interrupted" if events[-1]["type"] == "stop" else "it is running, or was killed"
        )
        found.append(Finding("unfinished", f"The run has not finished: {why}."))
    if replayed(events):
        message = "The syncer had counted this island's steps before, so the weights are those of an earlier life."
        found.append(Finding("replayed", f"{message} For a new run, give the syncer a new --folder."))
    end = next((event for event in reversed(events) if event["type"] in ("step", "synced")), {})
    if end.get("type") == "synced" and end["step"] < (wanted := start["identity"]["steps"]):
        message = f"This island was told to stop after {end['step']} of {wanted} steps, and took the others' weights."
        found.append(Finding("stopped_early", f"{message} If a quorum finished without it, raise islands.grace."))
    if steps:
        found += _training(steps, changed, start["precision"])
    found += _episodes("training", steps)
    for name, evaluation in evaluations.items():
        found += _episodes(f"the evaluation {name} training", [evaluation])
    if undecided and not undecided[0] <= 0 <= undecided[1]:
        cause = "episodes that failed could account for it" if changed else "the weights are the same"
        found.append(Finding("undecided", f"Held-out success moved, but {cause}. Look at the environment first."))
    elif undecided:
        solved, tasks = sum(sum(event["solved"]) for event in evaluations.values()), len(evaluations["after"]["solved"])
        message = f"{tasks} held-out tasks with {solved} successes leave the gain between {undecided[0]:+.2f} and "
        found.append(Finding("undecided", f"{message}{undecided[1]:+.2f}. Add eval_tasks, or train for more steps."))
    return found


def replayed(events: Sequence[Event]) -> bool:
    """Whether an island's first life found its steps counted already."""
    starts = [event for event in events if event["type"] == "start"]
    facts = [event.get("sync") or {} for event in events] + [event for event in events if event["type"] == "synced"]
    own = len(starts) == 1 and not REFERENCE.fullmatch(
        starts[0].get("identity", {}).get("islands", {}).get("syncer", "")
    )
    return own and any(each["outcome"] == "replayed" for fact in facts for each in fact.get("landed", ()))


def _training(steps: Sequence[Event], changed: bool, precision: str) -> Iterator[Finding]:
    skipped = Counter(step["skipped"] for step in steps)
    if skipped["no gradient"] > len(steps) / 2:
        yield Finding(
            "no_signal",
            f"In {skipped['no gradient']} of {len(steps)} steps every advantage was zero: the rollouts of each task "
            f"had equal rewards (mean {fmean(step['reward'] or 0 for step in steps):.2f}). Use tasks that the model "
            "solves only sometimes, or raise algorithm.group_size.",
        )
    of_critic = sum(step.get("critic", {}).get("skipped") == "not finite" for step in steps)
    if count := of_critic or skipped["not finite"]:
        rate = "algorithm.critic.lr and head_lr" if of_critic else "algorithm.lr"
        yield Finding("not_finite", f"{count} steps were skipped as their gradient was not finite. Lower {rate}.")
    if not changed:
        cause = "every step was skipped" if not skipped[None] else "algorithm.lr is too low to move them"
        if skipped["critic warm-up"] == len(steps):
            cause = "the run ended within algorithm.critic.warmup_steps"
        yield Finding("unchanged", f"The sampler's weights never changed: {cause}.")
    gaps = [step["gap"]["0"]["mean"] for step in steps if "0" in step["gap"]]
    if gaps and fmean(gaps) > GAP[precision]:
        message = f"With equal weights, the sampler's and the learner's log-probabilities differ by {fmean(gaps):.3g}."
        yield Finding("sampler_gap", f"{message} Try model.precision = 'fp32'.")
    account = steps[-1]["account"]
    if account["stale"] > account["drawn"] / 5:
        yield Finding("stale", f"{account['stale']} of {account['drawn']} tasks went stale. Raise max_lag.")


def _episodes(where: str, events: Sequence[Event]) -> Iterator[Finding]:
    total = sum(event["episodes"] for event in events)
    failures: Counter[str] = sum((Counter(event["failures"]) for event in events), Counter())
    if failures:
        classes = ", ".join(f"{count} {kind}" for kind, count in failures.most_common())
        example = next(event["failure_example"] for event in events if event["failures"])
        yield Finding("failures", f"In {where}, {failures.total()} of {total} episodes failed ({classes}): {example}")
    for stop, key in LIMITS.items():
        count = sum(event["stops"].get(stop, 0) for event in events)
        if count > (0 if stop == "time" else total / 5):
            yield Finding("limit", f"In {where}, {count} of {total} episodes ran out of {stop}. Raise {key}.")
