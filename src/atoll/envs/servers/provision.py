"""Give each episode a session: within the server's capacity, and with retries."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from atoll.core.backoff import back_off
from atoll.core.clock import time_limit
from atoll.core.errors import EpisodeFailure, describe
from atoll.core.records import Task
from atoll.envs.servers.base import ServerSettings
from atoll.envs.servers.process import SharedServer
from atoll.envs.servers.session import ServerFull, ServerSession

ATTEMPTS = 3
PAUSE = 0.5  # seconds before the first retry
# This opens a session, given the settings, the task, and the server's URL if it has one. It raises `ServerFull`.
Connect = Callable[[ServerSettings, Task, str], AbstractAsyncContextManager[ServerSession]]


class ServerEnvironment:
    def __init__(self, settings: ServerSettings, connect: Connect, capacity: int) -> None:
        self.settings = settings
        self._connect = connect
        self._capacity = capacity
        self._shared = SharedServer(settings) if settings.listens else None
        self._slots_taken = 0  # by episodes that have a session, or are asking for one
        self._slot_freed = asyncio.Event()
        self._open_sessions = 0
        self._last_closed_at = 0.0
        self._has_hung_session = False  # one was left in the middle of a call, and may keep its slot for ever

    async def aclose(self) -> None:
        if self._shared:
            await self._shared.close()

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[ServerSession]:
        failures = 0
        refusals = 0
        first_refused_at = None
        while True:
            async with AsyncExitStack() as stack:
                await stack.enter_async_context(self._slot())
                try:
                    session = await self._open_session(stack, task)
                except ServerFull as full:
                    self._capacity = min(self._capacity, full.capacity or self._capacity)
                    refusals += 1
                    first_refused_at = first_refused_at or time.monotonic()
                    self._handle_full_server(first_refused_at)
                except EpisodeFailure as failure:
                    failures += 1
                    if failures == ATTEMPTS:
                        raise EpisodeFailure(failure.kind, f"after {ATTEMPTS} tries, {failure.detail}") from None
                else:
                    yield session
                    return
            await back_off(failures + refusals, PAUSE, max_seconds=8 * PAUSE)

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        """This is not a semaphore, since the capacity shrinks when the server reports its own."""
        while self._slots_taken >= self._capacity:
            await self._slot_freed.wait()
        self._slots_taken += 1
        try:
            yield
        finally:
            self._slots_taken -= 1
            self._slot_freed.set()
            self._slot_freed.clear()

    def _handle_full_server(self, since: float) -> None:
        """While our own episodes fill the server, a slot will come free. Otherwise restart it, or in time give up."""
        if self._open_sessions:
            return
        seconds = self.settings.start_timeout
        if self._shared and self._has_hung_session:
            self._has_hung_session = False
            self._shared.needs_restart = True
        elif time.monotonic() - max(since, self._last_closed_at) > seconds:
            raise EpisodeFailure(
                "environment", f"the server had no room for a session in {seconds:g} s (start_timeout)"
            )

    async def _open_session(self, stack: AsyncExitStack, task: Task) -> ServerSession:
        session = None
        seconds = self.settings.start_timeout
        try:
            url = await self._shared.url() if self._shared else self.settings.url or ""
            async with time_limit(seconds):
                session = await stack.enter_async_context(self._connect(self.settings, task, url))
                if self._shared:
                    session.server = self._shared.process
                self._open_sessions += 1
                stack.push_async_callback(self._close_session, session)
                await session.begin()
                return session
        except ServerFull:
            raise
        except TimeoutError:
            self._note_hung_session()
            message = f"the server did not set up the episode in {seconds:g} s (start_timeout)"
            raise EpisodeFailure("timeout", message) from None
        except Exception as error:
            if session:
                raise await session.failure("environment", error) from None
            if self._shared and self._shared.process:  # it may be alive, but no longer listening
                self._shared.needs_health_check = True
            known = error.detail if isinstance(error, EpisodeFailure) else None
            detail = known or f"the server cannot be reached: {describe(error):.1000}"
            raise EpisodeFailure("environment", self.settings.redacted(detail)) from None

    async def _close_session(self, session: ServerSession) -> None:
        self._open_sessions -= 1
        self._last_closed_at = time.monotonic()
        if session.unanswered:
            self._note_hung_session()
        await session.cancel_calls()

    def _note_hung_session(self) -> None:
        self._has_hung_session = True
        if self._shared:
            self._shared.needs_health_check = True
