"""The gateway's HTTP server. Its routes are the three model APIs, and the episode's own tools, sandbox and answer."""

import asyncio
import base64
import json
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from atoll.core.errors import EpisodeFailure, LimitReached, describe
from atoll.core.origins import is_local
from atoll.core.records import Message, TurnKind
from atoll.gateway.hosted.recorder import HostedRecorder
from atoll.gateway.link import Refusal
from atoll.gateway.parse import load_json
from atoll.gateway.recorder import Recorder, SampleTurn
from atoll.gateway.request_images import read_images
from atoll.gateway.template import BadRequest
from atoll.gateway.wire.base import Wire
from atoll.gateway.wire.chat import Chat
from atoll.gateway.wire.fields import Json, get_field, tool_call
from atoll.gateway.wire.messages import Messages
from atoll.gateway.wire.responses import Responses

KEEP_ALIVE_SECONDS = 5.0
CALL_RETRIES = 4  # the gateway itself answers this many broken tool calls in a row, and samples again
COMMAND_SECONDS = 60  # the default timeout of /episode/run
MAX_COMMAND_SECONDS = 86_400
_WIRES: dict[str, type[Wire]] = {"/chat/completions": Chat, "/responses": Responses, "/messages": Messages}
_EPISODE_VERBS = {
    ("GET", "/episode/tools"): "tools",
    ("POST", "/episode/call"): "call",
    ("POST", "/episode/run"): "run",
    ("GET", "/episode/file"): "read",
    ("PUT", "/episode/file"): "write",
    ("POST", "/episode/submit"): "submit",
    ("POST", "/episode/delegate"): "delegate",
    ("POST", "/episode/annotate"): "annotate",
    ("POST", "/episode/finish"): "finish",
}
_LIMIT_CODES = {"context": "context_length_exceeded", "turns": "turn_limit_reached", "tokens": "token_limit_reached"}

_Wait = Callable[[float | None], Awaitable[asyncio.Task[Any]]]


class Client(Protocol):
    """What one API key gives access to. In a run, that is one episode."""

    may_fetch: bool  # an image may be given by a public URL

    def open(self, body: Json) -> tuple[Recorder | HostedRecorder, SampleTurn]:
        """Return the recorder for a request, and the function that samples its turns."""

    async def act(self, verb: str, arguments: Json) -> Any:
        """Answer one of the /episode routes."""


