"""Call the user's function away from the run's event loop."""

import asyncio
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import cache
from types import FrameType
from typing import Any

from atoll.core import plugins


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
    """One call of the user's function, which can say where it is if it takes too long."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._thread: int | None = None
        self._coroutine: Any = None

    async def __call__(self, *arguments: Any) -> Any:
        return await call_aside(self._wait if inspect.iscoroutinefunction(self._function) else self._start, *arguments)

    def _start(self, *arguments: Any) -> Any:
        self._thread = threading.get_ident()
        self._coroutine = self._function(*arguments)
        return self._coroutine

    async def _wait(self, *arguments: Any) -> Any:
        return await self._start(*arguments)

    def stack(self) -> Iterator[FrameType]:
        """The frames of its thread, and of what it awaits."""
        if self._thread and (frame := sys._current_frames().get(self._thread)):
            yield from (each for each, _ in traceback.walk_stack(frame))
        awaited = self._coroutine
        while frame := getattr(awaited, "cr_frame", None):
            yield frame
            awaited = awaited.cr_await


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="atoll-user-code", daemon=True).start()
    return loop
