"""Ask a model outside the run, over OpenAI's or Anthropic's API: in order of preference, patiently, and only once."""

import asyncio
import hashlib
import json
import os
import random
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, Literal, Self
from weakref import WeakValueDictionary

import httpx
from pydantic import Field, JsonValue, field_validator, model_validator

from atoll.core.errors import describe
from atoll.core.settings import Free, Settings, Variable, refuse_credentials

PROVIDERS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
BACKOFF = 0.5  # seconds before the first retry; each later one waits twice as long
MAX_WAIT = 120.0  # an endpoint that asks for more is passed over until then
REST = 30.0  # how long one that is down is passed over, so that it does not cost each call its retries
MAX_BYTES = 2**20  # of a response
# These come with a 429, like a rate limit, but waiting does not mend them.
OUT_OF_CREDIT = re.compile("insufficient_quota|credit_balance_exhausted|spend_limit")


class EndpointSettings(Settings):
    name: str = Field(min_length=1)
    """The model's name at its endpoint."""
    api: Literal["openai", "anthropic"] = "openai"
    """Chat Completions, or Messages."""
    url: Free[str | None] = None
    """The base URL, as the API's own client takes it. By default, the provider's."""
    key_variable: Free[Variable | None] = None
    """The environment variable that holds the key. Without `url`, `OPENAI_API_KEY` or `ANTHROPIC_API_KEY`."""
    timeout: Free[float] = Field(default=60.0, gt=0, le=3600)
    """Seconds that one request may take."""
    retries: Free[int] = Field(default=2, ge=0, le=10)
    """Further tries after a rate limit, a server's error or a timeout, before the next model is asked."""
    concurrency: Free[int] = Field(default=8, ge=1)
    """Requests under way at once, at most."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """More fields for each request, such as `temperature = 0`."""

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: str) -> str:
        if not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[^\s#]*)?", refuse_credentials(url)):
            raise ValueError("it should be a base URL, such as http://127.0.0.1:8000/v1")
        return url

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if ours := sorted(self.options.keys() & {"model", "messages", "system", "stream"}):
            raise ValueError(f"options cannot set {ours[0]}")
        return self

    @property
    def variable(self) -> str | None:
        """A provider's key goes to no other URL unasked."""
        return self.key_variable or (None if self.url else f"{self.api.upper()}_API_KEY")

    @property
    def key(self) -> str:
        return os.environ.get(self.variable or "", "").strip()

    @property
    def key_problem(self) -> str | None:
        if self.variable and not self.key:
            return f"{self.variable} is not set"
        return None if re.fullmatch("[!-~]*", self.key) else f"{self.variable} has characters that no key has"


class Unanswered(Exception):
    """A call gave no reply that can be used."""


class _Refused(Unanswered):
    """The endpoint is up, and would do the same again with this request."""


class _Busy(Unanswered):
    """Another try may work."""


