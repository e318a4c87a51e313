"""Work in a thread of its own."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from atoll.core.errors import describe

T = TypeVar("T")


def in_thread(function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
    """A daemon thread of its own, so that a call that hangs holds up neither other calls nor the exit."""
    future: Future[T] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments, **keywords))
            except StopIteration as error:  # asyncio cannot pass this one on, and would wait for ever
                future.set_exception(RuntimeError(describe(error)))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run` for plain code, whose caller may be inside an event loop."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, work).result()
