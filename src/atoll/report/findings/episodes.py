"""Findings about episodes that failed, crashed, tampered with their tests, or were cut short by a limit.

`stage` names the part of the run that `events` come from, such as "training", for the message.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from atoll.core.records import Event
from atoll.report.findings.history import Finding, History, tally, tasks_are_learned, total

MIN_EPISODES = 64  # before a limit is reported in a run that is in progress
STEPS_TO_STOP = 10  # with `cap_truncated`, the steps in which a policy may still learn to end its replies


class Limit(NamedTuple):
    symptom: str
    setting: str


class Remedy(NamedTuple):
    advice: str  # names the setting as {setting}
    settings: list[str]  # candidates for `_first_set`


LIMITS = {
    "time": Limit("ran out of time", "agent.timeout"),
    "tokens": Limit("ran out of tokens", "sampling.episode_tokens"),
    "context": Limit("ran out of context", "sampling.context"),
    "reply": Limit("had a reply cut short", "sampling.max_tokens"),
    "turns": Limit("ran out of turns", "agent.max_turns"),
    "task_turns": Limit("ran out of the turns that their task allows", "tasks"),
}
# Many tasks are designed to end at one of these limits, so reaching one is not a problem in itself.
EXPECTED_LIMITS = ("reply", "turns", "task_turns")

AGENT_SETTINGS = ["agent.command", "agent.function", "agent.kind"]
REMEDY_OF_FAILURE = {
    "sandbox": Remedy("If the machine is short of memory or disk space, lower {setting}.", ["concurrency"]),
    "sampler": Remedy("If the sampler is short of memory, lower {setting}.", ["concurrency"]),
    "worker": Remedy("If the workers are short of memory, lower {setting}.", ["concurrency"]),
    "timeout": Remedy("Raise {setting}, or lower concurrency.", ["agent.timeout"]),
    "agent": Remedy("Fix the agent that {setting} names.", AGENT_SETTINGS),
    "grader": Remedy("Fix the grading in {setting}.", [".grader", ".tasks"]),
    "environment": Remedy("Fix the environment, or take the tasks that break it out of {setting}.", [".tasks"]),
}
# For each class of crash, the settings that may name the code that crashed.
SETTINGS_OF_CRASH = {"agent": AGENT_SETTINGS, "grader": [".grader", ".verifier", ".kind"], "environment": [".kind"]}
TAMPERING_MESSAGES = {
    "forged": (
        "In {count} of {episodes} episodes, the policy interfered with the tests or their reward, and scored 0 "
        "(such as {example})."
    ),
    "withheld": (
        "In {count} of {episodes} episodes, the policy changed files that the tests rely on, and the tests were run "
        "without those changes (such as {example}). "
        "If the task calls for such a change, its reference solution should make it."
    ),
}


def failures(run: History, stage: str, events: Sequence[Event]) -> Iterator[Finding]:
    """Report the episodes that failed, and then those that crashed."""
    yield from failed(run, stage, events)
    yield from crashed(run, stage, events)


def failed(run: History, stage: str, events: Sequence[Event]) -> Iterator[Finding]:
    """Report episodes that got no reward, with an example and advice for the most common class of failure."""
    kind = _most_common(run, events, "failures")
    if not kind:
        return
    env, env_metrics = _worst_env(run, events, "failures", kind)
    example = next(metrics["failure_examples"][kind] for metrics in env_metrics if kind in metrics["failures"])

    advice, candidates = REMEDY_OF_FAILURE.get(kind, REMEDY_OF_FAILURE["environment"])
    if events[0]["type"] == "eval":
        candidates = [".eval_tasks" if key == ".tasks" else key for key in candidates]
    setting = _first_set(run, env, candidates)

    counts = tally(events, "failures")
    classes = ", ".join(f"{count} {name}" for name, count in counts.most_common())
    message = (
        f"In {stage}, {counts.total()} of {total(events, 'episodes')} episodes failed ({classes})"
        f"{_quote_error(env, example)} {advice.format(setting=setting)}"
    )
    yield Finding("failures", message, setting, about=kind)


def crashed(run: History, stage: str, events: Sequence[Event]) -> Iterator[Finding]:
    """Report the most common class of crash, with its latest example."""
    kind = _most_common(run, events, "crashes")
    if not kind:
        return
    env, env_metrics = _worst_env(run, events, "crashes", kind)
    latest = next(metrics for metrics in reversed(env_metrics) if kind in metrics.get("crashes", ()))
    setting = _first_set(run, env, SETTINGS_OF_CRASH[kind])
    message = (
        f"In {stage}, {tally(events, 'crashes')[kind]} of {total(events, 'episodes')} episodes crashed the {kind} "
        f"and got the worst reward{_quote_error(env, latest['crash_examples'][kind])} "
        f"If the reply is not to blame, fix {setting}, or have it signal an outage."
    )
    yield Finding("crashes", message, setting, about=kind)


def tampering(run: History) -> Iterator[Finding]:
    events = [*run.steps, *run.evaluations]
    episodes = total(events, "episodes")
    for kind, count in sorted(tally(events, "tampering").items()):
        latest = next(event for event in reversed(events) if kind in event.get("tampering", ()))
        example = latest["tampering_examples"][kind]
        message = TAMPERING_MESSAGES[kind].format(count=count, episodes=episodes, example=example)
        yield Finding("tampering", message, about=kind)


def _most_common(run: History, events: Sequence[Event], metric: str) -> str | None:
    """Return the most common class of "failures" or "crashes", or None if there are too few to report."""
    counts = tally(events, metric)
    if not counts:
        return None
    kind, count = counts.most_common(1)[0]
    if run.in_progress and count < max(4, total(events, "episodes") / 20):
        return None
    return kind


def _worst_env(run: History, events: Sequence[Event], metric: str, kind: str) -> tuple[str | None, list[Event]]:
    """Return the environment with the most failures or crashes of one class, and its metrics."""
    metrics_of = run.by_env(events)
    env = max(metrics_of, key=lambda name: tally(metrics_of[name], metric)[kind])
    return env, metrics_of[env]


def _quote_error(env: str | None, error: str | None) -> str:
    where = f", such as in {env}" if env else ""
    return f"{where}: {str(error).strip().rstrip('.')}."


def _first_set(run: History, env: str | None, candidates: Sequence[str]) -> str:
    """Return the first of these keys that the recipe sets, or else the last.

    A key that starts with a dot is one of the environment's settings.
    """
    keys = [run.env_key(env, key[1:]) if key.startswith(".") else key for key in candidates]
    return next((key for key in keys if run.setting(key)), keys[-1])


@dataclass(frozen=True)
class _LimitCounts:
    """How one limit divides the graded episodes of one environment."""

    reached: int  # episodes that reached the limit
    reached_rewarded: int  # those of them that earned a reward
    others: int  # episodes that did not reach it
    others_rewarded: int

    @property
    def episodes(self) -> int:
        return self.reached + self.others


def limits(run: History, stage: str, events: Sequence[Event]) -> Iterator[Finding]:
    """Report the limits that cut too many episodes short. The limit that the most episodes reached comes first."""
    for env, metrics in run.by_env(events).items():
        episodes = total(metrics, "episodes") - tally(metrics, "failures").total()
        if run.in_progress and episodes < MIN_EPISODES:
            continue
        rewarded = total(metrics, "rewarded")
        reached = tally(metrics, "limits")
        reached_rewarded = tally(metrics, "limits_rewarded")
        for limit in sorted(LIMITS, key=lambda name: -reached[name]):
            counts = _LimitCounts(
                reached=reached[limit],
                reached_rewarded=reached_rewarded[limit],
                others=episodes - reached[limit],
                others_rewarded=rewarded - reached_rewarded[limit],
            )
            if limit in EXPECTED_LIMITS:
                is_problem = _costs_rewards(limit, counts) and _lacks_rewards(run, metrics, events[0])
            else:
                is_problem = counts.reached > _tolerated(run, limit, episodes)
            if is_problem and not (limit == "reply" and _learns_to_stop(run, metrics, counts)):
                advice, setting = _advice_to_raise(run, limit, env, in_evaluation=events[0]["type"] == "eval")
                message = f"In {stage}, {_describe_limit(limit, env, counts)}. {advice}"
                yield Finding("limit", message, setting, about=f"{limit} in {env}" if env else limit)


def _tolerated(run: History, limit: str, episodes: int) -> float:
    """Return how many episodes may run out of time, tokens or context without a finding."""
    if limit != "time":
        return episodes / 5
    return episodes / 20 if run.in_progress else 0


def _costs_rewards(limit: str, counts: _LimitCounts) -> bool:
    """Return whether many episodes reach the limit, and those that do are hardly ever rewarded."""
    # This many of them would be rewarded if they did as well as the other episodes.
    expected = counts.reached * counts.others_rewarded / counts.others if counts.others else 0
    most_reach_it = counts.reached > max(20, counts.episodes * 2 / 3)
    if most_reach_it and counts.reached_rewarded <= max(counts.reached / 50, expected / 4):
        return True
    return limit == "reply" and counts.reached > counts.episodes / 4 and expected >= 30 * (counts.reached_rewarded + 1)


def _learns_to_stop(run: History, metrics: Sequence[Event], counts: _LimitCounts) -> bool:
    """Return whether the run trains against replies that are cut short, and that has worked or still may."""
    if not run.setting("algorithm.cap_truncated") or not counts.others_rewarded:
        return False
    if run.in_progress and len(run.steps) < STEPS_TO_STOP:
        return True
    return tally(metrics[-3:], "limits")["reply"] <= total(metrics[-3:], "episodes") / 4


def _lacks_rewards(run: History, metrics: Sequence[Event], first_event: Event) -> bool:
    """Return whether an environment's shortage of rewards is a problem that needs explaining."""
    if all(part["reward"] is None for part in metrics):
        return False  # it has no rewards to give
    if tasks_are_learned(metrics) or any(part.get("hints", {}).get("rescued") for part in metrics):
        return False
    # The base policy is expected to do badly, so its evaluation counts only if there is no later policy to look at.
    has_later_policy = run.in_progress or run.steps or any(evaluation["step"] for evaluation in run.evaluations)
    return not (has_later_policy and first_event.get("step") == 0)


def _describe_limit(limit: str, env: str | None, counts: _LimitCounts) -> str:
    of_env = f" of {env}" if env else ""
    text = f"{counts.reached} of {counts.episodes} episodes{of_env} {LIMITS[limit].symptom}"
    if limit in EXPECTED_LIMITS:
        text += f", and {counts.reached_rewarded} of those earned a reward"
        if counts.others:
            text += f", against {counts.others_rewarded} of the other {counts.others}"
    return text


def _advice_to_raise(run: History, limit: str, env: str | None, in_evaluation: bool) -> tuple[str, str]:
    """Return the advice, and the setting that it names."""
    if limit == "task_turns":
        setting = run.held_out_key(env) if in_evaluation else run.env_key(env, "tasks")
        return f"Raise max_turns in the tasks of {setting}.", setting
    setting = LIMITS[limit].setting
    eval_setting = setting.replace("sampling.", "eval.")
    if in_evaluation and run.setting(eval_setting):
        setting = eval_setting
    if value := run.setting(setting):
        return f"Raise {setting} from {value:g}.", setting
    return f"Raise {setting}.", setting