class _Endpoint:
    def __init__(self, settings: EndpointSettings, http: httpx.AsyncClient) -> None:
        self.settings, self._http, self._slots = settings, http, asyncio.Semaphore(settings.concurrency)
        self._free_at = 0.0  # a rate limit holds back every call, and not only the one that met it
        self._down_until, self._cause = 0.0, ""

    async def ask(self, system: str, text: str) -> str:
        async with self._slots:
            for attempt in range(self.settings.retries + 1):
                while time.monotonic() >= self._down_until and (wait := self._free_at - time.monotonic()) > 0:
                    await asyncio.sleep(min(wait, 1.0))
                if time.monotonic() < self._down_until:
                    break
                try:
                    return await self._request(system, text)
                except _Refused:
                    raise
                except Unanswered as error:
                    self._cause, late = str(error), self._free_at - time.monotonic() > MAX_WAIT
                    if late or attempt == self.settings.retries or not isinstance(error, _Busy):
                        self._down_until = max(time.monotonic() + REST, self._free_at)
                        break
                await asyncio.sleep(min(16.0, BACKOFF * 2**attempt) * random.uniform(0.75, 1))
        raise Unanswered(self._cause)

    async def _request(self, system: str, text: str) -> str:
        settings, key, asked = self.settings, self.settings.key, {"role": "user", "content": text}
        if problem := settings.key_problem:
            raise Unanswered(problem)
        url = (settings.url or PROVIDERS[settings.api]).rstrip("/")
        body: dict[str, Any]
        if settings.api == "openai":  # its reasoning models refuse `max_tokens` and `temperature`
            url, headers = f"{url}/chat/completions", {"authorization": f"Bearer {key}"} if key else {}
            body = {"messages": [{"role": "system", "content": system}, asked]}
        else:
            url = f"{url.removesuffix('/v1')}/v1/messages"
            headers = {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})
            body = {"system": system, "messages": [asked], "max_tokens": 2048}
        body, data = body | {"model": settings.name} | settings.options, b""
        try:
            async with (
                asyncio.timeout(settings.timeout),
                self._http.stream("POST", url, headers=headers, json=body) as r,
            ):
                async for chunk in r.aiter_bytes():
                    if len(data := data + chunk) > MAX_BYTES:
                        raise _Refused("its response is over 1 MB")
        except TimeoutError:
            raise _Busy(f"no reply in {settings.timeout:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, OverflowError, ExceptionGroup) as error:
            raise _Busy(describe(error)) from None
        said = data.decode(errors="replace")
        said = _reply(settings.api, said) if r.is_success else said
        # A short key is a placeholder, such as "x", which a reply may hold by chance.
        said = said.replace(key, f"${settings.variable}") if len(key) >= 8 else said
        if r.is_success:
            return said
        cause, status = f"HTTP {r.status_code}: {' '.join(said.split())[:200]}", r.status_code
        if status in (400, 413, 422):
            raise _Refused(cause)
        final = r.headers.get("x-should-retry") == "false" or OUT_OF_CREDIT.search(said)
        if final or not (status in (408, 409, 429) or status >= 500):
            raise Unanswered(cause)
        self._free_at = max(self._free_at, time.monotonic() + retry_after(r.headers))
        raise _Busy(cause)


def retry_after(headers: httpx.Headers) -> float:
    """The seconds that a response asks to be left alone for, up to a day."""
    for name, scale in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value := headers.get(name, "")):
            return min(float(value) / scale, 86_400)
    with suppress(ValueError, OverflowError):
        return min(max(0.0, parsedate_to_datetime(value).timestamp() - time.time()), 86_400)
    return 0.0


def _reply(api: str, said: str) -> str:
    try:
        body = json.loads(said)
        if api == "openai":
            text, stop = body["choices"][0]["message"]["content"], body["choices"][0].get("finish_reason")
        else:
            text, stop = "".join(b["text"] for b in body["content"] if b["type"] == "text"), body.get("stop_reason")
        text = (text or "").rpartition("</think>")[2].strip()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _Refused(f"its response is not in the format of api = {api!r}") from None
    if stop in ("length", "max_tokens", "model_context_window_exceeded"):
        raise _Refused("its reply was cut short: raise max_tokens in its options")
    if not text or stop in ("content_filter", "refusal"):
        raise _Refused("it gave no reply")
    return str(text)


class Models:
    """`read` makes the answer of a reply, or raises `ValueError`. Answers are kept in `cache`, for a resume too."""

    def __init__(
        self, models: Sequence[EndpointSettings], http: httpx.AsyncClient, read: Callable[[str], str], cache: Path
    ) -> None:
        self._endpoints, self._read, self._cache = [_Endpoint(each, http) for each in models], read, cache
        self._who = [(each.name, each.api, each.options) for each in models]
        self._asking: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._answers: dict[str, str] = {}
        for line in cache.read_bytes().splitlines() if cache.exists() else ():
            with suppress(ValueError, TypeError):  # a kill may have cut one short
                key, answer = json.loads(line)
                self._answers[key] = read(str(answer))

    async def ask(self, system: str, text: str) -> str:
        """Raises `Unanswered`, with each model's cause."""
        key = hashlib.sha256(json.dumps([self._who, system, text]).encode()).hexdigest()[:32]
        async with self._asking.setdefault(key, asyncio.Lock()):
            if key not in self._answers:
                self._answers[key] = await self._first(system, text)
                with self._cache.open("a") as file:
                    file.write(f"\n{json.dumps([key, self._answers[key]])}")
        return self._answers[key]

    async def _first(self, system: str, text: str) -> str:
        causes = []
        for endpoint in self._endpoints:
            try:
                return self._read(await endpoint.ask(system, text))
            except (Unanswered, ValueError) as error:
                causes.append(f"{endpoint.settings.name}: {error}")
        raise Unanswered("; ".join(causes))
