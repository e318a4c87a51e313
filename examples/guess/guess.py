"""An environment of your own: find a number from "higher" and "lower"."""

import re
from contextlib import asynccontextmanager

from atoll import Observation, Session


def tasks():
    for secret in range(1, 17):
        yield {"prompt": "Guess my number, from 1 to 16. Reply with one number.", "secret": secret}


class Game(Session):
    def __init__(self, task, guesses):
        self.messages, self.max_turns = task.messages(), guesses
        self.secret, self.found = task.data["secret"], False

    async def act(self, reply):
        if not (number := re.search(r"[0-9]{1,6}", reply)):
            return Observation("Reply with one number.")
        self.found = int(number[0]) == self.secret
        return None if self.found else Observation("higher" if int(number[0]) < self.secret else "lower")

    async def grade(self, reply, episode):
        return float(self.found)


class Guess:
    def __init__(self, guesses=5):
        self.guesses = guesses

    @asynccontextmanager
    async def open(self, task):
        yield Game(task, self.guesses)
