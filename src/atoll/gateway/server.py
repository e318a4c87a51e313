"""The HTTP routes: the three model APIs, and the episode's own tools, sandbox and answer."""

import asyncio
import base64
import json
import socket
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from atoll.core.errors import EpisodeFailure, LimitReached, describe
from atoll.core.origins import is_local
from atoll.core.records import TurnKind
from atoll.gateway.link import Refusal
from atoll.gateway.parse import load_json
from atoll.gateway.pictures import read_images
from atoll.gateway.recorder import Recorder, Sample
from atoll.gateway.template import BadRequest
from atoll.gateway.wire.base import Json, Wire, call, take
from atoll.gateway.wire.chat import Chat
from atoll.gateway.wire.messages import Messages
from atoll.gateway.wire.responses import Responses

KEEP_ALIVE_SECONDS = 5.0
CALL_RETRIES = 4  # unreadable calls in a row that the gateway answers by itself
COMMAND_SECONDS, MAX_COMMAND_SECONDS = 60, 86_400
_WIRES: dict[str, type[Wire]] = {"/chat/completions": Chat, "/responses": Responses, "/messages": Messages}
_EPISODE = {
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
_CODES = {"context": "context_length_exceeded", "turns": "turn_limit_reached", "tokens": "token_limit_reached"}


class Client(Protocol):
    """What one key gives access to."""

    may_fetch: bool  # whether an image may be given by a public URL

    def open(self, body: Json) -> tuple[Recorder, Sample]:
        """What records a request, and what samples it."""

    async def act(self, verb: str, arguments: Json) -> Any: ...


class App:
    """An ASGI app. `clients` finds an API key's client. If any key is accepted, `local` lists the allowed hosts."""

    def __init__(
        self, clients: Callable[[str], Client | None], max_request_mb: float, local: tuple[str, ...] = ()
    ) -> None:
        self._clients, self._max_mb, self._local = clients, max_request_mb, local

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
        if self._local and not is_local(headers, self._local):
            raise Refusal(403, "forbidden_origin", "this server has no API key, so it answers only at localhost")
        bearer = headers.get("authorization", "").partition(" ")[2].strip()
        if not (client := self._clients(headers.get("x-api-key", "")) or self._clients(bearer)):
            raise Refusal(401, "invalid_api_key", "the API key is unknown, or its episode has ended")
        data = await self._read(request)
        match request.method, path:
            case "POST", _ if path in _WIRES:
                return await _chat(request, send, client, _WIRES[path](_object(data)))
            case "POST", "/messages/count_tokens":
                wire = Messages(_object(data))
                await read_images(wire.ask.messages, client.may_fetch)
                return JSONResponse({"input_tokens": client.open({})[0].count(wire.ask.messages, wire.ask.tools)})
            case "GET", "/models":
                ends = {"has_more": False, "first_id": "policy", "last_id": "policy"}
                return JSONResponse({"object": "list", "data": [_model("policy")], **ends})
            case "GET", _ if path.startswith("/models/"):
                return JSONResponse(_model(path.removeprefix("/models/")))
            case route if route in _EPISODE:
                verb = _EPISODE[route]
                with _while_connected(request, client.act(verb, _arguments(request, verb, data))) as wait:
                    result = (await wait(None)).result()
                if verb == "read":
                    return Response(base64.b64decode(result), media_type="application/octet-stream")
                return Response(json.dumps(result), media_type="application/json")
        raise Refusal(404, "unknown_url", f"there is no route {request.method} {request.scope['path']}")

    async def _read(self, request: Request) -> bytes:
        most, data = self._max_mb * 2**20, bytearray()
        if int(request.headers.get("content-length", 0)) <= most:
            async for chunk in request.stream():
                data += chunk
                if len(data) > most:
                    break
            else:
                return bytes(data)
        raise Refusal(413, "request_too_large", f"the request is over {self._max_mb:g} MB (gateway.max_request_mb)")


async def _chat(request: Request, send: Send, client: Client, wire: Wire) -> Response | None:
    ask, kind, (recorder, sample) = wire.ask, _kind(request), client.open(wire.body)
    await read_images(ask.messages, client.may_fetch)
    for option, value in wire.template_options.items():
        if (option, value) not in recorder.template_options.items():
            raise BadRequest(
                f"'chat_template_kwargs' can only repeat a recipe's options, and chat.options.{option:.80} differs"
            )
    work = recorder.chat(
        sample, ask.messages, ask.tools, kind, ask.max_tokens, ask.stop, CALL_RETRIES, ask.reply_format
    )
    with _while_connected(request, work) as wait:
        task = await wait(KEEP_ALIVE_SECONDS if wire.stream else None)
        if not wire.stream:
            return JSONResponse(wire.whole(task.result()))
        # An early error keeps its HTTP status. But Responses reports an overflow in the stream, where Codex looks.
        error = task.exception() if task.done() else None
        if error and not (isinstance(wire, Responses) and _refusal(error).code == _CODES["context"]):
            raise error
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while not task.done():
            await send({"type": "http.response.body", "body": wire.waiting().encode(), "more_body": True})
            await wait(KEEP_ALIVE_SECONDS)
        error = task.exception()
        events = wire.failed(_refusal(error)) if error else "".join(wire.events(task.result()))
        await send({"type": "http.response.body", "body": events.encode()})
    return None


@contextmanager
def _while_connected(
    request: Request, work: Coroutine[Any, Any, Any]
) -> Iterator[Callable[[float | None], Awaitable[asyncio.Task[Any]]]]:
    """Run `work`, and abort it if the client goes. Gives a function that waits for it, for at most some seconds."""
    task, gone = asyncio.create_task(work), asyncio.ensure_future(request.receive())

    async def wait(seconds: float | None) -> asyncio.Task[Any]:
        await asyncio.wait([task, gone], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if gone.done() and not task.done():
            raise ClientDisconnect
        return task

    try:
        yield wait
    finally:
        task.cancel()
        gone.cancel()


def _object(data: bytes) -> Json:
    try:
        body = load_json(data)
    except ValueError as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise BadRequest("the body must be a JSON object")
    return body


def _kind(request: Request) -> TurnKind:
    kind = request.headers.get("x-atoll-kind", "act")
    if kind not in ("act", "summary"):
        raise BadRequest("the header X-Atoll-Kind must be act or summary")
    if request.headers.get("x-claude-code-request-class") == "compaction":
        return "summary"
    with suppress(ValueError, AttributeError):
        if load_json(request.headers.get("x-codex-turn-metadata", "{}")).get("request_kind") == "compaction":
            return "summary"
    return "summary" if kind == "summary" else "act"


def _arguments(request: Request, verb: str, data: bytes) -> Json:
    if verb in ("read", "write"):
        if not (path := request.query_params.get("path")) or "\0" in path:
            raise BadRequest("name the file with ?path=")
        return {"path": path, "data": base64.b64encode(data).decode()}
    if verb in ("tools", "finish"):
        return {}
    body = _object(data)
    if verb == "submit":
        return {"answer": take(body, "answer", str)}
    if verb == "delegate":
        return {"prompt": take(body, "prompt", str)}
    if verb == "annotate":
        success = body.get("success")
        if success is not None and not (isinstance(success, int | float) and 0 <= success <= 1):
            raise BadRequest("'success' must be true, false, or a number from 0 to 1")
        return {"success": None if success is None else float(success), "metadata": take(body, "metadata", dict, {})}
    if verb == "call":
        made = call("", take(body, "name", str), take(body, "arguments", (dict, str), {}))
        return made["function"]
    command, timeout = take(body, "command", str), take(body, "timeout", (int, float), COMMAND_SECONDS)
    if not 0 < timeout <= MAX_COMMAND_SECONDS:
        raise BadRequest(f"'timeout' must be above 0 and at most {MAX_COMMAND_SECONDS}")
    return {"command": command, "timeout": timeout}


def _model(name: str) -> Json:
    """In OpenAI's shape and Anthropic's at once. Every name means the policy."""
    openai = {"object": "model", "created": 0, "owned_by": "atoll"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return {"id": name, **openai, **anthropic}


def _refusal(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, LimitReached):
        return Refusal(400, _CODES[error.limit], error.detail)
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
