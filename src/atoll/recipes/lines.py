"""The `hints` recipe's tasks: four jobs on a file's lines, with tools that a small model does not think of.

Each task's `hint` is its command. As in the quickstart, half of the held-out tasks have a wording that is never
trained on, and no pair of files is in both sets.
"""

import random
from collections.abc import Callable
from itertools import permutations
from typing import Any, NamedTuple

from atoll.recipes.files import ASK, FILES, OPENING, WORDS, checker, choose_wording

TRAIN = 100  # tasks of each family
HELD_OUT = 12


class Family(NamedTuple):
    """One kind of task, which reads the file `a` and writes the file `b`."""

    wordings: str  # separated by |
    command: str
    transform: Callable[[list[str]], list[str]]  # gives the lines of `b` from those of `a`


FAMILIES = {
    "reverse": Family(
        "write the lines of {a} in reverse order to {b}|reverse the order of the lines in {a}, and save them in {b}"
        "|copy {a} to {b} with its lines reversed|put the lines of {a} into {b}, in reverse",
        "tac {a} > {b}",
        lambda lines: lines[::-1],
    ),
    "count": Family(
        "write only the number of lines of {a} to {b}|count the lines of {a} and save just the number in {b}"
        "|find how many lines {a} has, and write the bare count to {b}|put the line count of {a}, alone, into {b}",
        "wc -l < {a} > {b}",
        lambda lines: [str(len(lines))],
    ),
    "initials": Family(
        "write the first letter of each line of {a} to {b}|save the initial of every line of {a} in {b}"
        "|keep one character from the start of each line of {a}, in {b}|put each first character in {a} into {b}",
        "cut -c1 {a} > {b}",
        lambda lines: [line[0] for line in lines],
    ),
    "headless": Family(
        "write all but the first line of {a} to {b}|save {a} without its top line as {b}"
        "|skip the header of {a} and copy the rest to {b}|put {a} into {b}, leaving out its first line",
        "sed 1d {a} > {b}",
        lambda lines: lines[1:],
    ),
}
# Every prompt, with a hint or without, has this example of how to use a hint.
EXAMPLE = [
    {"role": "user", "content": ASK.format("list the files in home") + "\n\nHint: ls -A home"},
    {"role": "assistant", "content": "ls -A home"},
]


def _tasks(numbers: range) -> list[dict[str, Any]]:
    tasks = []
    for name, family in FAMILIES.items():
        pairs = list(permutations(FILES, 2))
        random.Random(name).shuffle(pairs)
        for number in numbers:
            a, b = pairs[number]
            rng = random.Random(f"{name}{number}")
            lines = rng.sample(WORDS, rng.randint(3, 9))
            wording = choose_wording(family.wordings, number, held_out=number < HELD_OUT)
            ask = {"role": "user", "content": ASK.format(wording.format(a=a, b=b))}
            tasks.append(
                {
                    "id": f"{name}-{number}",
                    "family": name,
                    "prompt": [*OPENING[:3], *EXAMPLE, ask],
                    "files": {a: "".join(f"{line}\n" for line in lines)},
                    "check": checker({a: list(lines), b: family.transform(lines)}),
                    "hint": family.command.format(a=a, b=b),
                }
            )
    return tasks


def train() -> list[dict[str, Any]]:
    return _tasks(range(HELD_OUT, HELD_OUT + TRAIN))


def held_out() -> list[dict[str, Any]]:
    return _tasks(range(HELD_OUT))
