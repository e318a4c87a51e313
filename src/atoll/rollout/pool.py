"""Run episodes in the order given, a limited number at once."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from atoll.core.errors import RunError, UserError, describe
from atoll.core.sampling import Completion, Request, Sampler

JobFunction = Callable[[], Coroutine[Any, Any, None]]


@dataclass(eq=False)
class Job:
    run: JobFunction
    on_end: Callable[[], None]  # called when it has ended, however that was
    finished: bool = False  # True if it ended with no error and was not cancelled


class Pool:
    """A queue of jobs, of which at most `limit` run at once."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.running: dict[Job, asyncio.Task[None]] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._queue: deque[Job] = deque()
        self._error: BaseException | None = None

    @property
    def has_room(self) -> bool:
        return len(self.running) + len(self._queue) < self.limit and not self._error

    def submit(self, run: JobFunction, on_end: Callable[[], None]) -> Job:
        job = Job(run, on_end)
        self._queue.append(job)
        self._start_queued()
        return job

    def cancel(self, jobs: Iterable[Job]) -> None:
        cancelled = set(jobs)
        self._queue = deque(job for job in self._queue if job not in cancelled)
        for job, task in self.running.items():
            # A task is cancelled only once, so that nothing interrupts an episode's tear-down.
            if job in cancelled and not task.cancelling():
                task.cancel()

    async def close(self) -> None:
        """Abort every job, and wait until they are torn down."""
        self.limit = 0
        self.cancel([*self._queue, *self.running])
        await asyncio.gather(*self.running.values(), return_exceptions=True)

    def check(self) -> None:
        """Raise what a job raised. An episode's own failures are recorded on it, so this is a fault of the run."""
        if isinstance(self._error, RunError | UserError):
            raise self._error
        if self._error:
            raise RunError(f"a rollout failed: {describe(self._error)}") from self._error

    def _start_queued(self) -> None:
        while self._queue and len(self.running) < self.limit:
            job = self._queue.popleft()
            self.running[job] = asyncio.create_task(job.run())
            self.running[job].add_done_callback(partial(self._on_end, job))

    def _on_end(self, job: Job, task: asyncio.Task[None]) -> None:
        del self.running[job]
        if not task.cancelled():
            job.finished = task.exception() is None
            self._error = self._error or task.exception()
        self._start_queued()
        job.on_end()
        self.on_change()


class Lockstep:
    """Makes requests to the sampler wait until every running episode has one, and then sends them in a fixed order.

    The last bits of a matrix product depend on the batch. Here batches no longer depend on timing, so a run repeats.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._waiting: dict[asyncio.Future[None], Request] = {}
        pool.on_change = self._release_if_complete

    def wrap(self, sampler: Sampler) -> Sampler:
        return cast(Sampler, SimpleNamespace(generate=partial(self._generate, sampler)))

    async def _generate(self, sampler: Sampler, request: Request) -> Completion:
        released = asyncio.get_running_loop().create_future()
        self._waiting[released] = request
        self._release_if_complete()
        try:
            await released
        finally:
            self._waiting.pop(released, None)
        return await sampler.generate(request)

    def _release_if_complete(self) -> None:
        if len(self._waiting) < len(self.pool.running):
            return
        waiting = self._waiting
        self._waiting = {}
        for future in sorted(waiting, key=lambda future: (waiting[future].prompt_ids, waiting[future].seed)):
            # This goes through the event loop, or else the request that completed the set would go first.
            asyncio.get_running_loop().call_soon(_release, future)


def _release(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
