"""Small tasks for the `multi-domain` recipe. Each set is fixed, and no question is on both sides of its split."""

import operator
import random
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

from atoll.core.records import Message
from atoll.envs.graders import choice
from atoll.recipes import files
from atoll.recipes.messages import chat

Rows = list[dict[str, Any]]
HELD_OUT = 30  # tasks of each domain

_STORIES: dict[str, Callable[[int, int], int]] = {
    "A box holds {} pens. We put in {} more. How many pens are in it?": operator.add,
    "There are {} red cups and {} blue cups. How many cups is that?": operator.add,
    "A tree has {} pears, and {} fall. How many are left?": operator.sub,
    "There are {} bags of {} nuts each. How many nuts is that?": operator.mul,
}
_KINDS = {
    "an animal": "tiger rabbit horse monkey wolf sheep",
    "a fruit": "apple lemon banana cherry peach grape",
    "a color": "red green blue yellow purple brown",
    "a country": "France Japan Brazil Kenya Canada India",
    "a tool": "hammer saw drill wrench shovel chisel",
}
_FUNCTIONS = {
    "x plus {}": "x + {}",
    "x minus {}": "x - {}",
    "{} minus x": "{} - x",
    "the remainder of x divided by {}": "x % {}",
    "the larger of x and {}": "max(x, {})",
    "whether x is less than {}": "x < {}",
}


def _ask(example: str, reply: str, question: str) -> list[Message]:
    """Return a prompt in which one worked example shows the form of a reply."""
    return chat("Reply briefly.", example, reply, question)


def _shuffled(rows: Iterable[dict[str, Any]]) -> Rows:
    listed = list(rows)
    return random.Random(0).sample(listed, len(listed))


def _math() -> Rows:
    example = "A shelf has 10 books. We add 3. How many books are on it?", "10 + 3 = 13"
    return _shuffled(
        {"prompt": _ask(*example, story.format(a, b)), "answer": operation(a, b)}
        for (story, operation), a, b in product(_STORIES.items(), range(2, 13), range(2, 10))
        if a > b
    )


def _choice() -> Rows:
    # The grader also takes an option's text. A model this small cannot tell which letter goes with an option.
    example = f"Which of these is a drink?\n\nA) chair\nB) tea\nC) cloud\n\n{choice.INSTRUCTION}", "Answer: tea"
    rows = []
    for kind, words in _KINDS.items():
        others = [word for other in _KINDS.values() if other != words for word in other.split()]
        for word in words.split():
            rng = random.Random(word)
            distractors = rng.sample(others, 16)
            for wrong in zip(distractors[::2], distractors[1::2], strict=True):
                question = _ask(*example, f"Which of these is {kind}?")
                rows.append({"prompt": question, "choices": rng.sample([word, *wrong], 3), "answer": word})
    return _shuffled(rows)


def _code() -> Rows:
    ask = "Write a Python function f(x) that returns {}."
    return _shuffled(
        {
            "prompt": _ask(ask.format("x times 2"), "def f(x): return x * 2", ask.format(words.format(n))),
            "entry_point": "f",
            "tests": f"for x in range(-50, 50):\n    assert f(x) == ({value.format(n)})",
        }
        for (words, value), n in product(_FUNCTIONS.items(), range(3, 40))
    )


def math_train() -> Rows:
    return _math()[HELD_OUT:]


def math_held_out() -> Rows:
    return _math()[:HELD_OUT]


def choice_train() -> Rows:
    return _choice()[HELD_OUT:]


def choice_held_out() -> Rows:
    return _choice()[:HELD_OUT]


def code_train() -> Rows:
    return _code()[HELD_OUT:]


def code_held_out() -> Rows:
    return _code()[:HELD_OUT]


def shell_held_out() -> Rows:
    return _shuffled(files.one_command_held_out())[:HELD_OUT]
