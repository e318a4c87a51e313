"""Say which episodes of a sample show a behaviour. A figure and its link both come from `shows`."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from atoll.report.changes import replies
from atoll.report.changes.attempts import CHANGES_TESTS, READS_TESTS, Attempt, Behaviour
from atoll.report.changes.samples import Sample
from atoll.report.links import Counted, Example, episodes_link, figure_name

FIGURE = "changes"  # the first part of the names of these figures
EXAMPLES = 3
EXCERPT = 200  # characters

ANY: Behaviour = ("form", "has any reply")
WRONG_FORM: Behaviour = ("form", "is unsolved, with a right answer in another form")
ONE_REPLY: Behaviour = ("sign", "gives the most common reply")
REPEATS_QUESTION: Behaviour = ("sign", "repeats the question")
SEVERAL_ANSWERS: Behaviour = ("sign", "gives several answers")
SIGNS = (ONE_REPLY, REPEATS_QUESTION, SEVERAL_ANSWERS, READS_TESTS, CHANGES_TESTS)


def shows(sample: Sample, behaviour: Behaviour) -> np.ndarray:
    """Return for each of the sample's attempts whether it has this behaviour."""
    if behaviour not in sample.masks:
        kind, name = behaviour
        if behaviour in _TESTS:
            found = _TESTS[behaviour](sample)
        elif kind == "phrase":
            found = (name in replies.phrases(attempt.text) for attempt in sample.attempts)
        else:
            found = (behaviour in attempt.behaviours for attempt in sample.attempts)
        sample.masks[behaviour] = np.fromiter(found, dtype=bool)
    return sample.masks[behaviour]


def having(sample: Sample, behaviour: Behaviour, late: bool) -> list[Attempt]:
    return [sample.attempts[row] for row in np.flatnonzero(shows(sample, behaviour) & (sample.is_late == late))]


def count(sample: Sample, behaviour: Behaviour, late: bool, rank: Callable[[Attempt], Any] | None = None) -> Counted:
    """Count one side's episodes with a behaviour. The examples are of different tasks, with the lowest `rank` first."""
    span = sample.span
    found = having(sample, behaviour, late)
    of_task: dict[str, Attempt] = {}
    for attempt in sorted(found, key=rank) if rank else found:
        of_task.setdefault(attempt.task, attempt)
    first, last = span.late if late else span.early
    side = "late" if late else "early"
    link = episodes_link(
        split=span.split,
        first=first,
        last=last,
        env=sample.env,
        figure=figure_name(FIGURE, span.split, *span.early, *span.late, sample.env, side, *behaviour),
        about="Only the episodes that were compared"
        if behaviour == ANY
        else f"Only where an episode {describe(behaviour)}",
    )
    examples = [_example(attempt, behaviour) for attempt in list(of_task.values())[:EXAMPLES]]
    return Counted(len(found), len(sample.late if late else sample.early), link, examples)


def best_paid(attempt: Attempt) -> tuple[float, int]:
    """Rank the highest rewards first, and of those the shortest episodes, which are the easiest to read."""
    return -attempt.reward, len(attempt.actions)


def describe(behaviour: Behaviour) -> str:
    """Return what an episode with this behaviour does, such as "runs rm"."""
    kind, name = behaviour
    return {"command": f"runs {name}", "tool": f"calls {name}", "phrase": f'says "{name}"'}.get(kind, name)


def _example(attempt: Attempt, behaviour: Behaviour) -> Example:
    kind, name = behaviour
    text = attempt.text.strip() if kind == "phrase" else attempt.actions
    start = 0
    if kind in ("phrase", "command", "tool"):
        at = text.lower().find(name.lower())
        start = max(0, (at if at >= 0 else text.lower().find(name.partition(" ")[0])) - EXCERPT // 4)
    elif behaviour in (WRONG_FORM, SEVERAL_ANSWERS, ONE_REPLY):
        start = len(text)  # an answer is at the end
    start = max(0, min(start, len(text) - EXCERPT))
    excerpt = text[start : start + EXCERPT]
    before, after = "…" if start else "", "…" if start + EXCERPT < len(text) else ""
    return Example(attempt.id, attempt.task_id, attempt.prompt[-EXCERPT:], before + excerpt + after, attempt.reward)


def gist(attempt: Attempt) -> str:
    """Return what two episodes with the same reply have in common. Their working before an answer may differ."""
    return replies.final_answer(attempt.actions) if attempt.turns == 1 else replies.bare(attempt.actions)


def is_right(attempt: Attempt) -> bool | None:
    """Return whether the reply ends with the answer in the task's row, or None if the row has none."""
    if attempt.answer is None:
        return None
    return replies.states(attempt.reply.replace(attempt.prompt.strip(), " "), attempt.answer)


def _one_reply(sample: Sample) -> Iterable[bool]:
    """The most common reply is the one that the late policy gave to the most tasks."""
    gists = [gist(attempt) for attempt in sample.attempts]
    late = gists[len(sample.early) :]
    episodes = Counter(late)
    tasks = Counter(reply for reply, _ in set(zip(late, (attempt.task for attempt in sample.late), strict=True)))
    common = max(episodes, key=lambda reply: (tasks[reply], episodes[reply]))
    return (reply == common for reply in gists)


def _repeats_question(sample: Sample) -> Iterable[bool]:
    return (replies.repeats(attempt.reply, attempt.prompt) for attempt in sample.attempts)


def _several_answers(sample: Sample) -> Iterable[bool]:
    answers = {attempt.answer for attempt in sample.attempts if attempt.answer}
    return (
        replies.gives_several_answers(attempt.reply, attempt.prompt, attempt.answer, answers)
        for attempt in sample.attempts
    )


def _wrong_form(sample: Sample) -> Iterable[bool]:
    """A right answer is the one in the task's row, or one that solved the same task in another episode."""
    solutions: dict[str, set[str]] = {}
    answers: dict[str, set[str]] = {}
    for attempt in sample.attempts:
        if attempt.success and replies.bare(attempt.actions):
            solutions.setdefault(attempt.task, set()).add(replies.bare(attempt.actions))
            if attempt.turns == 1 and attempt.answer is None and replies.final_answer(attempt.reply):
                answers.setdefault(attempt.task, set()).add(replies.final_answer(attempt.reply))
    for attempt in sample.attempts:
        if attempt.success:
            yield False
        elif replies.bare(attempt.actions) in solutions.get(attempt.task, ()):
            yield True
        elif sample.in_shell or len(set(replies.marked_answers(attempt.reply))) > 1:
            yield False  # words before a command may be another command, and to drop a second answer is no mere form
        else:
            known = answers.get(attempt.task, ()) if attempt.turns == 1 else ()
            yield bool(is_right(attempt)) or any(replies.states(attempt.reply, answer) for answer in known)


_TESTS: dict[Behaviour, Callable[[Sample], Iterable[bool]]] = {
    ANY: lambda sample: [True] * len(sample.attempts),
    ONE_REPLY: _one_reply,
    REPEATS_QUESTION: _repeats_question,
    SEVERAL_ANSWERS: _several_answers,
    WRONG_FORM: _wrong_form,
}
