"""Episodes that failed, crashed or tampered with their tests, or that a limit held back."""

from collections.abc import Iterator, Sequence

from atoll.core.records import Event
from atoll.report.findings.history import Finding, History, advise, solved, tally, total

ENOUGH = 64  # episodes
LIMITS = {
    "time": ("ran out of time", "agent.timeout"),
    "tokens": ("ran out of tokens", "sampling.episode_tokens"),
    "context": ("ran out of context", "sampling.context"),
    "reply": ("had a reply cut short", "sampling.max_tokens"),
    "turns": ("ran out of turns", "agent.max_turns"),
    "task_turns": ("ran out of the turns that their task allows", "tasks"),
}
# For each class, the advice, and its settings: the first that the recipe has, or else the last.
FAILURES = {
    "sandbox": ("If the machine is short of room, lower {}.", ["concurrency"]),
    "sampler": ("If the sampler is short of memory, lower {}.", ["concurrency"]),
    "worker": ("If the workers are short of memory, lower {}.", ["concurrency"]),
    "timeout": ("Raise {}, or lower concurrency.", ["agent.timeout"]),
    "agent": ("Mend the agent that {} names.", ["agent.command", "agent.function", "agent.kind"]),
    "grader": ("Mend the grading in {}.", [".grader", ".tasks"]),
    "environment": ("Mend the environment, or take the tasks that break it out of {}.", [".tasks"]),
}
# The settings that name the code that crashed.
CRASHES = {"agent": FAILURES["agent"][1], "grader": [".grader", ".verifier", ".kind"], "environment": [".kind"]}
TAMPERING = {
    "forged": "In {}, the policy interfered with the tests or their reward, and scored 0 (such as {}).",
    "withheld": "In {}, the policy changed files that the tests rely on, and the tests were run without those changes"
    " (such as {}). If the task calls for such a change, its reference solution should make it.",
}


def failures(run: History, where: str, events: Sequence[Event]) -> Iterator[Finding]:
    """Those that left an episode without a reward, and then the crashes."""
    yield from _without_reward(run, where, events)
    yield from _crashes(run, where, events)


def _crashes(run: History, where: str, events: Sequence[Event]) -> Iterator[Finding]:
    if not (counts := tally(events, "crashes")):
        return
    (kind, most), episodes = counts.most_common(1)[0], total(events, "episodes")
    if run.live and most < max(4, episodes / 20):
        return
    envs = run.by_env(events)
    env = max(envs, key=lambda name: tally(envs[name], "crashes")[kind])
    example = next(event["crash_examples"][kind] for event in reversed(envs[env]) if kind in event.get("crashes", ()))
    evidence = f"In {where}, {most} of {episodes} episodes crashed the {kind} and got the worst reward"
    evidence += f", such as in {env}" if env else ""
    advice = "If the reply is not to blame, mend {}, or have it signal an outage."
    setting = _first_set(run, env, CRASHES[kind])
    yield advise("crashes", f"{evidence}: {example.strip().rstrip('.')}.", advice, setting, kind)


def tampering(run: History) -> Iterator[Finding]:
    events = [*run.steps, *run.evaluations]
    for kind, count in sorted(tally(events, "tampering").items()):
        example = next(
            each["tampering_examples"][kind] for each in reversed(events) if kind in each.get("tampering", ())
        )
        message = TAMPERING[kind].format(f"{count} of {total(events, 'episodes')} episodes", example)
        yield Finding("tampering", message, about=kind)


def _first_set(run: History, env: str | None, keys: Sequence[str]) -> str:
    """The first of the keys that the recipe has, or else the last. One that starts with a dot is the environment's."""
    keys = [run.env_key(env, key[1:]) if key[0] == "." else key for key in keys]
    return next(filter(run.value, keys), keys[-1])


def _without_reward(run: History, where: str, events: Sequence[Event]) -> Iterator[Finding]:
    if not (counts := tally(events, "failures")):
        return
    (kind, most), episodes = counts.most_common(1)[0], total(events, "episodes")
    if run.live and most < max(4, episodes / 20):
        return
    envs = run.by_env(events)
    env = max(envs, key=lambda name: tally(envs[name], "failures")[kind])
    first = next(event for event in envs[env] if kind in event["failures"])
    example = str(first.get("failure_examples", {}).get(kind, first["failure_example"])).strip().rstrip(".")
    advice, keys = FAILURES.get(kind, FAILURES["environment"])
    keys = [key.replace(".tasks", ".eval_tasks") if events[0]["type"] == "eval" else key for key in keys]
    classes = ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
    evidence = f"In {where}, {counts.total()} of {episodes} episodes failed ({classes})"
    evidence += f", such as in {env}" if env else ""
    yield advise("failures", f"{evidence}: {example}.", advice, _first_set(run, env, keys), kind)


def limits(run: History, where: str, events: Sequence[Event]) -> Iterator[Finding]:
    """The one that most episodes met comes first."""
    for env, parts in run.by_env(events).items():
        episodes, rewarded = total(parts, "episodes") - tally(parts, "failures").total(), total(parts, "rewarded")
        met, anyway = tally(parts, "limits"), tally(parts, "limits_rewarded")
        stops = tally(parts, "stops")  # all that an older tape has
        counts = {limit: max(met[limit], 0 if limit == "turns" else stops[limit]) for limit in LIMITS}
        for limit, count in sorted(counts.items(), key=lambda item: -item[1]):
            (what, key), others = LIMITS[limit], episodes - count
            evidence = f"In {where}, {count} of {episodes} episodes{f' of {env}' if env else ''} {what}"
            if limit in ("reply", "turns", "task_turns"):
                # Many tasks end at these by design. They bind only if meeting them goes with earning nothing.
                expected = count * (rewarded - anyway[limit]) / others if others else 0
                binds = count > max(20, episodes * 2 / 3) and anyway[limit] <= max(count / 50, expected / 4)
                binds |= limit == "reply" and count > episodes / 4 and expected >= 30 * (anyway[limit] + 1)
                binds = binds and _wanting(run, parts, events[0])
                evidence += f", and {anyway[limit]} of those earned a reward"
                evidence += f", against {rewarded - anyway[limit]} of the other {others}" if others else ""
            else:
                binds = count > (episodes / 5 if limit != "time" else episodes / 20 if run.live else 0)
            if binds and not (run.live and episodes < ENOUGH):
                advice = _raise(run, key, env, events[0]["type"] == "eval")
                yield advise("limit", f"{evidence}.", *advice, f"{limit} in {env}" if env else limit)


def _wanting(run: History, parts: Sequence[Event], first: Event) -> bool:
    """Whether a want of rewards needs explaining.

    Not if there are none to be had, if the tasks have been learned, or if a hint is enough to earn one. Nor in the
    base policy's evaluation when a later policy can speak for itself.
    """
    later = run.live or run.steps or any(each["step"] for each in run.evaluations)
    rescued = any(part.get("hints", {}).get("rescued") for part in parts)
    graded = any(part["reward"] is not None for part in parts)
    return graded and not (solved(parts) or rescued or (later and first.get("step") == 0))


def _raise(run: History, key: str, env: str | None, held_out: bool) -> tuple[str, str]:
    if key == "tasks":
        return "Raise max_turns in the tasks of {}.", run.env_key(env, "eval_tasks" if held_out else key)
    if held_out and run.value(own := key.replace("sampling.", "eval.")):
        key = own
    return f"Raise {{}} from {run.value(key):g}." if run.value(key) else "Raise {}.", key
