"""Offer the tools of a task's MCP servers to an agent on the host. Every connection is made from inside the sandbox."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp import Client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from atoll.core.clock import time_limit
from atoll.core.environment import Observation
from atoll.core.errors import EpisodeFailure, describe
from atoll.core.records import Tool
from atoll.envs.harbor.config import START_SECONDS, McpServer
from atoll.envs.servers.content import MAX_MESSAGE, observe
from atoll.envs.servers.mcp_client import connected, line_streams, list_tools, visible_result
from atoll.envs.servers.web import certificates
from atoll.sandbox.container import Container
from atoll.sandbox.machine import OUTPUT_LIMIT

# This bash script connects its input and output to the host $1 and the port $2.
_TCP = 'exec 3<>"/dev/tcp/$1/$2" || exit; { cat >&3; kill $$; } <&0 & exec cat <&3'


@dataclass(frozen=True)
class ServerTool:
    schema: Tool  # as the model is offered it
    client: Client
    name: str  # as the server knows it

    async def call(self, arguments: Mapping[str, Any], seconds: float) -> Observation:
        """Call the tool. A fault is shown to the agent, which shares the server's sandbox and may have broken it."""
        try:
            async with time_limit(seconds):
                result = await self.client.call_tool(self.name, dict(arguments))
            observation = observe(visible_result(result), OUTPUT_LIMIT)
        except TimeoutError:
            return Observation(f"error: {self.name} gave no answer in {seconds:g} s")
        except Exception as error:
            return Observation(f"error: {describe(error):.1000}")
        text = observation.text if observation.text or observation.images else "(no output)"
        return replace(observation, text=f"error: {text}" if result.is_error else text)


@asynccontextmanager
async def server_tools(
    container: Container, servers: Sequence[McpServer], taken: Sequence[str]
) -> AsyncIterator[dict[str, ServerTool]]:
    """Yield the tools by name. One whose name is `taken`, or another server's too, gets its server's name in front."""
    async with AsyncExitStack() as stack:
        listed = []
        for server in servers:
            client = await _connect(stack, container, server)
            listed += [(server, client, tool) for tool in await list_tools(client)]
        names = [*taken, *(tool.name for _, _, tool in listed)]
        tools = {}
        for server, client, tool in listed:
            name = tool.name if names.count(tool.name) == 1 else re.sub(r"[^\w-]", "_", f"{server.name}__{tool.name}")
            function = {"name": name, "description": tool.description or "", "parameters": tool.input_schema}
            tools[name] = ServerTool({"type": "function", "function": function}, client, tool.name)
        yield tools


async def _connect(stack: AsyncExitStack, container: Container, server: McpServer) -> Client:
    if server.transport == "stdio":
        command = [server.command or "", *server.args]
    else:
        url = urlsplit(server.url or "")
        default_port = 443 if url.scheme == "https" else 80
        command = ["bash", "-c", _TCP, "bash", url.hostname or "", str(url.port or default_port)]
    pipe = await stack.enter_async_context(container.pipe(command))
    problem = f"no answer in {START_SECONDS} s"
    try:
        async with time_limit(START_SECONDS):
            while True:
                try:
                    return await stack.enter_async_context(
                        connected(partial(_transport, server, pipe.socket), lambda: 1)
                    )
                except Exception as error:
                    problem = describe(error)
                    if server.transport == "stdio":
                        break
                await asyncio.sleep(0.5)  # A service that has started may not be listening yet.
    except TimeoutError:
        pass
    problem = pipe.errors.result(0).output.strip() or problem
    raise EpisodeFailure("environment", f"the task's MCP server {server.name} does not work: {problem}")


@asynccontextmanager
async def _transport(server: McpServer, socket: str) -> AsyncIterator[Any]:
    def http_client(*_: Any, **__: Any) -> httpx2.AsyncClient:
        transport = httpx2.AsyncHTTPTransport(uds=socket, verify=certificates())
        return httpx2.AsyncClient(transport=transport, headers=server.headers, timeout=None, trust_env=False)

    async with AsyncExitStack() as stack:
        if server.transport == "stdio":
            reader, writer = await asyncio.open_unix_connection(socket, limit=MAX_MESSAGE)
            streams = line_streams(reader, stack.enter_context(closing(writer)))
        elif server.transport == "sse":
            streams = sse_client(server.url or "", httpx_client_factory=http_client, max_sse_event_size=MAX_MESSAGE)
        else:
            client = await stack.enter_async_context(http_client())
            streams = streamable_http_client(server.url or "", http_client=client, max_sse_event_size=MAX_MESSAGE)
        yield await stack.enter_async_context(streams)
