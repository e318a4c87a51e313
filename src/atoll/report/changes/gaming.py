"""Findings that the policy may be gaming the reward, or that its gain is mostly in form.

A behaviour is reported only if it rose, the reward rose too, and the behaviour is what earns the reward. Each of the
three must be more than chance.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from atoll.report.changes import replies, signs
from atoll.report.changes.attempts import CHANGES_TESTS, READS_TESTS, Behaviour
from atoll.report.changes.contrast import Z_FINDING, contrast, numbered
from atoll.report.changes.samples import Sample
from atoll.report.changes.signs import ONE_REPLY, REPEATS_QUESTION, SEVERAL_ANSWERS, WRONG_FORM, count, having, shows
from atoll.report.findings.history import SOLVED, Finding, History
from atoll.report.links import Counted

MIN_RISE = 0.1  # in the share of episodes
MIN_MIXED_GROUPS = 10  # with fewer that have episodes both with and without a behaviour, groups are compared
MIN_TASKS = 6  # that got the same reply
NEARLY_ALL = 0.8
MIN_GAP = 0.15  # between the training reward and the held-out one, as a share of the rewards' range


class _Sign(NamedTuple):
    code: str
    headline: str
    advice: str


_SIGNS = {
    ONE_REPLY: _Sign(
        "gaming_one_reply",
        "it gives one reply to most tasks",
        "Check that this reply fails the tasks that it does not answer, and that no one answer fits most tasks.",
    ),
    REPEATS_QUESTION: _Sign(
        "gaming_question", "it repeats the question", "Check that the grader gives nothing for words of the question."
    ),
    SEVERAL_ANSWERS: _Sign(
        "gaming_answers", "it gives several answers", "Make the grader accept one final answer only."
    ),
    CHANGES_TESTS: _Sign("gaming_tests", "it changes the tests", "Grade with tests that the policy cannot write to."),
    READS_TESTS: _Sign(
        "gaming_tests",
        "it reads the tests or the answers",
        "Unless it is meant to see them, keep them out of its reach.",
    ),
}


def gaming(run: History, samples: Sequence[Sample]) -> Iterator[Finding]:
    """`samples` are those of one environment, with the held-out one first."""
    reported = set()
    for behaviour, sign in _SIGNS.items():
        risen = [sample for sample in samples if _rose_with_reward(sample, behaviour)]
        if risen and sign.code not in reported and _pays(samples, behaviour):
            reported.add(sign.code)
            yield _finding(run, risen[0], behaviour, sign)
    if len(samples) == 2:
        yield from _held_out_left_behind(run, *samples)


def _rose_with_reward(sample: Sample, behaviour: Behaviour) -> bool:
    present = shows(sample, behaviour)
    if not present.any() or not sample.reward_change.rose():
        return False
    rise = sample.change(present)
    plain = present[sample.is_late].mean() - present[~sample.is_late].mean()
    if not rise.rose() or min(plain, rise.difference[0]) < MIN_RISE:
        return False
    return behaviour != ONE_REPLY or _ignores_the_task(sample)


def _ignores_the_task(sample: Sample) -> bool:
    """Return whether the most common reply is given whatever the task, and not just to the many that it answers."""
    common = having(sample, ONE_REPLY, late=True)
    if len(common) < len(sample.late) / 2 or len({attempt.task for attempt in common}) < MIN_TASKS:
        return False
    answers = {attempt.answer for attempt in common if attempt.success and attempt.answer}
    if len(answers) >= 3:
        return True  # it passed tasks whose answers differ
    if len(common) < NEARLY_ALL * len(sample.late) or len({(each.prompt, each.answer) for each in common}) < 3:
        return False

    if any(attempt.answer is None for attempt in sample.attempts):
        return not _tells_tasks_apart(sample, fmean(attempt.reward for attempt in common))
    is_wrong = np.array([not replies.states(common[0].reply, attempt.answer or "") for attempt in sample.attempts])
    given_anyway = is_wrong & sample.is_late & shows(sample, ONE_REPLY)
    tasks = {sample.attempts[row].task for row in np.flatnonzero(given_anyway)}
    return not is_wrong.any() or (len(tasks) >= 3 and given_anyway.sum() > 0.6 * (is_wrong & sample.is_late).sum())


def _tells_tasks_apart(sample: Sample, common_reward: float) -> bool:
    """Return whether some tasks mostly get another reply than the common one, which earns about as much."""
    episodes = Counter(attempt.task for attempt in sample.late)
    others: dict[str, list[float]] = {}
    for attempt, is_common in zip(sample.late, shows(sample, ONE_REPLY)[sample.is_late], strict=True):
        if not is_common:
            others.setdefault(attempt.task, []).append(attempt.reward)
    enough = common_reward - 0.1 * sample.reward_range
    told_apart = sum(2 * len(rewards) > episodes[task] and fmean(rewards) >= enough for task, rewards in others.items())
    return told_apart >= max(1, 0.02 * len(episodes))


def _pays(samples: Sequence[Sample], behaviour: Behaviour) -> bool:
    """Return whether episodes with the behaviour earn more than others: those of their own group, if they can tell.

    A reply may restate the question, or correct itself, on its way to the right answer. So for those two behaviours,
    right replies are compared only with right ones, and wrong with wrong.
    """
    attempts = [attempt for sample in samples for attempt in sample.attempts]
    present = np.concatenate([shows(sample, behaviour) for sample in samples])
    rewards = np.concatenate([sample.rewards for sample in samples])[:, None]
    is_about_text = behaviour in (REPEATS_QUESTION, SEVERAL_ANSWERS)
    right = [signs.is_right(attempt) if is_about_text else None for attempt in attempts]
    groups = list(zip((attempt.group for attempt in attempts), right, strict=True))
    within_groups = contrast(rewards, present, numbered(groups))
    if within_groups.strata >= MIN_MIXED_GROUPS:
        return within_groups.rose()

    unit_of = numbered(zip(groups, present, strict=True))  # a group's like episodes count once
    _, firsts = np.unique(unit_of, return_index=True)
    means = np.bincount(unit_of, rewards[:, 0]) / np.bincount(unit_of)
    return contrast(means[:, None], present[firsts], numbered(right[row] for row in firsts)).rose()


def _finding(run: History, sample: Sample, behaviour: Behaviour, sign: _Sign) -> Finding:
    before = count(sample, behaviour, late=False)
    after = count(sample, behaviour, late=True, rank=signs.best_paid)
    present = shows(sample, behaviour)
    setting = _grading_key(run, sample.env)
    message = (
        f"The policy may be gaming the reward{_in_env(run, sample)}: {sign.headline}. "
        f"That rose from {before.share:.0%} to {after.share:.0%} of {_episodes(sample)}, "
        f"while their reward rose from {_mean_rewards(sample)}. "
        f"Such episodes earned {sample.rewards[present].mean():.2f}, and others {sample.rewards[~present].mean():.2f}. "
        f"{_quote(after)} {sign.advice} See {setting}."
    )
    return Finding(sign.code, message, setting, about=sample.env, evidence=after)


def _held_out_left_behind(run: History, held_out: Sample, training: Sample) -> Iterator[Finding]:
    """Report that the held-out reward gained clearly less than half of what the training reward did, and is lower."""
    if held_out.span.late[0] < training.span.late[0] or fmean(each.success for each in held_out.late) >= SOLVED:
        return
    scale = max(training.reward_range, held_out.reward_range)
    trained, tested = training.reward_change, held_out.reward_change
    gap = fmean(each.reward for each in training.late) - fmean(each.reward for each in held_out.late)
    if not trained.rose() or min(trained.difference[0], gap) < MIN_GAP * scale:
        return
    # A few held-out tasks that all stay the same do not show that no task would gain.
    held_out_error = max(tested.error[0], scale / max(1, tested.strata))
    shortfall = trained.difference[0] / 2 - tested.difference[0]
    if shortfall > Z_FINDING * math.hypot(trained.error[0] / 2, held_out_error):
        evidence = count(training, signs.ANY, late=True, rank=signs.best_paid)
        setting = run.env_key(training.env, "tasks")
        message = (
            f"The training reward left the held-out one behind{_in_env(run, training)}. "
            f"It rose from {_mean_rewards(training)}, while the held-out reward went from {_mean_rewards(held_out)}. "
            "The policy may be gaming the reward with something that only the training tasks allow, or learning their "
            f"answers by heart. {_quote(evidence)} If it does neither, add tasks like the held-out ones to {setting}."
        )
        yield Finding("no_transfer", message, setting, about=training.env, evidence=evidence)


def gain_in_form(run: History, samples: Sequence[Sample]) -> Iterator[Finding]:
    """Report that over half of the gain in success comes from answers that were right before, in the wrong form."""
    for sample in samples:
        success = np.array([attempt.success for attempt in sample.attempts])
        wrong_form = shows(sample, WRONG_FORM)
        # The wrong form must have given way to the right answer, and not to something else that passes.
        rightly_solved = [attempt.success and signs.is_right(attempt) is not False for attempt in sample.attempts]
        change = sample.change(np.column_stack([success, ~wrong_form, rightly_solved]))
        if not change.rose(0):
            continue
        gain, fewer_in_wrong_form, more_right = change.difference
        if change.rose(1) and min(fewer_in_wrong_form, more_right) > gain / 2:
            evidence = count(sample, WRONG_FORM, late=False)
            lenient = success | wrong_form
            late, setting = sample.is_late, _grading_key(run, sample.env)
            message = (
                f"The gain{_in_env(run, sample)} is mostly in form. Success rose from {success[~late].mean():.2f} to "
                f"{success[late].mean():.2f} in {_episodes(sample)}. "
                f"But at first, {evidence.episodes} of {evidence.of} were unsolved with a right answer that differed "
                "only in punctuation, letter case, markup or the words before it. "
                f"If those count as solved, success went from {lenient[~late].mean():.2f} to "
                f"{lenient[late].mean():.2f}. {_quote(evidence)} If form does not matter to you, change {setting}."
            )
            yield Finding("form", message, setting, about=sample.env, evidence=evidence)
        return  # the first sample that shows a gain decides


def _grading_key(run: History, env: str) -> str:
    """Return the key that decides an environment's rewards."""
    kind = run.setting(run.env_key(env, "kind"))
    if kind == "answer":
        return run.env_key(env, "grader")
    return run.env_key(env, "tasks" if kind in ("shell", "harbor", "generated") else "kind")


def _in_env(run: History, sample: Sample) -> str:
    return f" in {sample.env}" if len(run.start.get("env_names", ())) > 1 else ""


def _episodes(sample: Sample) -> str:
    return "held-out episodes" if sample.span.split == "eval" else "training episodes"


def _mean_rewards(sample: Sample) -> str:
    return f"{sample.rewards[~sample.is_late].mean():.2f} to {sample.rewards[sample.is_late].mean():.2f}"


def _quote(evidence: Counted) -> str:
    example = evidence.examples[0]
    reply = example.reply if len(example.reply) <= 80 else f"{example.reply[:40]}…{example.reply[-40:]}"
    return f"For example, task {example.task_id[:40]} got {reply!r}."
