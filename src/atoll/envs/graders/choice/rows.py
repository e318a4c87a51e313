"""Read the options of a multiple-choice row, and decide which of them its `answer` means.

Data sets follow different conventions, and one row often does not show which: `2` may count from 0, count from 1, or
be an option's text. So `resolve_answers` looks at the whole file.
"""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from atoll.core.records import Task
from atoll.tasks.columns import snake_case_row
from atoll.tasks.formats import parse_json

# The conventions for `answer`, in the words that messages use.
LETTER = "a letter"
FROM_0 = "an index from 0"
FROM_1 = "a position from 1"
TEXT = "a choice's text"
Readings = dict[str, int]  # for each convention that fits a row, the index of the option that it gives

_WRONG_ANSWER_COLUMN = re.compile(r"incorrect_answer_?\d+")  # as in GPQA
_WHOLE_NUMBER = re.compile(r"([0-9]{1,30})(?:\.0+)?")  # "2" or "2.0"


class _Row(NamedTuple):
    task: Task
    readings: Readings


def read(task: Task) -> tuple[list[str], str]:
    """Return the options to show, if the prompt does not hold them, and the right letter. Raises `ValueError`.

    This looks at one row only. Where that would mislead, `resolve_answers` has replaced the answer by its letter.
    """
    options, index_by = readings(task)
    answer = task.data["answer"]
    index_by.pop(FROM_1, None)
    if LETTER in index_by and _text(answer).isupper():
        return options, LETTERS[index_by[LETTER]]
    if LETTER in index_by and TEXT in index_by:
        return options, LETTERS[index_by[TEXT]]
    if FROM_0 in index_by and not isinstance(answer, str):
        return options, LETTERS[index_by[FROM_0]]
    indices = set(index_by.values())
    if len(indices) > 1:
        raise ValueError(f"`answer` {answer!r} is the text of one choice and the index of another: give the letter")
    if not indices:
        raise _unreadable(answer, options)
    return options, LETTERS[indices.pop()]


def readings(task: Task) -> tuple[list[str], Readings]:
    """Return the row's options, and every way to read its answer. Raises `ValueError` if there is none."""
    row = snake_case_row(task)
    answer = row.get("answer")
    if isinstance(answer, bool) or not isinstance(answer, str | int | float) or not _text(answer):
        raise ValueError("the choice grader needs `answer`, as text or a number")
    text = _text(answer)

    wrong = [_text(value) for key, value in row.items() if _WRONG_ANSWER_COLUMN.fullmatch(key) and _text(value)]
    if wrong:
        # A hash shuffles the options, so that the order is the same for any seed, file order or version of Python.
        question = str(task.prompt).strip()
        options = sorted(_option_texts([text, *wrong]), key=lambda option: _digest(question + option))
        return options, {TEXT: options.index(text)}

    choices = row.get("choices") or row.get("options") or _lettered_columns(task)
    options = _option_texts(choices) if choices else []
    index_by = _readings_of(text, options)
    if not index_by:
        raise _unreadable(answer, options)
    return options, index_by


def _lettered_columns(task: Task) -> list[Any]:
    """Return the options in columns `A`, `B` and so on. Columns `a` and `b` are more likely the terms of a sum."""
    values = list(takewhile(lambda value: value != "", (task.data.get(letter, "") for letter in LETTERS)))
    return values if len(values) > 1 else []


def _readings_of(answer: str, options: list[str]) -> Readings:
    index_by: Readings = {}
    letter = answer.strip("().").upper()
    if letter in list(LETTERS[: len(options) or None]):
        index_by[LETTER] = LETTERS.index(letter)
    number = _WHOLE_NUMBER.fullmatch(answer)
    for convention, first in ((FROM_0, 0), (FROM_1, 1)):
        if number and 0 <= int(number[1]) - first < len(options):
            index_by[convention] = int(number[1]) - first
    whole_options = [option.removesuffix(".0") for option in options]  # a table of floats writes 4 as 4.0
    if answer in options:
        index_by[TEXT] = options.index(answer)
    elif number and number[1] in whole_options:
        index_by[TEXT] = whole_options.index(number[1])
    return index_by


