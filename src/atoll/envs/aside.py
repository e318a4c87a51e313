"""Call the user's function away from the run's event loop."""

import asyncio
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import Any

from atoll.core import plugins

_WATCHED: "ContextVar[Watched | None]" = ContextVar("watched", default=None)


async def call_aside(function: Callable[..., Any], *arguments: Any) -> Any:
    """An async function that blocks would otherwise stop the run's clock, and the sampler that it is waiting for.

    All calls share one loop, so that the function's own clients and locks can outlive a call.
    """
    try:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(plugins.call(function, *arguments), _loop()))
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("it cancelled itself") from None


class Watched:
    """One call of the user's function, which can say where it is if it takes too long.

    It follows the tasks and threads that the call starts through asyncio, as `gather`, `wait_for` and `to_thread` do.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._threads: set[int] = set()
        self.tasks: list[asyncio.Task[Any]] = []

    async def __call__(self, *arguments: Any) -> Any:
        """Run this as a task of its own, since it marks its context."""
        _WATCHED.set(self)
        if inspect.iscoroutinefunction(self._function):
            return await call_aside(self._wait, *arguments)
        return await call_aside(self.in_this_thread, self._function, *arguments)

    async def _wait(self, *arguments: Any) -> Any:
        self._threads.add(threading.get_ident())  # a client that blocks holds up the loop's thread
        return await self._function(*arguments)

    def in_this_thread(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self._threads.add(threading.get_ident())
        try:
            return function(*arguments, **keywords)
        finally:
            self._threads.discard(threading.get_ident())

    def stack(self) -> Iterator[FrameType]:
        """The frames of its threads, and of what its tasks await."""
        tasks = self.tasks.copy()
        for thread, top in sys._current_frames().items():
            for frame, _ in traceback.walk_stack(top) if thread in self._threads else ():
                yield frame
                if frame.f_code is asyncio.BaseEventLoop.run_until_complete.__code__:  # it called `asyncio.run`
                    tasks += asyncio.all_tasks(frame.f_locals["self"])
        for task in tasks:
            awaited: Any = task.get_coro()
            while waiting := getattr(awaited, "cr_frame", None):
                yield waiting
                awaited = awaited.cr_await


def _new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(coroutine, loop=loop, **options)
    if watched := _WATCHED.get():
        watched.tasks.append(task)
    return task


class _Threads(ThreadPoolExecutor):
    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        if watched := _WATCHED.get():
            return super().submit(watched.in_this_thread, function, *arguments, **keywords)
        return super().submit(function, *arguments, **keywords)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_task_factory(_new_task)
    loop.set_default_executor(_Threads())
    threading.Thread(target=loop.run_forever, name="atoll-user-code", daemon=True).start()
    return loop
