"""Start a tool server. It and its children end with the run, however that ends."""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import psutil

from atoll.core.clock import time_limit
from atoll.core.errors import EpisodeFailure
from atoll.core.processes import Child, free_port, search_path
from atoll.envs.servers.base import PORT, ServerSettings
from atoll.envs.servers.content import MAX_MESSAGE

GRACE_SECONDS = 3
HOST = "127.0.0.1"
# The policy's calls run in the server, so it gets none of the user's keys unasked.
_INHERITED = ("HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_ALL", "TMPDIR", "TZ")


@dataclass
class ServerProcess:
    child: Child
    stdio: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None  # None if it listens on a port

    async def diagnosis(self) -> str:
        """Return lines for the end of an error message: how the server exited, and what it last printed."""
        text = ""
        status = await self.child.wait(0.2)
        if status is not None:
            text += f"\nThe server exited with status {status}."
        await asyncio.sleep(0.02)  # the rest of its output may still be on its way
        if output := self.child.output_tail():
            text += f"\nIts output ends:\n{output}"
        return text


@asynccontextmanager
async def running(settings: ServerSettings, port: int | None = None) -> AsyncIterator[ServerProcess]:
    """Run the server until the block ends. Without a port, it is reached through its standard input and output."""
    command = [word.replace(PORT, str(port)) for word in settings.command or ()]
    env = {name: os.environ[name] for name in (*_INHERITED, *settings.variables) if name in os.environ}
    env["PATH"] = search_path()
    if port:
        child = Child(command, keep_output=True, cwd=settings.folder, env=env)
    else:
        pipe = subprocess.PIPE
        child = Child(command, keep_output=True, cwd=settings.folder, env=env, stdin=pipe, stdout=pipe)
    server = ServerProcess(child)
    async with AsyncExitStack() as stack:
        try:
            if not port:
                server.stdio = await stack.enter_async_context(child.streams(MAX_MESSAGE))
            yield server
        finally:
            await _stop(server)


async def _stop(server: ServerProcess) -> None:
    descendants = server.child.descendants()  # some may have left its group
    try:
        if server.stdio:  # MCP asks a server to exit by closing its input
            _, writer = server.stdio
            writer.close()
            await server.child.wait(GRACE_SECONDS)
        await server.child.terminate(GRACE_SECONDS)
    finally:
        server.child.kill()
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        await server.child.wait(GRACE_SECONDS)


class SharedServer:
    """One server for all episodes. It starts when the first needs it, and again if it dies or stops answering.

    It does not use `core.restarts`: nothing watches it between episodes, and a start that fails costs only the
    episodes that were waiting for it.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.port = 0
        self.process: ServerProcess | None = None
        self.needs_health_check = False  # it left a call unanswered
        self.needs_restart = False  # hung sessions fill all of its slots
        self._stack = AsyncExitStack()
        self._starting: asyncio.Task[None] | None = None

    async def url(self) -> str:
        """Return the URL of a server that works. Episodes that ask together share one start, and its failure."""
        if not self._starting or self._starting.done():
            self._starting = asyncio.create_task(self._ensure_running())
        await asyncio.shield(self._starting)
        return f"http://{HOST}:{self.port}"

    async def close(self) -> None:
        if self._starting:
            self._starting.cancel()
            await asyncio.gather(self._starting, return_exceptions=True)
        await self._stack.aclose()

    async def _ensure_running(self) -> None:
        is_healthy = await self._is_healthy()
        self.needs_health_check = False
        if not is_healthy:
            self.process = None
            self.needs_restart = False
            await self._stack.aclose()
            self.process = await self._start()

    async def _is_healthy(self) -> bool:
        if not self.process or self.needs_restart or self.process.child.status is not None:
            return False
        return not self.needs_health_check or await self._answers(self.settings.call_timeout)

    async def _start(self) -> ServerProcess:
        self.port = free_port(HOST)
        server = await self._stack.enter_async_context(running(self.settings, self.port))
        seconds = self.settings.start_timeout
        with suppress(TimeoutError):
            async with time_limit(seconds):
                while await server.child.wait(0.05) is None:
                    if await self._answers(seconds):
                        return server
        message = "the server did not start"
        if server.child.status is None:
            message += f" to listen on its port in {seconds:g} s (start_timeout)"
        message += await server.diagnosis()
        await self._stack.aclose()
        raise EpisodeFailure("environment", message)

    async def _answers(self, seconds: float) -> bool:
        """Return whether it sends any reply. An open port is not enough: a container's opens before its server does."""
        with suppress(OSError):
            async with time_limit(seconds):
                reader, writer = await asyncio.open_connection(HOST, self.port)
                try:
                    writer.write(f"GET /health HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n\r\n".encode())
                    return bool(await reader.read(1))
                finally:
                    writer.close()
        return False
