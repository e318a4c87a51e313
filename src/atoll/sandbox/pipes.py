"""Join a socket on the host to the input and output of a command in a container."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from atoll.sandbox.engine import Engine
from atoll.sandbox.limits import Capture

STDOUT = 1


@dataclass(frozen=True)
class Pipe:
    socket: str  # the path of a Unix socket on the host
    errors: Capture  # what the command has printed on its standard error


async def frames(chunks: AsyncIterator[bytes]) -> AsyncIterator[tuple[int, bytes]]:
    """Split what the engine sends for a command into pieces of its streams, each with the stream's number."""
    pending = bytearray()
    async for chunk in chunks:
        pending += chunk
        # A frame is the stream's number, three zeros, the length, and the data.
        while len(pending) >= 8:
            end = 8 + int.from_bytes(pending[4:8])
            if len(pending) < end:
                break
            yield pending[0], bytes(pending[8:end])
            del pending[:end]


@contextlib.asynccontextmanager
async def serve_command(engine: Engine, container: str, config: dict[str, Any]) -> AsyncIterator[Pipe]:
    """`config` describes the command that runs for each connection to the socket."""
    connections: set[asyncio.Task[None]] = set()
    errors = Capture(1000)

    async def serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Whatever goes wrong, the client sees its connection close, and reports that.
        with contextlib.closing(writer), contextlib.suppress(Exception):
            streams = {"AttachStdin": True, "AttachStdout": True, "AttachStderr": True}
            created = await engine.ask("POST", f"/containers/{container}/exec", json=config | streams)
            url = f"/exec/{created.json()['Id']}/start"
            upgrade = {"Connection": "Upgrade", "Upgrade": "tcp"}
            async with engine.stream("POST", url, json={"Detach": False}, headers=upgrade) as response:
                await _copy_both_ways(response.extensions["network_stream"], reader, writer, errors)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(serve_connection(reader, writer))
        connections.add(task)
        task.add_done_callback(connections.discard)

    with tempfile.TemporaryDirectory(prefix="atoll-") as folder:
        server = await asyncio.start_unix_server(accept, f"{folder}/socket")
        try:
            yield Pipe(f"{folder}/socket", errors)
        finally:
            server.close()
            for task in connections:
                task.cancel()
            await asyncio.gather(*connections, return_exceptions=True)


async def _copy_both_ways(
    command: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, errors: Capture
) -> None:
    """Return when either side closes. `command` is the raw connection to the engine."""

    async def received() -> AsyncIterator[bytes]:
        while chunk := await command.read(1 << 16):
            yield chunk

    async def to_client() -> None:
        async for stream, data in frames(received()):
            if stream == STDOUT:
                writer.write(data)
                await writer.drain()
            else:
                errors.add(data)

    async def to_command() -> None:
        while chunk := await reader.read(1 << 16):
            await command.write(chunk)

    copies = [asyncio.create_task(to_client()), asyncio.create_task(to_command())]
    try:
        await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in copies:
            task.cancel()
        await asyncio.gather(*copies, return_exceptions=True)
