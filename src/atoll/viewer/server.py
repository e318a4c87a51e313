"""Serve the page and its data. The server never writes anything."""

import ipaddress
import json
import secrets
import socket
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from atoll.core.errors import UserError, describe
from atoll.core.origins import is_local
from atoll.viewer import learned
from atoll.viewer.episodes import Query, group, pairs, search
from atoll.viewer.overview import overview
from atoll.viewer.page import page
from atoll.viewer.runs import Run, Runs, read_errors
from atoll.viewer.transcript import image, transcript

MAX_REQUEST_BYTES = 2**22  # more than a browser sends, since a link may list thousands of tasks
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # the rest of the policy is in the page
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
RUN_ENDPOINTS: dict[str, Callable[[Run, Mapping[str, str]], Any]] = {
    "run": lambda run, _: overview(run),
    "episodes": lambda run, params: search(run, Query.model_validate(params)),
    "group": lambda run, params: group(run, params.get("at", ""), Query.model_validate(params)),
    "episode": lambda run, params: transcript(run, params.get("at", "")),
    "pairs": lambda run, _: pairs(run),
    "changes": lambda run, _: learned.changes(run),
    "breakdown": lambda run, params: learned.by_column(run, params.get("column")),
    "unsolved": lambda run, _: learned.unsolved(run),
    "image": lambda run, params: image(run, params.get("hash", "")),
}


def application(runs: Runs, key: str = "", host_names: tuple[str, ...] = ()) -> Starlette:
    """Return the web application.

    With a `key`, every path must start with it. Without one, a request must be addressed to loopback or to one of
    `host_names`.
    """
    lock = threading.Lock()

    def respond(request: Request) -> Response:
        given_key, _, endpoint = request.path_params["path"].rpartition("/")
        if not key and not is_local(request.headers, host_names):
            return _json({"error": "this viewer answers only at localhost"}, 403)
        if not secrets.compare_digest(given_key.encode(), key.encode()) or endpoint not in ("", "runs", *RUN_ENDPOINTS):
            return _json({"error": "not found: open the address that `atoll view` printed"}, 404)
        if not endpoint:
            return Response(page(), media_type="text/html", headers=HEADERS)
        params = {name: value for name, value in request.query_params.items() if value}
        try:
            with lock, read_errors(params.get("run", "the folder")):
                return _answer(runs, endpoint, params)
        except UserError as error:
            return _json({"error": str(error)}, 404)

    return Starlette(routes=[Route("/{path:path}", respond)])


def _answer(runs: Runs, endpoint: str, params: Mapping[str, str]) -> Response:
    if endpoint == "runs":
        return _json(runs.listing())
    try:
        answer = RUN_ENDPOINTS[endpoint](runs.open(params.get("run", "")), params)
    except ValidationError as error:
        fault = error.errors()[0]
        return _json({"error": f"{fault['loc'][0]}: {fault['msg']}"}, 400)
    return Response(answer, media_type="image/png", headers=HEADERS) if endpoint == "image" else _json(answer)


def serve(folder: Path, host: str, port: int, ready: Callable[[str], None]) -> None:
    """Serve until interrupted. `ready` gets the page's URL, which includes a random key unless `host` is loopback."""
    runs = Runs(folder)
    try:
        if not 0 <= port <= 65535:
            raise OverflowError("no such port")
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, OverflowError, UnicodeError) as error:
        raise UserError(f"the viewer cannot listen on {host}, port {port}: {describe(error)}") from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound, port = listener.getsockname()[:2]
        key = "" if ipaddress.ip_address(bound).is_loopback else secrets.token_urlsafe(18)
        name = socket.gethostname() if ipaddress.ip_address(bound).is_unspecified else host
        url_host = f"[{name}]" if ":" in name else name
        url_path = f"/{key}/" if key else "/"
        ready(f"http://{url_host}:{port}{url_path}")
        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "log_level": "error", "proxy_headers": False}
        options |= {"http": "h11", "h11_max_incomplete_event_size": MAX_REQUEST_BYTES}
        uvicorn.Server(uvicorn.Config(application(runs, key, (host.lower(),)), **options)).run([listener])


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value, allow_nan=False), status, HEADERS, "application/json")
