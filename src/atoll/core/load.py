"""Measure how much of a core some processes get, from Linux's /proc."""

import asyncio
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace

from atoll.core.threads import USER_CODE, in_thread

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
TICKS_A_SECOND = 100  # the unit of CPU times in /proc
REFRESH_SECONDS = 0.25  # how long a reading of this process's own load is reused


@dataclass
class Load:
    """A snapshot of the CPU use of some processes."""

    cpu: float = 0.0  # the seconds that they, and their children that have ended, have used so far
    runnable: int = 0  # threads that are on a core or waiting for one
    time: float = field(default_factory=time.monotonic)

    def share_since(self, before: "Load | None", cores: float) -> float:
        """Return how fast they have run since `before`, where 1 is their speed with `cores` to themselves.

        Processes that sleep or wait for input would be no faster on an idle machine, so their share is 1.
        """
        if not self.runnable:
            return 1.0
        if not before or self.time <= before.time:
            return 0.0
        wanted = (self.time - before.time) * min(self.runnable, cores)
        return min(1.0, max(0.0, self.cpu - before.cpu) / wanted)


class CoreShare:
    """Each call returns the share of a core that the processes measured by `read` have had since the last call."""

    def __init__(self, read: Callable[[], Awaitable[Load]], cores: float = CORES) -> None:
        self._read = read
        self._cores = cores
        self._last: Load | None = None

    async def __call__(self) -> float:
        before = self._last
        self._last = await self._read()
        # On a busy machine one reading can be slow, and so can the start of a command or the report of its end. So the
        # processes count as asleep only between two readings that both find them so.
        if not before:
            return 0.0
        now = replace(self._last, runnable=self._last.runnable or before.runnable)
        return now.share_since(before, self._cores)


def load_of(pid: int, ignored: tuple[int, ...] = ()) -> Load:
    """Measure a process and its descendants, less the `ignored` threads. Without /proc the load is empty."""
    load = Load()
    for process, threads in _tree(pid):
        load.cpu += _seconds(_stat(f"/proc/{process}")[11:15])
        for thread in threads:
            if int(thread) not in ignored and _stat(f"/proc/{process}/task/{thread}")[:1] == ["R"]:
                load.runnable += 1
    return load


class _OwnShare:
    """The share of a core that one thread gets, in this process or in a program that it started.

    All time limits use the same reading, since a process may have hundreds of threads to look at.
    """

    def __init__(self) -> None:
        self._last: Load | None = None
        self._user_cpu: dict[int, float] = {}
        self._reading: Future[float] | None = None

    async def __call__(self) -> float:
        is_stale = not self._last or time.monotonic() - self._last.time > REFRESH_SECONDS
        if not self._reading or (self._reading.done() and is_stale):
            self._reading = in_thread(self._measure, threading.get_native_id())
        return await asyncio.shield(asyncio.wrap_future(self._reading))

    def _measure(self, calling_thread: int) -> float:
        # These two threads are busy only because of this reading.
        now = load_of(os.getpid(), ignored=(calling_thread, threading.get_native_id()))
        before = self._last
        self._last = now
        share = now.share_since(before, float("inf"))

        cpu_before = self._user_cpu
        self._user_cpu = _user_threads()
        used = [cpu - cpu_before.get(thread, 0.0) for thread, cpu in self._user_cpu.items()]
        # Threads that wait for Python's global lock look asleep. If they keep it busy, they share one core.
        if before and sum(used) > 0.5 * share * (now.time - before.time):
            share /= sum(seconds > 0 for seconds in used)
        return share


own_share = _OwnShare()


def _user_threads() -> dict[int, float]:
    """Return the CPU seconds of each thread that runs the user's code."""
    ids = [thread.native_id for thread in threading.enumerate() if thread.name == USER_CODE and thread.native_id]
    return {id: _seconds(_stat(f"/proc/self/task/{id}")[11:13]) for id in ids}


def _seconds(ticks: list[str]) -> float:
    return sum(int(count) for count in ticks) / TICKS_A_SECOND


def _tree(pid: int) -> Iterator[tuple[int, list[str]]]:
    """Yield a process and its descendants, each with its threads."""
    pending = [pid]
    while pending:
        process = pending.pop()
        with suppress(OSError):  # it has ended
            threads = os.listdir(f"/proc/{process}/task")
            for thread in threads:
                pending += [int(child) for child in _read(f"/proc/{process}/task/{thread}/children").split()]
            yield process, threads


def _stat(folder: str) -> list[str]:
    """Return `stat`'s fields from the state on. 11 and 12 are its own CPU ticks, 13 and 14 its ended children's."""
    return _read(f"{folder}/stat").rpartition(") ")[2].split()


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(1 << 16).decode(errors="replace")
    except OSError:
        return ""
