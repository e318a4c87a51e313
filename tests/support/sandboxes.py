"""Both local sandboxes as test parameters, and a way to see what is still running."""

import asyncio
import random

import psutil
import pytest

from atoll.sandbox.local import bubblewrap_problem
from tests.support.parts import require

KINDS = ["virtual", pytest.param("bubblewrap", marks=pytest.mark.slow)]


def usable(kind):
    if kind == "bubblewrap":
        require(bubblewrap_problem() is None, f"bubblewrap: {bubblewrap_problem()}")
    return kind


class Sleeper:
    """A `sleep` that can be told from every other process on the machine."""

    def __init__(self):
        self.seconds = f"600.{random.SystemRandom().randrange(10**9)}"

    def __str__(self):
        return f"sleep {self.seconds}"

    def count(self):
        return sum(process.info["cmdline"] == ["sleep", self.seconds] for process in psutil.process_iter(["cmdline"]))

    async def until(self, count):
        async with asyncio.timeout(60):
            while self.count() != count:
                await asyncio.sleep(0.02)
