"""The `rao` recipe's tasks: the colours of the doors of two or three places, in order.

`look PLACE` shows a place's page, and the context has room for one page. So the agent either delegates each place to a
child, or visits them in turn and summarises the colours so far. Held-out tasks have places that training never shows.
"""

import random
import re
from collections.abc import AsyncIterator, Container, Iterator
from contextlib import asynccontextmanager
from typing import Any

from atoll.core.environment import Grade, Observation, Session
from atoll.core.explanation import compared
from atoll.core.records import Episode, Message, Task
from atoll.recipes.messages import alternating

# Every word is one token for SmolLM2, so all pages are equally long.
TRAINED = "hall kitchen school hotel church tower castle farm shop bank park museum library station office factory"
UNSEEN = "garage palace prison theater hospital market temple cabin studio airport"
THINGS = "wall roof floor table chair lamp desk fence gate"
STATES = "old new big small clean wet cold broken"
COLOURS = "red green blue yellow purple brown black white"

SYSTEM = "Find the colour of the door in each place."
SUMMARY = "Doors?"  # This is `agent.compaction.prompt` for the flat agent, which summarises and does not delegate.
SHED = "The car is old. The boat is wet. The door is green. The bed is big."
MILL = "The bed is new. The door is white. The car is small."
ONE_PLACE = "Find the doors of the barn."
TWO_PLACES = "Find the doors of the shed and the mill."
SO_FAR = "\n\nYour summary so far:"
# Each kind of agent gets a worked example of about the same length, as pairs of a user's message and its reply.
RECURSIVE = [
    (
        "Find the doors of the barn and the den and the pier.",
        "delegate: check the barn\ndelegate: check the den\ndelegate: check the pier",
    ),
    ("1. The door is red.\n2. The door is black.\n3. The door is blue.", "red, black, blue"),
    ("check the shed", "look shed"),
    (SHED, "The door is green."),
    ("Find the doors of the lab and the inn.", "delegate: check the lab\ndelegate: check the inn"),
    ("1. The door is yellow.\n2. The door is brown.", "yellow, brown"),
    ("check the mill", "look mill"),
    (MILL, "The door is white."),
]
FLAT = [
    (ONE_PLACE, "look barn"),
    (f"The boat is wet. The door is black.\n\n{SUMMARY}", "The door is black."),
    (f"{ONE_PLACE}{SO_FAR} The door is black.", "black"),
    (TWO_PLACES, "look shed"),
    (f"The door is green. The bed is big.\n\n{SUMMARY}", "The door is green."),
    (f"{TWO_PLACES}{SO_FAR} The door is green.", "look mill"),
    (f"The door is white.\n\n{SUMMARY}", "The door is green. The door is white."),
    (f"{TWO_PLACES}{SO_FAR} The door is green. The door is white.", "green, white"),
]


def _tasks(name: str, places: list[str], count: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(name)
    for number in range(count):
        doors = {place: rng.choice(COLOURS.split()) for place in rng.sample(places, 2 + number % 2)}
        pages = {}
        for place, colour in doors.items():
            sentences = [f"The {thing} is {rng.choice(STATES.split())}." for thing in rng.sample(THINGS.split(), 7)]
            pages[place] = " ".join(rng.sample([*sentences, f"The door is {colour}."], 8))
        prompt = f"Find the doors of the {' and the '.join(doors)}."
        yield {"id": f"{name}-{number}", "prompt": prompt, "doors": doors, "pages": pages}


def train() -> Iterator[dict[str, Any]]:
    return _tasks("train", TRAINED.split(), 640)


def held_out() -> Iterator[dict[str, Any]]:
    return _tasks("test", UNSEEN.split(), 64)


def _named(text: str, known: Container[str]) -> list[str]:
    """Return the known words that a text has, in order."""
    return [word for word in re.findall("[a-z]+", text.lower()) if word in known]


class SurveySession(Session):
    def __init__(self, task: Task, example: list[Message]) -> None:
        self.messages = [{"role": "system", "content": SYSTEM}, *example, *task.messages()]
        self.doors = task.data["doors"]
        self.pages = task.data["pages"]

    async def act(self, reply: str) -> Observation | None:
        look = re.match(r"\s*look (\w+)", reply.lower())
        return Observation(self.pages.get(look[1], "No such place.")) if look else None

    def _score(self, reply: str, places: list[str]) -> float:
        """Return the share of colours that are right and in the right position."""
        answered = _named(reply, COLOURS.split())
        expected = [self.doors[place] for place in places]
        correct = sum(answer == colour for answer, colour in zip(answered, expected, strict=False))
        return correct / max(len(answered), len(expected), 1)

    async def judge(self, subtask: str, reply: str, episode: Episode) -> float:
        return self._score(reply, _named(subtask, self.doors))

    async def grade(self, reply: str, episode: Episode) -> Grade:
        found = ", ".join(_named(reply, COLOURS.split())) or "no colour"
        return Grade(self._score(reply, list(self.doors)), compared(", ".join(self.doors.values()), found))


class Survey:
    def __init__(self, flat: bool = False) -> None:
        exchanges = FLAT if flat else RECURSIVE
        self.example = alternating(text for exchange in exchanges for text in exchange)

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        yield SurveySession(task, self.example)
