"""Run the user's code away from the run's event loop, so that code that blocks cannot stop the run or its clocks.

All of that code shares one event loop, so that its own clients and locks can outlive an episode. While one episode
blocks that loop, the others' time limits stand still. If it stays blocked for a whole time limit, it is given up for a
new one, on which the other episodes start again.
"""

import asyncio
import inspect
import sys
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from functools import cached_property
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from atoll.core.clock import WAITS, Waits
from atoll.core.errors import Lost
from atoll.core.threads import USER_CODE, Stopped, in_thread, in_user_thread, interrupt

DEFAULT_TIME_LIMIT = 600.0  # seconds that the loop may be blocked, where no other time limit applies
GRACE_SECONDS = 2.0  # how long a cancelled call has to end by itself
HEARTBEAT_SECONDS = 0.25


class Blocked(Exception):
    """The episode's own code has blocked its event loop, so nothing more of it can run."""


class Loop:
    """An event loop on a thread of its own, which knows the call that each of its tasks belongs to."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.given_up = False
        self.calls: WeakKeyDictionary[asyncio.Task[Any], Call] = WeakKeyDictionary()
        self._heartbeats = 0
        self._activity: object = None  # what the thread was last seen doing
        self._activity_since = 0.0
        self.loop.set_task_factory(self._new_task)
        self.loop.set_default_executor(_ThreadPerJob())
        self.thread = threading.Thread(target=self._run, name=USER_CODE, daemon=True)
        self.thread.start()
        in_thread(self._interrupt_cancelled)

    @property
    def running(self) -> "Call | None":
        """The call whose code the thread is in."""
        task = asyncio.current_task(self.loop)
        return self.calls.get(task) if task else None

    @property
    def blocked_for(self) -> float:
        """The seconds for which the thread has been seen in the same step of the same task."""
        activity = self._heartbeats, id(asyncio.current_task(self.loop))
        if activity != self._activity:
            self._activity_since = time.monotonic()
            self._activity = activity
        return max(0.0, time.monotonic() - self._activity_since - HEARTBEAT_SECONDS)

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)

    def _run(self) -> None:
        self._heartbeat()
        while True:
            with suppress(Stopped):  # it was meant for a call that had just ended
                self.loop.run_forever()
                self.loop.close()
                return

    def _interrupt_cancelled(self) -> None:
        """Interrupt Python code that runs on after it was cancelled. It would block the loop, and slow all threads."""
        while not self.loop.is_closed():
            time.sleep(GRACE_SECONDS / 4)
            call = self.running
            is_overdue = call and call.cancelled_at and time.monotonic() - call.cancelled_at > GRACE_SECONDS
            if is_overdue and self.blocked_for > HEARTBEAT_SECONDS:
                interrupt(self.thread.ident or 0)

    def _heartbeat(self) -> None:
        self._heartbeats += 1
        self.loop.call_later(HEARTBEAT_SECONDS, self._heartbeat)

    def _new_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        if call := _CALL.get(None):
            self.calls[task] = call
        return task


class _ThreadPerJob(ThreadPoolExecutor):
    """Starts a thread for each job, so that no episode queues behind another's."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        if call := _CALL.get(None):
            return in_user_thread(call.in_this_thread, function, *arguments, **keywords)
        return in_user_thread(function, *arguments, **keywords)


_shared_loop: Loop | None = None


def shared_loop() -> Loop:
    global _shared_loop
    if _shared_loop is None or _shared_loop.given_up:
        _shared_loop = Loop()
    return _shared_loop


def replace_blocked_loop() -> None:
    """Keep a new run off a loop that an earlier run left blocked."""
    loop = shared_loop()
    loop.given_up = loop.blocked_for > GRACE_SECONDS


class Owner:
    """An episode, or a run, on whose behalf the user's code is called."""

    def __init__(self, patience: float = DEFAULT_TIME_LIMIT) -> None:
        self.patience = patience  # seconds for which its calls wait on a blocked loop
        self.waits = Waits()
        self.lost: Lost | None = None  # set if another episode blocked its loop for good

    @cached_property
    def loop(self) -> Loop:
        """All of its calls run on one loop, since they share objects that belong to it."""
        return shared_loop()


OWNER: ContextVar[Owner] = ContextVar("owner")
_CALL: "ContextVar[Call]" = ContextVar("call")


@asynccontextmanager
async def episode(patience: float) -> AsyncIterator[Owner]:
    """Run one episode inside this block. Raises `Lost` if the episode must be run again."""
    owner = Owner(patience)
    owner_token = OWNER.set(owner)
    waits_token = WAITS.set(owner.waits)
    try:
        yield owner
    except Exception:
        if not owner.lost:
            raise
    finally:
        OWNER.reset(owner_token)
        WAITS.reset(waits_token)
    if owner.lost:
        raise owner.lost