def resolve_answers(tasks: list[Task], other_tasks: Callable[[], list[Task]]) -> list[Task]:
    """Read all of a file's answers by one convention. Raises `ValueError` if none fits, or if several disagree.

    `other_tasks` reads the environment's other task set, and is called only if that could decide the matter.
    A task changes only if `read` would get it wrong, and it keeps its id.
    """
    all_rows = [_Row(task, readings(task)[1]) for task in tasks]
    resolved = list(tasks)
    for indices in _groups([row.readings for row in all_rows]):
        rows = [all_rows[index] for index in indices]
        conventions = _common_conventions([row.readings for row in rows])
        if not conventions:
            raise ValueError(
                f"its answers cannot all be read in one way: {_describe_conflict(rows)}. Give them as letters"
            )
        if _ambiguous_task(rows, conventions) or conventions == {FROM_1}:
            conventions = _narrowed(conventions, [readings(task)[1] for task in other_tasks()])
        if ambiguous := _ambiguous_task(rows, conventions):
            raise ValueError(
                f"{_describe_answer(ambiguous)} may be {' or '.join(sorted(conventions))}, and no row tells which. "
                "Give the answers as letters, with one at least that is no choice's text"
            )
        convention = min(conventions)  # any will do, since they all give the same options
        for index, row in zip(indices, rows, strict=True):
            resolved[index] = _with_letter(row.task, LETTERS[row.readings[convention]])
    return resolved


def _groups(rows: list[Readings]) -> list[list[int]]:
    """Group the rows that must be read alike. That is all of them, unless the file mixes letters, numbers and text."""
    if _common_conventions(rows):
        return [list(range(len(rows)))]
    groups: dict[str, list[int]] = {}
    for index, row in enumerate(rows):
        if LETTER in row:
            kind = "letters"
        elif FROM_0 in row or FROM_1 in row:
            kind = "numbers"
        else:
            kind = "text"
        groups.setdefault(kind, []).append(index)
    return list(groups.values())


def _common_conventions(rows: list[Readings]) -> set[str]:
    return {LETTER, FROM_0, FROM_1, TEXT}.intersection(*rows)


def _ambiguous_task(rows: list[_Row], conventions: set[str]) -> Task | None:
    """Find a task to which these conventions give different options."""
    for row in rows:
        if len({row.readings[convention] for convention in conventions}) > 1:
            return row.task
    return None


def _narrowed(conventions: set[str], other_rows: list[Readings]) -> set[str]:
    """Keep the conventions that also fit the environment's other task set, if any of them does."""
    of_other_set = _common_conventions(other_rows)
    if conventions == {FROM_1} and FROM_0 in of_other_set and FROM_1 not in of_other_set:
        raise ValueError("its answers count from 1, but the environment's other task set counts from 0. Give letters")
    return (conventions & of_other_set) or conventions


def _describe_conflict(rows: list[_Row]) -> str:
    """Give up to three examples, choosing the rows that allow the fewest conventions."""
    examples = {frozenset(row.readings): row.task for row in reversed(rows)}
    strictest = sorted(examples, key=len)[:3]
    return "; ".join(
        f"{_describe_answer(examples[allowed])} is {' or '.join(sorted(allowed))}" for allowed in strictest
    )


def _describe_answer(task: Task) -> str:
    question = task.prompt if isinstance(task.prompt, str) else task.id
    return f"the answer {task.data['answer']!r} to {question[:60]!r}"


def _with_letter(task: Task, letter: str) -> Task:
    try:
        if read(task)[1] == letter:
            return task  # its hash stays the same, so that a stored run resumes
    except ValueError:
        pass
    return replace(task, data={**task.data, "answer": letter})


def _unreadable(answer: Any, options: list[str]) -> ValueError:
    expected = "a letter, as there are no `choices`"
    if options:
        expected = f"a letter up to {LETTERS[len(options) - 1]}, {FROM_0}, {FROM_1} in every row, or {TEXT}"
    return ValueError(f"`answer` is {_text(answer)!r:.60}, but the choice grader needs {expected}")


def _text(value: Any) -> str:
    return str(value).strip()


def _digest(text: str) -> bytes:
    return hashlib.sha256(" ".join(text.split()).encode()).digest()


def _option_texts(choices: Any) -> list[str]:
    if isinstance(choices, str) and choices.lstrip().startswith(("[", "{")):
        choices = parse_json(choices)
    if not isinstance(choices, list) or not 2 <= len(choices) <= len(LETTERS):
        raise ValueError("`choices` must be a list of 2 to 26 options")
    if not all(isinstance(choice, str | int | float) and _text(choice) for choice in choices):
        raise ValueError("each of `choices` must be text or a number")
    return [_text(choice) for choice in choices]
