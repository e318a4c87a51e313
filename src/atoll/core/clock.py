"""Time limits that do not count the time spent waiting for a busy machine.

A limit on the wall clock would make a reward depend on what else is running. Here a limit measures the work about forty
times, and counts each interval in proportion to its share: how fast the work could run during that interval.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar

from atoll.core.load import own_share

# A share returns how fast some work has run since the last call: 1 is as on an idle machine, and 0 is not at all.
Share = Callable[[], Awaitable[float]]

MEASUREMENTS = 40
MIN_INTERVAL = 0.05
MAX_INTERVAL = 10.0
MIN_SHARE = 1 / 500  # so that a limit ends even for work that never gets a core


class Waits:
    """Tracks when an episode is waiting for something that it shares with others, such as the sampler."""

    def __init__(self) -> None:
        self._conditions: list[Callable[[], bool]] = []

    @contextmanager
    def waiting(self, condition: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Pause the episode's time limits inside this block, whenever `condition` is true."""
        self._conditions.append(condition)
        try:
            yield
        finally:
            self._conditions.remove(condition)

    async def share(self) -> float:
        return 0.0 if any(condition() for condition in self._conditions) else 1.0


WAITS: ContextVar[Waits] = ContextVar("waits")  # those of the current episode


@asynccontextmanager
async def time_limit(seconds: float | None, *others: Share) -> AsyncIterator[asyncio.Timeout]:
    """Limit the time of work in this process, or in programs that it started, as `asyncio.timeout` does.

    `others` are the shares of anything else that may delay the work.
    """
    shares: list[Share] = [own_share]
    if waits := WAITS.get(None):
        shares.append(waits.share)
    async with limit_by(seconds, *shares, *others) as deadline:
        yield deadline


@asynccontextmanager
async def limit_by(seconds: float | None, *shares: Share) -> AsyncIterator[asyncio.Timeout]:
    """Do what `asyncio.timeout` does, with a clock that runs as fast as the slowest of `shares`."""

    async def expire(seconds: float) -> None:
        await sleep(seconds, *shares)
        deadline.reschedule(asyncio.get_running_loop().time())

    async with asyncio.timeout(None) as deadline:
        counting = None if seconds is None else asyncio.create_task(expire(seconds))
        try:
            yield deadline
        finally:
            if counting:
                counting.cancel()


async def sleep(seconds: float, *shares: Share) -> None:
    """Return once `seconds` have been counted."""
    interval = min(max(seconds / MEASUREMENTS, MIN_INTERVAL), MAX_INTERVAL)
    while seconds > 0:
        started = time.monotonic()
        await asyncio.sleep(min(interval, max(seconds, MIN_INTERVAL)))
        woken = time.monotonic()
        share = 1.0
        for measure in shares:
            with suppress(Exception):  # a part that cannot be measured must not turn the limit off
                share = min(share, await measure())
        # Waking much too late means that this process was itself kept waiting, or was suspended.
        elapsed = min(woken - started, 2 * interval) + time.monotonic() - woken
        seconds -= elapsed * max(share, MIN_SHARE)