class App:
    """An ASGI app. `clients` finds the client of an API key.

    A server that accepts any key must set `allowed_hosts`, so that web pages in the user's browser cannot call it.
    """

    def __init__(
        self,
        clients: Callable[[str], Client | None],
        max_request_mb: float,
        allowed_hosts: tuple[str, ...] = (),
        opening: Sequence[Message] = (),
    ) -> None:
        self._opening = opening  # the system prompt and the worked examples that `atoll serve` puts before a request
        self._clients = clients
        self._max_mb = max_request_mb
        self._allowed_hosts = allowed_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        # People give base URLs both with and without /v1.
        path = scope["path"].rstrip("/").removeprefix("/v1").removeprefix("/v1")
        try:
            response = await self._route(request, send, path)
        except ClientDisconnect:
            return
        except Exception as error:
            refusal = _refusal(error)
            anthropic = path.startswith("/messages") or "anthropic-version" in request.headers
            body = (Messages if anthropic else Wire).error(refusal)
            # None of these errors goes away by itself, and the SDKs would send the request again after a 500.
            response = Response(json.dumps(body), refusal.status, {"x-should-retry": "false"}, "application/json")
        if response:
            await response(scope, receive, send)

    async def _route(self, request: Request, send: Send, path: str) -> Response | None:
        headers = request.headers
        if self._allowed_hosts and not is_local(headers, self._allowed_hosts):
            raise Refusal(403, "forbidden_origin", "this server has no API key, so it answers only at localhost")
        bearer = headers.get("authorization", "").partition(" ")[2].strip()
        client = self._clients(headers.get("x-api-key", "")) or self._clients(bearer)
        if not client:
            raise Refusal(401, "invalid_api_key", "the API key is unknown, or its episode has ended")
        data = await self._read_body(request)
        match request.method, path:
            case "POST", _ if path in _WIRES:
                wire = _WIRES[path](_parse_body(data))
                self._add_opening(wire.request.messages)
                return await _chat(request, send, client, wire)
            case "POST", "/messages/count_tokens":
                chat = Messages(_parse_body(data)).request
                self._add_opening(chat.messages)
                await read_images(chat.messages, client.may_fetch)
                recorder, _ = client.open({})
                return JSONResponse({"input_tokens": recorder.count(chat.messages, chat.tools)})
            case "GET", "/models":
                paging = {"has_more": False, "first_id": "policy", "last_id": "policy"}
                return JSONResponse({"object": "list", "data": [_model_info("policy")], **paging})
            case "GET", _ if path.startswith("/models/"):
                return JSONResponse(_model_info(path.removeprefix("/models/")))
            case route if route in _EPISODE_VERBS:
                verb = _EPISODE_VERBS[route]
                with _while_connected(request, client.act(verb, _episode_arguments(request, verb, data))) as wait:
                    result = (await wait(None)).result()
                if verb == "read":
                    return Response(base64.b64decode(result), media_type="application/octet-stream")
                return Response(json.dumps(result), media_type="application/json")
        raise Refusal(404, "unknown_url", f"there is no route {request.method} {request.scope['path']}")

    def _add_opening(self, messages: list[Message]) -> None:
        """A request that starts with a system message, or with the first example, has brought its own opening."""
        if not self._opening or not messages:
            return
        examples = [message["content"] for message in self._opening if message["role"] != "system"]
        has_examples = [message["content"] for message in messages[:2]] == examples[:2]
        if messages[0]["role"] != "system" and not has_examples:
            messages[:0] = map(dict, self._opening)

    async def _read_body(self, request: Request) -> bytes:
        max_bytes = self._max_mb * 2**20
        data = bytearray()
        if int(request.headers.get("content-length", 0)) <= max_bytes:
            async for chunk in request.stream():
                data += chunk
                if len(data) > max_bytes:
                    break
            else:
                return bytes(data)
        raise Refusal(413, "request_too_large", f"the request is over {self._max_mb:g} MB (gateway.max_request_mb)")


async def _chat(request: Request, send: Send, client: Client, wire: Wire) -> Response | None:
    """Answer a model call. Return None if the answer was streamed, and so has been sent already."""
    chat = wire.request
    kind = _turn_kind(request)
    recorder, sample = client.open(wire.body)
    await read_images(chat.messages, client.may_fetch)
    for option, value in wire.template_options.items():
        if recorder.template_options is not None and (option, value) not in recorder.template_options.items():
            raise BadRequest(
                f"'chat_template_kwargs' can only repeat a recipe's options, and chat.options.{option:.80} differs"
            )
    work = recorder.chat(
        sample, chat.messages, chat.tools, kind, chat.max_tokens, chat.stop, CALL_RETRIES, chat.reply_format
    )
    with _while_connected(request, work) as wait:
        if wire.stream:
            await _stream(send, wire, wait)
            return None
        task = await wait(None)
        return JSONResponse(wire.response(task.result()))


async def _stream(send: Send, wire: Wire, wait: _Wait) -> None:
    """Keep the stream open while the reply is sampled, and then send all of its events at once."""
    task = await wait(KEEP_ALIVE_SECONDS)
    # An early error keeps its HTTP status. But Responses reports a full context in the stream, where Codex looks.
    error = task.exception() if task.done() else None
    if error and not (isinstance(wire, Responses) and _refusal(error).code == _LIMIT_CODES["context"]):
        raise error
    headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    while not task.done():
        await send({"type": "http.response.body", "body": wire.keep_alive().encode(), "more_body": True})
        await wait(KEEP_ALIVE_SECONDS)
    error = task.exception()
    events = wire.error_events(_refusal(error)) if error else "".join(wire.events(task.result()))
    await send({"type": "http.response.body", "body": events.encode()})


