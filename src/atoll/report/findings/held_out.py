"""Findings from the held-out tasks: what they show about training, and why they may show too little."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean, pstdev

from atoll.core.records import Event
from atoll.report.findings.history import SOLVED, Finding, History, total
from atoll.report.pairs import distinct_tasks, mean_by_task, reward_gains, success_gains, verdict_gains
from atoll.report.statistics import NEGLIGIBLE, UNSEEN, gain_interval
from atoll.report.usage import judge_change

MIN_SHRINKAGE = 0.1  # replies have shrunk once they have lost this share of their tokens
MIN_EPISODES = 64  # on each side, to compare the lengths of replies
Z_INTERVAL = 1.96  # half the width of a 95% interval, in standard errors
Z_CHANCE = 1.28  # one measurement in five is off by more than this many standard errors, one way or the other


def leaks(run: History) -> Iterator[Finding]:
    """Report held-out tasks that are also training tasks, of this run or of its parent."""
    trained_on = run.evaluations[-1].get("trained_on") if run.evaluations else None
    for env, leak in run.start.get("leaks", {}).items():
        setting = run.held_out_key(env)
        message = (
            f"{leak['count']} of the {leak['of']} held-out tasks are also training tasks: "
            f"in {env}, {leak['held_out']} ({leak['prompt']!r}) is the training task {leak['train']}."
        )
        if trained_on and all(trained_on):
            message += " No other task is held out, so the figures say nothing of new tasks."
        elif trained_on:
            message += " The figures leave them out."
        yield Finding("tasks", f"{message} Take them out of {setting}.", setting, about=f"leak in {env}")
    yield from _seen_by_parent(run, trained_on)


def _seen_by_parent(run: History, trained_on: list[bool] | None) -> Iterator[Finding]:
    parent = run.start.get("parent")
    if not parent or not parent["held_out"]:
        return
    if parent["seen"]:
        message = (
            f"{parent['seen']} of the {parent['held_out']} held-out tasks, such as {parent['example']}, are not new to "
            f"this model: {parent['run']} trained on them, or chose its best checkpoint by them."
        )
        if trained_on and all(trained_on):
            message += " No other task is held out, so the figures say nothing of new tasks."
        elif trained_on:
            message += " The figures leave them out."
        yield Finding("tasks", message, about="seen by the parent")
    if not parent["complete"]:
        message = (
            f"An earlier version of atoll trained {parent['run']} or its parent, and did not record on which tasks. "
            "Check for yourself that the held-out tasks were not among them."
        )
        yield Finding("tasks", message, about="unknown to the parent")


def copies(run: History) -> Iterator[Finding]:
    """Report held-out rows that are copies of each other."""
    copy_of = run.evaluations[-1].get("copy_of") if run.evaluations else None
    if copy_of:
        setting = run.held_out_key(_largest_env(run.evaluations[-1]))
        message = (
            f"The {len(copy_of)} held-out rows hold only {len(set(copy_of))} different tasks, and copies count as one. "
            f"Take the copies out of {setting}, and raise eval.samples instead."
        )
        yield Finding("tasks", message, setting, about="copies")


def too_few_tasks(run: History) -> Iterator[Finding]:
    """Warn after the first evaluation if the held-out set is too small to show a modest gain, whatever happens next."""
    if not run.evaluations:
        return
    tasks = len(distinct_tasks(run.evaluations[:1]))
    smallest_visible = UNSEEN / tasks
    if smallest_visible > 2 * NEGLIGIBLE:
        setting = run.env_key(_largest_env(run.evaluations[0]), "eval_tasks")
        invisible = f"a gain under {smallest_visible:.2f}" if smallest_visible < 1 else "any gain"
        message = (
            f"{tasks} held-out tasks cannot show {invisible}. "
            f"It takes at least {math.ceil(UNSEEN / NEGLIGIBLE)} tasks to show a gain of {NEGLIGIBLE}: "
            f"add more to {setting}."
        )
        yield Finding("undecided", message, setting)


def is_learning(run: History) -> bool:
    """Return whether the training reward or the held-out score has risen by more than chance."""
    if _reward_rise(run.steps):
        return True
    evaluations = _base_and_latest(run)
    if not evaluations:
        return False
    low, _ = gain_interval(verdict_gains(*evaluations))
    return low > 0


def fall(run: History) -> Iterator[Finding]:
    """Report that held-out success fell clearly, or that it fell at all while replies got shorter.

    The second happens when a model learns to leave things out, such as the clauses of an SQL query.
    """
    evaluations = _base_and_latest(run)
    if not evaluations:
        return
    before, after = evaluations
    gains = success_gains(before, after)
    gain = fmean(gains)
    low, high = gain_interval(gains)
    # Failed episodes count as unsolved, but they are not the policy's fault.
    extra_failures = max(0, sum(after["failures"].values()) - sum(before["failures"].values()))
    loss_from_failures = extra_failures / after["episodes"]
    if gain + loss_from_failures >= 0 or before["weights"] == after["weights"]:
        return

    success = fmean(mean_by_task(after["solved"], distinct_tasks(evaluations))) / after["samples"]
    is_clear = high + loss_from_failures < 0
    lengths = _shrinking_lengths(run, before, after)
    # A dip within the noise is usual early in a run, and in a run that has little left to learn.
    if not is_clear and (not lengths or run.in_progress or success >= SOLVED):
        return

    caveat = "" if is_clear else ", so it may be chance"
    evidence = (
        f"By step {after['step']} held-out success fell from {success - gain:.2f} to {success:.2f} "
        f"(95% interval {low:+.2f} to {high:+.2f}{caveat})"
    )
    if lengths:
        evidence += (
            f", and replies shrank from {lengths[0]:.0f} to {lengths[1]:.0f} tokens an episode: "
            "the model may be learning to leave out parts of its answers"
        )
    lr = run.setting("algorithm.lr")
    from_lr = f" from {lr:g}" if lr else ""
    add_warmup = "" if run.setting("algorithm.lr_warmup") else ", set algorithm.lr_warmup"
    advice = (
        f"Lower algorithm.lr{from_lr} to about a third{add_warmup}, "
        "and check that the grader passes every right answer."
    )
    yield Finding("held_out_fall", f"{evidence}. {advice}", "algorithm.lr")


def no_transfer(run: History) -> Iterator[Finding]:
    """Report that the training reward rose while the held-out score stayed flat."""
    evaluations = _base_and_latest(run)
    if not evaluations:
        return
    before, after = evaluations
    rise = _reward_rise([step for step in run.steps if step["step"] <= after["step"]])
    if not rise or before.get("success", 0) >= SOLVED:
        return
    gains = verdict_gains(before, after)
    low, high = gain_interval(gains)
    if low <= 0 and fmean(gains) < NEGLIGIBLE and high < 3 * NEGLIGIBLE:
        measure = "held-out reward, as a share of its range," if reward_gains(before, after) else "held-out success"
        setting = run.env_key(_largest_env(after), "tasks")
        message = (
            f"By step {after['step']} training reward rose from {rise[0]:.2f} to {rise[1]:.2f}, "
            f"but {measure} moved by {fmean(gains):+.2f} (95% interval {low:+.2f} to {high:+.2f}). "
            "Read some episodes to see whether the policy is gaming the reward. "
            f"If it is not, add tasks like the held-out ones to {setting}."
        )
        yield Finding("no_transfer", message, setting)


def why_inconclusive(run: History, before: Event, after: Event, changed: bool) -> Finding:
    """Explain an inconclusive verdict. `changed` says whether the policy's weights changed."""
    if change := judge_change(before, after):
        advice = "Name one version of it, and run `atoll eval --checkpoint`"
        return Finding("undecided", f"The judge was {change}, so its scores cannot be compared. {advice}.")
    gains = verdict_gains(before, after)
    graded = reward_gains(before, after)
    low, high = gain_interval(gains)
    if not low <= 0 <= high:
        measure = "reward" if graded else "success"
        cause = "episodes that failed could account for it" if changed else "the weights are the same"
        return Finding("undecided", f"Held-out {measure} moved, but {cause}. Look at the environment first.")

    advice = f"About {tasks_needed(gains)} tasks would decide a gain like this one"
    if graded:
        evidence = (
            f"With {len(gains)} held-out tasks, the gain in reward could be anywhere "
            f"from {low * graded.span:+.2f} to {high * graded.span:+.2f}."
        )
    else:
        successes = sum(before["solved"]) + sum(after["solved"])
        noun = "success" if successes == 1 else "successes"
        evidence = (
            f"With {len(gains)} held-out tasks and {successes} {noun}, the gain could be anywhere "
            f"from {low:+.2f} to {high:+.2f}."
        )
        # An interval this narrow is inconclusive only when there were too few successes.
        if not successes or (low > -NEGLIGIBLE and high < NEGLIGIBLE):
            advice += ", but only if the model can solve some"
    setting = run.env_key(_largest_env(after), "eval_tasks")
    return Finding("undecided", f"{evidence} {advice}: add more to {setting}, or train for more steps.", setting)


