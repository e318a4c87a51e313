"""The `[tinker]` table, and the check that the service can be reached."""

import os
import re

import httpx

from atoll.core.errors import describe
from atoll.core.extras import require
from atoll.core.records import Check
from atoll.core.settings import Free, Settings

KEY = "TINKER_API_KEY"


class TinkerSettings(Settings):
    url: Free[str | None] = None
    """The service's address. By default, the one that Tinker's SDK uses."""


def address(url: str | None) -> str:
    if url:
        return url.rstrip("/")
    from tinker.lib.base_url import resolve_base_url

    return resolve_base_url()


def why_unreachable(url: str) -> str | None:
    """Return why the service does not answer, or None if it does."""
    try:
        status = httpx.get(f"{url}/api/v1/healthz", timeout=20).status_code
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        return f"{url} does not answer ({describe(error)})"
    return f"{url} answers with status {status}" if status >= 500 else None


def doctor(url: str | None) -> list[Check]:
    """Check the key and the address. The SDK would try for five minutes before it said that nothing is there."""
    require("tinker", "tinker", "[tinker]")
    if not re.fullmatch(r"[!-~]+", os.environ.get(KEY, "")):
        return [Check("tinker", False, f"set {KEY} to your key, with no spaces or line breaks")]
    cause = why_unreachable(address(url))
    return [Check("tinker", not cause, cause or f"{address(url)} answers, and {KEY} is set")]
