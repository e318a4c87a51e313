"""An environment in which a tiny model's reward depends on the row, and on whether it had a hint."""

import asyncio
import random
from contextlib import asynccontextmanager

import atoll


class Session(atoll.Session):
    def __init__(self, task):
        self.messages, self.row = task.messages(), task.data

    async def act(self, reply):
        await asyncio.sleep(random.random() * self.row.get("jitter", 0))
        return atoll.Observation("the outcome")

    async def grade(self, reply, episode):
        member = int(episode.id.rpartition(".")[2])
        reward = self.row.get("rewards", [0, 0, 0, 0, 1, 0])[member]
        if reward is None:
            raise atoll.Outage("the grader broke")
        return atoll.Grade(reward, {"feedback": f"wrong {member % 2}"} if self.row.get("tells") else {})


class Environment:
    @asynccontextmanager
    async def open(self, task):
        yield Session(task)