def tasks_needed(gains: Sequence[float]) -> int:
    """Return how many tasks would show a gain like this one to be real or to be negligible, whichever takes fewer."""
    gain = abs(fmean(gains))
    margin = max(gain, NEGLIGIBLE - gain)
    # The margin must cover both chance and the interval. With n tasks, those come to `noise / sqrt(n) + unseen / n`.
    noise = (Z_INTERVAL + Z_CHANCE) * pstdev(gains)
    unseen = UNSEEN * (1 + gain)
    sqrt_n = (noise + math.sqrt(noise**2 + 4 * unseen * margin)) / (2 * margin)
    return 1 + int(max(sqrt_n**2, len(gains)))


def _base_and_latest(run: History) -> tuple[Event, Event] | None:
    """Return the base policy's evaluation and the latest trained policy's, if the run has both."""
    base = [evaluation for evaluation in run.evaluations if evaluation["step"] == 0]
    later = [evaluation for evaluation in run.evaluations if evaluation["step"]]
    if not base or not later:
        return None
    return base[-1], max(reversed(later), key=lambda evaluation: evaluation["step"])


def _reward_rise(steps: Sequence[Event]) -> tuple[float, float] | None:
    """Return the mean training reward in the first and the last third of the steps, if it rose by more than noise."""
    rewards = [step["reward"] for step in steps if step["reward"] is not None]
    third = len(rewards) // 3
    if third < 3:
        return None
    first, last = fmean(rewards[:third]), fmean(rewards[-third:])
    # The noise is estimated from consecutive steps, so that the rise itself does not count as noise.
    noise = math.sqrt(fmean((b - a) ** 2 for a, b in pairwise(rewards)) / third)
    scale = max(abs(reward) for reward in rewards)
    if last - first <= max(3 * noise, scale / 10):
        return None
    return first, last


def _shrinking_lengths(run: History, before: Event, after: Event) -> tuple[float, float] | None:
    """Return the early and the late tokens an episode, if they fell on the held-out tasks, or else in training."""
    steps = [step for step in run.steps if step["step"] <= after["step"]]
    third = max(1, len(steps) // 3)
    for early_events, late_events in (([before], [after]), (steps[:third], steps[-third:])):
        early, late = _tokens_per_episode(early_events), _tokens_per_episode(late_events)
        if early and late and late <= (1 - MIN_SHRINKAGE) * early:
            return early, late
    return None


def _tokens_per_episode(events: Sequence[Event]) -> float | None:
    """Return None if there are too few episodes to tell."""
    episodes = total(events, "episodes")
    return total(events, "sampled_tokens") / episodes if episodes >= MIN_EPISODES else None


def _largest_env(evaluation: Event) -> str | None:
    """Return the environment with the most held-out episodes."""
    envs = evaluation.get("envs", {})
    return max(envs, key=lambda name: envs[name].get("episodes", 0), default=None)