@contextmanager
def _while_connected(request: Request, work: Coroutine[Any, Any, Any]) -> Iterator[_Wait]:
    """Run `work` as a task, and cancel it if the client disconnects.

    Yield a function that waits for the task, for at most some seconds, and returns it even if it is not done.
    """
    task = asyncio.create_task(work)
    disconnected = asyncio.ensure_future(request.receive())

    async def wait(seconds: float | None) -> asyncio.Task[Any]:
        await asyncio.wait([task, disconnected], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if disconnected.done() and not task.done():
            raise ClientDisconnect
        return task

    try:
        yield wait
    finally:
        task.cancel()
        disconnected.cancel()


def _parse_body(data: bytes) -> Json:
    try:
        body = load_json(data)
    except ValueError as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise BadRequest("the body must be a JSON object")
    return body


def _turn_kind(request: Request) -> TurnKind:
    """Tell from the headers whether the agent asks for a summary. Claude Code and Codex each have their own header."""
    kind = request.headers.get("x-atoll-kind", "act")
    if kind not in ("act", "summary"):
        raise BadRequest("the header X-Atoll-Kind must be act or summary")
    if request.headers.get("x-claude-code-request-class") == "compaction":
        return "summary"
    with suppress(ValueError, AttributeError):
        if load_json(request.headers.get("x-codex-turn-metadata", "{}")).get("request_kind") == "compaction":
            return "summary"
    return "summary" if kind == "summary" else "act"


def _episode_arguments(request: Request, verb: str, data: bytes) -> Json:
    """Read and check the arguments of one of the /episode routes."""
    if verb in ("read", "write"):
        path = request.query_params.get("path")
        if not path or "\0" in path:
            raise BadRequest("name the file with ?path=")
        return {"path": path, "data": base64.b64encode(data).decode()}
    if verb in ("tools", "finish"):
        return {}
    body = _parse_body(data)
    if verb == "submit":
        return {"answer": get_field(body, "answer", str)}
    if verb == "delegate":
        return {"prompt": get_field(body, "prompt", str)}
    if verb == "annotate":
        success = body.get("success")
        if success is not None and not (isinstance(success, int | float) and 0 <= success <= 1):
            raise BadRequest("'success' must be true, false, or a number from 0 to 1")
        metadata = get_field(body, "metadata", dict, {})
        return {"success": None if success is None else float(success), "metadata": metadata}
    if verb == "call":
        call = tool_call("", get_field(body, "name", str), get_field(body, "arguments", (dict, str), {}))
        return call["function"]
    command = get_field(body, "command", str)
    timeout = get_field(body, "timeout", (int, float), COMMAND_SECONDS)
    if not 0 < timeout <= MAX_COMMAND_SECONDS:
        raise BadRequest(f"'timeout' must be above 0 and at most {MAX_COMMAND_SECONDS}")
    return {"command": command, "timeout": timeout}


def _model_info(name: str) -> Json:
    """Describe a model in OpenAI's shape and Anthropic's at once. Every name means the policy."""
    openai = {"object": "model", "created": 0, "owned_by": "atoll"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return {"id": name, **openai, **anthropic}


def _refusal(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, LimitReached):
        return Refusal(400, _LIMIT_CODES[error.limit], error.detail)
    if isinstance(error, BadRequest):
        return Refusal(400, None, str(error))
    return Refusal(500, None, str(error) if isinstance(error, EpisodeFailure) else describe(error))


class Server(uvicorn.Server):
    """Serves `app` on a socket that is already listening, and leaves signals to its owner."""

    def __init__(self, app: App) -> None:
        options: Json = {"lifespan": "off", "ws": "none", "access_log": False, "log_config": None}
        # An idle connection outlasts any client's pool, so that none is closed just as a request is sent on it.
        super().__init__(uvicorn.Config(app, **options, timeout_keep_alive=3600, proxy_headers=False))

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def run_on(self, listener: socket.socket) -> None:
        """Serve until cancelled, then drop every connection and request."""
        try:
            await self.serve([listener])
        finally:
            for server in getattr(self, "servers", ()):
                server.close()
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await asyncio.gather(*self.server_state.tasks, return_exceptions=True)
