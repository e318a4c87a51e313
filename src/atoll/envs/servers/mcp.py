"""The environment whose tools are those of an MCP server."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import httpx2
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from atoll.core.downloads import TooLarge, limited_async
from atoll.core.errors import EpisodeFailure
from atoll.core.records import Task
from atoll.envs.servers.base import ServerSettings, row_arguments
from atoll.envs.servers.content import MAX_MESSAGE, TOO_LARGE, observe
from atoll.envs.servers.mcp_client import connected, line_streams, list_tools, visible_result
from atoll.envs.servers.process import running
from atoll.envs.servers.session import Outcome, ServerFull, ServerSession
from atoll.envs.servers.web import client_options, error_for_status, require_uncompressed


@asynccontextmanager
async def connect(
    settings: ServerSettings, task: Task, url: str, *, reset_tool: str | None
) -> AsyncIterator[ServerSession]:
    """Open one episode's session. Without a `url`, start a server for it, and talk to that over stdio."""
    session = McpSession(settings, task, reset_tool)

    def transport() -> Any:
        return _http_transport(session, url) if url else _stdio_transport(session)

    def close_seconds() -> float:
        return 1 if session.unanswered else settings.call_timeout

    async with AsyncExitStack() as stack:
        if not url:
            session.server = await stack.enter_async_context(running(settings))
        try:
            session.client = await stack.enter_async_context(connected(transport, close_seconds))
        except Exception as caught:
            error = session.transport_error or caught
            if isinstance(error, ServerFull):
                raise error from None
            raise await session.failure("environment", error) from None
        yield session


def _stdio_transport(session: "McpSession") -> Any:
    """The client's own transport is not used: it reads a line of any length, and leaves a server's children running."""
    assert session.server and session.server.stdio
    reader, writer = session.server.stdio

    def too_large() -> None:
        session.transport_error = EpisodeFailure("environment", TOO_LARGE)

    return line_streams(reader, writer, too_large)


class _LimitedStream(httpx2.AsyncByteStream):
    """A response's body, which fails if it is compressed or too large."""

    def __init__(self, response: httpx2.Response, session: "McpSession") -> None:
        self._stream: Any = response.stream
        self._headers = response.headers
        self._session = session

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            require_uncompressed(self._headers)
            async for chunk in limited_async(self._stream, MAX_MESSAGE):
                yield chunk
        except (EpisodeFailure, TooLarge) as error:
            failure = error if isinstance(error, EpisodeFailure) else EpisodeFailure("environment", TOO_LARGE)
            self._session.transport_error = failure
            raise httpx2.ReadError(failure.detail) from None

    async def aclose(self) -> None:
        await self._stream.aclose()


@asynccontextmanager
async def _http_transport(session: "McpSession", url: str) -> AsyncIterator[Any]:
    async def inspect(response: httpx2.Response) -> None:
        response.stream = _LimitedStream(response, session)
        if response.request.method == "POST":  # the client's own error does not name the status
            status = response.status_code
            session.transport_error = error_for_status(status, response.request.url.path) if status > 400 else None

    async with (
        httpx2.AsyncClient(**client_options(session.settings), event_hooks={"response": [inspect]}) as client,
        streamable_http_client(
            session.settings.url or f"{url}/mcp",
            http_client=client,
            max_sse_event_size=None,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams


class McpSession(ServerSession):
    client: Client

    def __init__(self, settings: ServerSettings, task: Task, reset_tool: str | None) -> None:
        super().__init__(settings, task)
        self._reset_tool = reset_tool
        self.transport_error: Exception | None = None  # why a request failed, which the client's own error omits

    async def prepare(self) -> Any:
        first = None
        if reset := self._reset_tool:
            outcome = await self.invoke(reset, row_arguments(self.task, "reset"))
            if outcome.error:
                cause = observe(outcome.content, 1000).text
                raise EpisodeFailure("environment", f"the reset, {reset}, failed: {cause}")
            first = outcome.content
        for tool in await list_tools(self.client):
            self.add_tool(tool.name, tool.description, tool.input_schema)
        return first

    async def invoke(self, name: str, arguments: dict[str, Any]) -> Outcome:
        try:
            result = await self.client.call_tool(name, arguments)
        except MCPError as error:
            if isinstance(self.transport_error, EpisodeFailure):
                raise self.transport_error from None
            if error.code == types.INVALID_PARAMS:
                return Outcome(error.message, error=True)
            raise
        is_done = (result.meta or {}).get("done") is True
        return Outcome(
            visible_result(result), error=bool(result.is_error), done=is_done, data=result.structured_content
        )