class Call:
    """One call of the user's plain or async function, which can say where it is if it takes too long.

    It follows the tasks and threads that the call starts through asyncio, as `gather`, `wait_for` and `to_thread` do.
    """

    def __init__(self, owner: Owner | None = None, context: Context | None = None, patience: float = 0.0) -> None:
        """The function sees the variables of `context`. `patience` is its time limit, if that is not the owner's."""
        self.owner = owner or OWNER.get(None) or Owner()
        self.loop = self.owner.loop
        self._context = context or copy_context()
        self._patience = patience or self.owner.patience
        self.cancelled_at: float | None = None
        self._threads: set[int] = set()
        self._ended: Future[Any] = Future()
        self._task: asyncio.Task[Any] | None = None

    async def __call__(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self.start(function, *arguments, **keywords)
        return await self.wait()

    def start(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> None:
        async def work() -> Any:
            try:
                if inspect.iscoroutinefunction(function):
                    return await function(*arguments, **keywords)
                result = await asyncio.to_thread(function, *arguments, **keywords)
                return await result if inspect.isawaitable(result) else result
            except SystemExit as stop:
                raise RuntimeError(f"it called exit({stop.code!r})") from None

        def begin() -> None:
            _CALL.set(self)
            self._task = self.loop.loop.create_task(work())
            self._task.add_done_callback(self._end)

        self.loop.loop.call_soon_threadsafe(begin, context=self._context.copy())

    async def wait(self, early: Future[Any] | None = None) -> Any:
        """Return the call's result, or that of `early` if it comes first."""
        futures = [early, self._ended] if early else [self._ended]
        first = _first_of(futures)
        try:
            with self.owner.waits.waiting(self._is_blocked_by_others):
                while True:
                    done, _ = await asyncio.wait([first], timeout=HEARTBEAT_SECONDS)
                    if done:
                        break
                    others_gave_up = self.loop.given_up and self._is_blocked_by_others()
                    if self.loop.blocked_for > (0 if others_gave_up else self._patience):
                        self._give_up()
        except BaseException:
            await self._stop()
            raise
        return next(future for future in futures if future.done()).result()

    def in_this_thread(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self._threads.add(threading.get_ident())
        try:
            return function(*arguments, **keywords)
        finally:
            self._threads.discard(threading.get_ident())

    def stack(self) -> Iterator[FrameType]:
        """Yield the frames of its threads, and of what its tasks await."""
        tasks = [reference() for reference in self.loop.calls.keyrefs()]
        tasks = [task for task in tasks if task and self.loop.calls.get(task) is self]
        for thread, top in sys._current_frames().items():
            if thread not in self._busy_threads():
                continue
            for frame, _ in traceback.walk_stack(top):
                yield frame
                if frame.f_code is asyncio.BaseEventLoop.run_until_complete.__code__:  # it called `asyncio.run`
                    tasks += asyncio.all_tasks(frame.f_locals["self"])
        for task in filter(None, tasks):
            awaited: Any = task.get_coro()
            while waiting := getattr(awaited, "cr_frame", None):
                yield waiting
                awaited = awaited.cr_await

    def _busy_threads(self) -> set[int]:
        on_loop = {self.loop.thread.ident or 0} if self.loop.running is self else set()
        return self._threads | on_loop

    def _is_blocked_by_others(self) -> bool:
        running = self.loop.running
        return running.owner is not self.owner if running else self.loop.blocked_for > 0

    def _give_up(self) -> None:
        """Give up the blocked loop. The call that blocks it is left to its own time limit, and any other raises."""
        running = self.loop.running
        self.loop.given_up = True
        if running is self:
            return
        top = sys._current_frames().get(self.loop.thread.ident or 0)
        where = f" at {top.f_code.co_filename}, line {top.f_lineno}" if top else ""
        cause = f"blocked its event loop past the time limit{where}"
        if running and running.owner is self.owner:
            raise Blocked(f"your code {cause}")
        self.owner.lost = Lost("timeout", f"another episode's code {cause}")
        raise self.owner.lost

    def _end(self, task: asyncio.Task[Any]) -> None:
        self._task = None
        error = RuntimeError("it cancelled itself") if task.cancelled() else task.exception()
        if error:
            self._ended.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))
        else:
            self._ended.set_result(task.result())

    async def _stop(self) -> None:
        """Cancel the call, and give it a moment to end."""
        self.cancelled_at = time.monotonic()
        self.loop.loop.call_soon_threadsafe(self._cancel_task)
        if self._threads:
            in_thread(self._interrupt_threads)
        if self.loop.blocked_for < GRACE_SECONDS:
            await asyncio.wait([_first_of([self._ended])], timeout=GRACE_SECONDS)

    def _cancel_task(self) -> None:
        if self._task:
            self._task.cancel()

    def _interrupt_threads(self) -> None:
        time.sleep(GRACE_SECONDS)
        for thread in self._threads.copy():
            interrupt(thread)


def _first_of(futures: list[Future[Any]]) -> asyncio.Future[None]:
    """Return a future that is done once any of these is.

    Unlike `asyncio.wrap_future`, it passes on neither their errors nor their cancellation.
    """
    loop = asyncio.get_running_loop()
    first: asyncio.Future[None] = loop.create_future()

    def finish() -> None:
        if not first.done():
            first.set_result(None)

    def on_done(_: object) -> None:
        with suppress(RuntimeError):  # the run has ended
            loop.call_soon_threadsafe(finish)

    for future in futures:
        future.add_done_callback(on_done)
    return first
