"""Notes on the official MCP server: over stdio, or with a port, over streamable HTTP."""

import os
import subprocess
import sys
import time
from collections import defaultdict

from mcp import MCPError
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.types import METHOD_NOT_FOUND, CallToolResult, TextContent


async def handshake(context, call_next):
    if context.method == "initialize" and os.environ.get("NO_HANDSHAKE"):
        raise MCPError(METHOD_NOT_FOUND, "only the newest revision is spoken here")
    return await call_next(context)


server = MCPServer("notes", log_level="ERROR", middleware=[handshake])
sessions = defaultdict(list)


def words(context):
    return sessions[(context.headers or {}).get("mcp-session-id")]


@server.tool()
def setup(context: Context, first: str = "") -> str:
    words(context)[:] = first.split()
    return "The page is ready."


@server.tool()
def write(context: Context, word: str) -> str:
    """Write a word."""
    words(context).append(word)
    return " ".join(words(context))


@server.tool()
def finish() -> CallToolResult:
    return CallToolResult(content=[TextContent(type="text", text="bye")], _meta={"done": True})


@server.tool()
def look(screen: str):
    return ["the screen", Image(data=bytes.fromhex(screen), format="png")]


@server.tool(structured_output=False)
async def fault(kind: str) -> str:
    if kind == "die":
        print("out of luck", file=sys.stderr, flush=True)
        os._exit(7)
    if kind == "freeze":
        time.sleep(600)
    if kind == "spawn":
        return f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}"
    return "x" * (33 << 20)


@server.tool()
def score(context: Context, wanted: list[str], reply: str) -> dict:
    return {"reward": len(set(words(context)) & set(wanted)) / len(wanted), "feedback": f"you said {reply}"}


@server.tool()
def number(value: str) -> float | str:
    return value if value.isalpha() or value.startswith("{") else float(value)


if sys.argv[1:]:
    server.run("streamable-http", port=int(sys.argv[1]), max_sessions=2)
else:
    print("a stray line", flush=True)
    server.run()
