"""Proxies through which the run and the user's objects, which live on another event loop, call each other."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from atoll.core.clock import limit_by
from atoll.core.errors import Lost
from atoll.core.load import own_share
from atoll.core.user_code import OWNER, Blocked, Call, Loop, Owner

# A caller awaits `function(*arguments)` on the event loop that the function belongs to.
Caller = Callable[..., Awaitable[Any]]
# These methods are awaited, so they may also be plain functions that return something to await.
_AWAITED = ("call", "act", "grade", "run", "write", "read", "close")
EXIT_SECONDS = 30


class Proxy:
    """A proxy has the attributes of `target`, and runs its async methods through `caller`."""

    def __init__(self, target: Any, caller: Caller) -> None:
        vars(self).update(_target=target, _caller=caller)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if name == "sandbox" and value is not None:
            return Proxy(value, self._caller)
        if not (inspect.iscoroutinefunction(value) or (name in _AWAITED and callable(value))):
            return value

        async def call_target(*arguments: Any, **keywords: Any) -> Any:
            return await value(*arguments, **keywords)

        async def method(*arguments: Any, **keywords: Any) -> Any:
            result = await self._caller(call_target, *arguments, **keywords)
            return Proxy(result, self._caller) if name == "spawn" else result

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)


def user_loop_caller(context: Context | None = None) -> Caller:
    """Return a caller with which the run calls the user's code, on behalf of the current episode."""
    owner = OWNER.get(None) or Owner()
    return lambda function, /, *arguments, **keywords: Call(owner, context)(function, *arguments, **keywords)


def this_loop_caller() -> Caller:
    """Return a caller with which the user's code calls back into the running event loop."""
    loop = asyncio.get_running_loop()

    async def caller(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(function(*arguments, **keywords), loop))

    return caller


@asynccontextmanager
async def enter_on_user_loop(make: Callable[[], AbstractAsyncContextManager[Any]]) -> AsyncIterator[tuple[Any, Caller]]:
    """Enter the user's context manager on the user's loop, and yield its value and a caller for that value's methods.

    One task enters and exits it, as task groups and cancel scopes require.
    """
    stack = AsyncExitStack()
    ready = Future[Any]()
    should_exit = Future[None]()

    async def keep_open() -> None:
        async with stack:
            value = await stack.enter_async_context(make())
            ready.set_result((value, copy_context()))
            await asyncio.wrap_future(should_exit)

    call = Call()
    call.start(keep_open)
    value, context = await call.wait(early=ready)
    try:
        yield value, user_loop_caller(context)
    finally:
        if not should_exit.cancelled():
            should_exit.set_result(None)
        try:
            await call.wait()
        except (Blocked, Lost):  # that call may never run again, and what it set up must not be left behind
            await _exit_on_new_loop(stack, context)


async def _exit_on_new_loop(stack: AsyncExitStack, context: Context) -> None:
    """Errors are ignored, since the user's code may need the loop that it began on."""
    owner = Owner()
    owner.loop = Loop()
    try:
        with suppress(Exception):
            async with limit_by(EXIT_SECONDS, own_share):
                await Call(owner, context)(stack.aclose)
    finally:
        owner.loop.close()


@asynccontextmanager
async def enter_on_run_loop(manager: AbstractAsyncContextManager[Any], caller: Caller) -> AsyncIterator[Any]:
    """Enter one of the run's context managers from the user's loop."""
    value = await caller(manager.__aenter__)
    try:
        yield value
    finally:
        await caller(partial(manager.__aexit__, None, None, None))
