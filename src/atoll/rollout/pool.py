"""Run episodes, a limited number at once and in the order given."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from atoll.core.errors import RunError, UserError, describe
from atoll.core.sampling import Completion, Request, Sampler


@dataclass(eq=False)
class Job:
    play: Callable[[], Coroutine[Any, Any, None]]
    then: Callable[[], None]  # called when it has ended, however that was
    finished: bool = False  # ran to its end


class Pool:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.running: dict[Job, asyncio.Task[None]] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._queue: deque[Job] = deque()
        self._error: BaseException | None = None

    @property
    def has_room(self) -> bool:
        return len(self.running) + len(self._queue) < self.limit and not self._error

    def submit(self, play: Callable[[], Coroutine[Any, Any, None]], then: Callable[[], None]) -> Job:
        self._queue.append(job := Job(play, then))
        self._start()
        return job

    def cancel(self, jobs: Iterable[Job]) -> None:
        doomed = set(jobs)
        self._queue = deque(job for job in self._queue if job not in doomed)
        for job, task in self.running.items():
            # Only once, so that nothing interrupts an episode's tear-down.
            if job in doomed and not task.cancelling():
                task.cancel()

    async def close(self) -> None:
        """Abort everything, and wait until it is torn down."""
        self.limit = 0
        self.cancel([*self._queue, *self.running])
        await asyncio.gather(*self.running.values(), return_exceptions=True)

    def check(self) -> None:
        """Raise what a job raised. An episode's own failures are recorded on it, so this is a fault of the run."""
        if isinstance(self._error, RunError | UserError):
            raise self._error
        if self._error:
            raise RunError(f"a rollout failed: {describe(self._error)}") from self._error

    def _start(self) -> None:
        while self._queue and len(self.running) < self.limit:
            job = self._queue.popleft()
            self.running[job] = asyncio.create_task(job.play())
            self.running[job].add_done_callback(partial(self._ended, job))

    def _ended(self, job: Job, task: asyncio.Task[None]) -> None:
        del self.running[job]
        if not task.cancelled():
            job.finished = task.exception() is None
            self._error = self._error or task.exception()
        self._start()
        job.then()
        self.on_change()


class Lockstep:
    """Holds requests until every running episode has one, then sends them in a fixed order.

    The last bits of a matrix product depend on the batch. Here batches no longer depend on timing, so a run repeats.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._held: dict[asyncio.Future[None], Request] = {}
        pool.on_change = self._release

    def of(self, sampler: Sampler) -> Sampler:
        return cast(Sampler, SimpleNamespace(generate=partial(self._generate, sampler)))

    async def _generate(self, sampler: Sampler, request: Request) -> Completion:
        turn = asyncio.get_running_loop().create_future()
        self._held[turn] = request
        self._release()
        try:
            await turn
        finally:
            self._held.pop(turn, None)
        return await sampler.generate(request)

    def _release(self) -> None:
        if len(self._held) >= len(self.pool.running):
            held, self._held = self._held, {}
            for turn in sorted(held, key=lambda turn: (held[turn].prompt_ids, held[turn].seed)):
                # Through the loop, or the request that completed the set would go first.
                asyncio.get_running_loop().call_soon(_wake, turn)


def _wake(turn: asyncio.Future[None]) -> None:
    if not turn.done():
        turn.set_result(None)
