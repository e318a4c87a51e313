"""The environment whose tools are those of an MCP server."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import httpx2
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from atoll.core.errors import EpisodeFailure
from atoll.core.records import Task
from atoll.envs.servers.content import MAX_MESSAGE, TOO_LARGE, observe
from atoll.envs.servers.mcp_client import connected, line_streams, list_tools, shown_of
from atoll.envs.servers.process import running
from atoll.envs.servers.session import Full, Outcome, ServerSession
from atoll.envs.servers.settings import McpSettings, arguments
from atoll.envs.servers.web import client_options, refusal, require_plain


@asynccontextmanager
async def connect(settings: McpSettings, task: Task, url: str) -> AsyncIterator[ServerSession]:
    session = McpSession(settings, task)

    def patience() -> float:
        return 1 if session.unanswered else settings.call_timeout

    async with AsyncExitStack() as stack:
        if not url:
            session.program = await stack.enter_async_context(running(settings))
        try:
            client = connected(lambda: _http(session, url) if url else _stdio(session), patience)
            session.client = await stack.enter_async_context(client)
        except Exception as caught:
            error = session.fault or caught
            raise error if isinstance(error, Full) else await session.failure("environment", error) from None
        yield session


def _stdio(session: "McpSession") -> Any:
    """The client's own transport reads a line of any length, and leaves a server's children running."""
    assert session.program
    reader, writer = session.program.process.stdout, session.program.process.stdin
    assert reader and writer

    def too_large() -> None:
        session.fault = EpisodeFailure("environment", TOO_LARGE)

    return line_streams(reader, writer, too_large)


@asynccontextmanager
async def _http(session: "McpSession", url: str) -> AsyncIterator[Any]:
    class Limited(httpx2.AsyncByteStream):
        def __init__(self, response: httpx2.Response) -> None:
            self.stream: Any = response.stream
            self.headers = response.headers

        async def __aiter__(self) -> AsyncIterator[bytes]:
            size = 0
            try:
                require_plain(self.headers)
                async for chunk in self.stream:
                    if (size := size + len(chunk)) > MAX_MESSAGE:
                        raise EpisodeFailure("environment", TOO_LARGE)
                    yield chunk
            except EpisodeFailure as failure:
                session.fault = failure
                raise httpx2.ReadError(failure.detail) from None

        async def aclose(self) -> None:
            await self.stream.aclose()

    async def inspect(response: httpx2.Response) -> None:
        response.stream = Limited(response)
        if response.request.method == "POST":  # the client's own error does not name the status
            refused = response.status_code > 400
            session.fault = refusal(response.status_code, response.request.url.path) if refused else None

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
    settings: McpSettings
    client: Client
    fault: Exception | None = None  # what the transport knows of why a request failed

    async def prepare(self) -> Any:
        first = None
        if reset := self.settings.reset:
            outcome = await self.invoke(reset, arguments(self.task, "reset"))
            if outcome.error:
                raise EpisodeFailure("environment", f"the reset, {reset}, failed: {observe(outcome.shown, 1000).text}")
            first = outcome.shown
        for tool in await list_tools(self.client):
            self.offer(tool.name, tool.description, tool.input_schema)
        return first

    async def invoke(self, name: str, arguments: dict[str, Any]) -> Outcome:
        try:
            result = await self.client.call_tool(name, arguments)
        except MCPError as error:
            if isinstance(self.fault, EpisodeFailure):
                raise self.fault from None
            if error.code == types.INVALID_PARAMS:
                return Outcome(error.message, error=True)
            raise
        is_done = (result.meta or {}).get("done") is True
        return Outcome(shown_of(result), bool(result.is_error), is_done, result.structured_content)
