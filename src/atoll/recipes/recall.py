"""The `compaction` recipe's tasks: two pages that do not fit the context together.

The first holds a password among other facts, and the second asks for it. The recipe keeps no turn beside the summary,
so only the summary can preserve the password. Held-out tasks have passwords that training never shows.
"""

import random
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

from atoll.core.environment import Grade, Observation, Session
from atoll.core.explanation import compared
from atoll.core.records import Episode, Task

# Every word is one token for SmolLM2, so all pages are equally long.
TRAINED = """apple river stone cloud tiger lemon piano ocean bread candle forest silver rocket garden planet winter
coffee mirror pepper castle dragon engine flower guitar island jacket ladder monkey pencil rabbit salmon button"""
UNSEEN = "anchor bridge camera desert eagle finger ginger hammer marble needle pocket shadow temple tunnel wallet"
THINGS = "door wall roof floor table chair lamp desk fence gate boat car"
COLOURS = "red green blue yellow purple brown black white"

OPENING = [
    {"role": "system", "content": "You read two pages, and are then asked for the password."},
    {"role": "user", "content": "Say OK."},
    {"role": "assistant", "content": "OK"},
    {"role": "user", "content": "Say OK."},
]


def _tasks(name: str, passwords: list[str], count: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(name)
    for number in range(count):
        password = passwords[number % len(passwords)]
        sentences = [f"The {thing} is {rng.choice(COLOURS.split())}." for thing in rng.sample(THINGS.split(), 10)]
        first_page = rng.sample([*sentences[:5], f"The password is {password}."], 6)
        pages = [" ".join(first_page), " ".join(sentences[5:]) + "\nWhat is the password?"]
        yield {"id": f"{name}-{number}", "prompt": OPENING, "pages": pages, "password": password}


def train() -> Iterator[dict[str, Any]]:
    return _tasks("train", TRAINED.split(), 640)


def held_out() -> Iterator[dict[str, Any]]:
    return _tasks("test", UNSEEN.split(), 96)


class RecallSession(Session):
    def __init__(self, task: Task) -> None:
        self.messages = task.messages()
        self.password = task.data["password"]
        self.pages = list(task.data["pages"])  # those that have not been shown yet
        self.answered = False

    async def act(self, reply: str) -> Observation | None:
        if self.pages:
            return Observation(self.pages.pop(0))
        self.answered = True
        return None

    async def grade(self, reply: str, episode: Episode) -> Grade:
        named = set(re.findall("[a-z]+", reply.lower())) & {*TRAINED.split(), *UNSEEN.split()}
        found = ", ".join(sorted(named)) or "none of the known words"
        if not self.answered:
            found = "no answer, since the episode ended before the question"
        return Grade(float(self.answered and named == {self.password}), compared(self.password, found))


class Recall:
    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        yield RecallSession(task)
