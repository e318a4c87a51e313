"""Use the official MCP client over a transport of our own."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from mcp import Client, MCPError, types
from mcp.shared.message import SessionMessage

from atoll.core.errors import EpisodeFailure

MAX_PAGES = 100  # in the list of tools
# An error is stored with the episode, without secrets. The client would also print it, with a traceback.
logging.getLogger("mcp").addHandler(logging.NullHandler())


@asynccontextmanager
async def connected(transport: Callable[[], Any], close_seconds: Callable[[], float]) -> AsyncIterator[Client]:
    """Yield a client, or raise what kept it from connecting. `close_seconds` says how long it may take to close."""
    finished = asyncio.Event()
    ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()

    async def keep_open() -> None:
        # The handshake is tried first, since only the protocol revisions that have one have sessions.
        for mode in ("legacy", "auto"):
            try:
                async with Client(transport(), mode=mode, cache=None, validate_tool_results=False) as client:
                    ready.set_result(client)
                    await finished.wait()
                return
            except* MCPError as errors:
                if mode == "auto" or ready.done() or not errors.subgroup(_needs_newer_protocol):
                    raise

    # It needs a task of its own, since the client cancels the task that opened it when its transport fails.
    connection = asyncio.create_task(keep_open())
    try:
        either: list[asyncio.Future[Any]] = [ready, connection]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            connection.result()
        yield ready.result()
    finally:
        finished.set()
        try:
            if ready.done():  # the client ends its session, which frees its slot on the server
                await asyncio.wait([connection], timeout=close_seconds())
        finally:
            connection.cancel()
            await asyncio.gather(connection, return_exceptions=True)


def _needs_newer_protocol(error: BaseException) -> bool:
    return getattr(error, "code", 0) in (types.METHOD_NOT_FOUND, types.UNSUPPORTED_PROTOCOL_VERSION)


@asynccontextmanager
async def line_streams(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, too_large: Callable[[], None] = lambda: None
) -> AsyncIterator[Any]:
    """Yield the stdio transport, with a message on each line. A line over the reader's limit calls `too_large`."""
    incoming, received = anyio.create_memory_object_stream[SessionMessage | Exception]()
    sent, outgoing = anyio.create_memory_object_stream[SessionMessage]()

    async def read() -> None:
        with incoming, suppress(anyio.BrokenResourceError):
            try:
                async for line in reader:
                    with suppress(ValueError):  # a stray `print`
                        await incoming.send(SessionMessage(types.jsonrpc_message_adapter.validate_json(line)))
            except ValueError:
                too_large()

    async def write() -> None:
        async for item in outgoing:
            writer.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    with received, sent, outgoing:
        async with anyio.create_task_group() as group:
            group.start_soon(read)
            group.start_soon(write)
            yield received, sent
            group.cancel_scope.cancel()


async def list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        cursor = page.next_cursor
        if not cursor:
            return tools
    raise EpisodeFailure("environment", f"the server's list of tools has over {MAX_PAGES} pages")


def visible_result(result: types.CallToolResult) -> Any:
    """Return the part of a tool's result that the model is shown, as JSON."""
    blocks = [block.model_dump(mode="json", by_alias=True) for block in result.content]
    return blocks or (None if result.structured_content == {"result": None} else result.structured_content)
