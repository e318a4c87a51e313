"""Make plain HTTP requests to a tool server."""

import json
import ssl
from functools import cache
from typing import Any

import httpx

from atoll.core.downloads import TooLarge, read_limited
from atoll.core.errors import EpisodeFailure
from atoll.envs.servers.base import ServerSettings
from atoll.envs.servers.content import MAX_MESSAGE, TOO_LARGE
from atoll.envs.servers.session import ServerFull


@cache
def certificates() -> ssl.SSLContext:
    """Load the trusted certificates once, since that takes longer than a short episode."""
    return httpx.create_ssl_context()


def client_options(settings: ServerSettings) -> dict[str, Any]:
    headers = settings.headers() | {"Accept-Encoding": "identity"}  # so that a size is known before it is in memory
    return {"headers": headers, "timeout": None, "trust_env": not settings.local, "verify": certificates()}


def error_for_status(status: int, path: str) -> Exception:
    if status in (429, 503):
        return ServerFull()
    message = f"the server answered {path} with HTTP {status}"
    if status in (401, 403):
        message += ": it needs a key, or refuses this one (key_variable)"
    return EpisodeFailure("environment", message)


def require_uncompressed(headers: Any) -> None:
    if headers.get("content-encoding", "identity") != "identity":
        raise EpisodeFailure("environment", "the server compressed its answer, though it was asked not to")


async def fetch(settings: ServerSettings, url: str, path: str, body: Any = None) -> Any:
    """Send a GET, or with a body a POST, and return the JSON of the answer. Raises `ServerFull`."""
    async with (
        httpx.AsyncClient(**client_options(settings)) as client,
        client.stream("GET" if body is None else "POST", url.rstrip("/") + path, json=body) as response,
    ):
        if not response.is_success:
            raise error_for_status(response.status_code, path)
        require_uncompressed(response.headers)
        try:
            data = await read_limited(response.aiter_raw(), MAX_MESSAGE)
        except TooLarge:
            raise EpisodeFailure("environment", TOO_LARGE) from None
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise EpisodeFailure("environment", f"the answer to {path} is not JSON: is this an OpenEnv server?") from None
