"""Run functions in threads of their own, and interrupt them."""

import asyncio
import ctypes
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from atoll.core.errors import describe

T = TypeVar("T")
USER_CODE = "atoll-user-code"  # the name of each thread that runs the user's code


class Stopped(BaseException):
    """Raised inside the user's code when it has run past its time limit."""


def in_thread(function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
    """Call `function` in a new daemon thread, so that a call that hangs delays neither other calls nor the exit."""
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


def in_user_thread(function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
    """Do what `in_thread` does, in a thread whose name tells `core.load` that it runs the user's code."""

    def named() -> T:
        threading.current_thread().name = USER_CODE
        return function(*arguments, **keywords)

    return in_thread(named)


def interrupt(thread: int) -> None:
    """Raise `Stopped` in a thread, as soon as it next runs Python code."""
    _raise_in(thread)
    if sys.version_info < (3, 12):
        # Python 3.11 has one flag for all threads, which stays set while that thread is blocked. Code under a profiler
        # or a debugger then spins for ever. Any thread clears it by taking such an exception, and the blocked thread
        # sets it again when it wakes.
        with suppress(Stopped):
            _raise_in(threading.get_ident())
            while True:
                pass


def _raise_in(thread: int) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Stopped))


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine from plain code. Unlike `asyncio.run`, this also works inside a running event loop."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, work).result()
