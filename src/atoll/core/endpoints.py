"""Ask models outside the run, such as a judge, over OpenAI's or Anthropic's API, with retries and a cache."""

import asyncio
import hashlib
import json
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self
from weakref import WeakValueDictionary

import httpx
from pydantic import Field, JsonValue, field_validator, model_validator

from atoll.core.backoff import back_off
from atoll.core.credentials import redact_variables
from atoll.core.downloads import TooLarge, read_limited
from atoll.core.errors import describe
from atoll.core.settings import Free, Settings, Unscored, Variable, refuse_credentials

PROVIDERS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
BACKOFF = 0.5  # seconds before the first retry
MAX_WAIT = 120.0  # an endpoint that asks for a longer wait is skipped until then
DOWN_SECONDS = 30.0  # how long an endpoint that is down is skipped, so that it does not cost each call its retries
MAX_BYTES = 2**20  # in a response
DAY_SECONDS = 86_400
# These come with a 429, like a rate limit, but waiting does not fix them.
OUT_OF_CREDIT = re.compile("insufficient_quota|credit_balance_exhausted|spend_limit")
# How OpenAI, Anthropic, vLLM, SGLang and llama.cpp say that a prompt does not fit.
TOO_LONG = re.compile("context[ _](length|size|window)|maximum model length|prompt is too long", re.IGNORECASE)


class EndpointSettings(Settings):
    name: str = Field(min_length=1)
    """The model's name at its endpoint."""
    api: Literal["openai", "anthropic"] = "openai"
    """The API that the endpoint speaks: OpenAI's Chat Completions, or Anthropic's Messages."""
    url: Free[str | None] = None
    """The base URL, as the API's own client takes it. By default, the provider's."""
    key_variable: Free[Unscored[Variable | None]] = None
    """The environment variable that holds the key. Without `url`, `OPENAI_API_KEY` or `ANTHROPIC_API_KEY`."""
    timeout: Free[Unscored[float]] = Field(default=60.0, gt=0, le=3600)
    """Seconds that one request may take."""
    retries: Free[Unscored[int]] = Field(default=2, ge=0, le=10)
    """Further tries after a rate limit, a server's error or a timeout."""
    concurrency: Free[Unscored[int]] = Field(default=8, ge=1)
    """The most requests that may be in flight at once."""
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
        """The name of the key's variable. A provider's key is not sent to another URL unless the recipe names it."""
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


class Refused(Unanswered):
    """The endpoint is up, and would do the same again with this request."""


class TooLong(Refused):
    """The request does not fit the model's context."""


class _Busy(Unanswered):
    """Another try may work."""


class RateLimited(_Busy):
    """The endpoint is up, and takes no more requests for now."""


class Answer(NamedTuple):
    text: str  # without the model's reasoning
    model: str  # the name that the endpoint gave, which may say more exactly which model it is


def http_client() -> httpx.AsyncClient:
    """Return a client with no limits of its own, since each endpoint's settings have those."""
    return httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None))


class Endpoint:
    """One model at one URL."""

    def __init__(self, settings: EndpointSettings, http: httpx.AsyncClient) -> None:
        self.settings = settings
        self._http = http
        self._slots = asyncio.Semaphore(settings.concurrency)
        self._rate_limited_until = 0.0  # a rate limit delays every call, and not only the one that met it
        self._down_until = 0.0
        self._last_error = ""

    @property
    def _is_down(self) -> bool:
        return time.monotonic() < self._down_until

    @property
    def _seconds_to_wait(self) -> float:
        return self._rate_limited_until - time.monotonic()

    async def ask(self, system: str, text: str, usage: Counter[str], may_rest: bool = True, **fields: Any) -> Answer:
        """Ask one question, as `post` does. `fields` are added to the request."""
        body = _question(self.settings.api, system, text) | fields
        response = await self.post(body, usage, may_rest)
        reply = _parse_reply(self.settings.api, response)
        return Answer(self._redacted(reply), self._redacted(str(response.get("model") or self.settings.name))[:200])

    async def post(self, body: dict[str, Any], usage: Counter[str], may_rest: bool = True) -> dict[str, Any]:
        """Send a request, with retries, and return the response's JSON. Raises `Unanswered`.

        Each try is counted in `usage`, as `calls`, `prompt_tokens` and `completion_tokens`. If every try fails, the
        endpoint is skipped for a while. Turn `may_rest` off if this one request could be the cause of that.
        """
        attempts = self.settings.retries + 1
        async with self._slots:
            for attempt in range(1, attempts + 1):
                while not self._is_down and self._seconds_to_wait > 0:
                    await asyncio.sleep(min(self._seconds_to_wait, 1.0))
                if self._is_down:
                    break
                try:
                    return await self._request(body, usage)
                except Refused:
                    raise
                except Unanswered as error:
                    self._last_error = str(error)
                    wait_is_too_long = self._seconds_to_wait > MAX_WAIT
                    if not isinstance(error, _Busy) or attempt == attempts or wait_is_too_long:
                        if may_rest or wait_is_too_long:
                            self._down_until = max(time.monotonic() + DOWN_SECONDS, self._rate_limited_until)
                        raise
                await back_off(attempt, BACKOFF)
        raise Unanswered(self._last_error)

    async def _request(self, body: dict[str, Any], usage: Counter[str]) -> dict[str, Any]:
        settings = self.settings
        if problem := settings.key_problem:
            raise Unanswered(problem)
        url, headers = _address(settings)
        # This escapes all but ASCII, since httpx's own encoding fails on a lone surrogate.
        request = json.dumps(body | {"model": settings.name} | settings.options)
        usage["calls"] += 1
        try:
            async with (
                asyncio.timeout(settings.timeout),
                self._http.stream("POST", url, headers=headers, content=request) as response,
            ):
                data = await read_limited(response.aiter_bytes(), MAX_BYTES)
        except TooLarge:
            raise Refused("its response is over 1 MB") from None
        except TimeoutError:
            raise _Busy(f"no reply in {settings.timeout:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, OverflowError, ExceptionGroup) as error:
            raise _Busy(describe(error)) from None
        content = data.decode(errors="replace")
        if not response.is_success:
            self._raise_for_status(response, self._redacted(content))
        try:
            parsed: dict[str, Any] = json.loads(content)
            usage.update(tokens_used(parsed))
        except (ValueError, AttributeError, RecursionError):
            raise wrong_format(settings.api) from None
        return parsed

    def _raise_for_status(self, response: httpx.Response, content: str) -> None:
        status = response.status_code
        cause = f"HTTP {status}: {' '.join(content.split())[:200]}"
        if status in (400, 413, 422):
            raise TooLong(cause) if TOO_LONG.search(content) else Refused(cause)
        is_temporary = status in (408, 409, 429) or status >= 500
        if not is_temporary or response.headers.get("x-should-retry") == "false" or OUT_OF_CREDIT.search(content):
            raise Unanswered(cause)
        self._rate_limited_until = max(self._rate_limited_until, time.monotonic() + retry_after(response.headers))
        raise RateLimited(cause) if status == 429 else _Busy(cause)

    def _redacted(self, text: str) -> str:
        return redact_variables(text, [self.settings.variable]) if self.settings.variable else text


def _address(settings: EndpointSettings) -> tuple[str, dict[str, str]]:
    """Return the URL and the headers of a request."""
    base_url = (settings.url or PROVIDERS[settings.api]).rstrip("/")
    headers = {"content-type": "application/json"}
    if settings.api == "openai":
        if settings.key:
            headers["authorization"] = f"Bearer {settings.key}"
        return f"{base_url}/chat/completions", headers
    headers["anthropic-version"] = "2023-06-01"
    if settings.key:
        headers["x-api-key"] = settings.key
    return f"{base_url.removesuffix('/v1')}/v1/messages", headers


def _question(api: str, system: str, text: str) -> dict[str, Any]:
    question = {"role": "user", "content": text}
    if api == "openai":  # its reasoning models refuse `max_tokens` and `temperature`
        return {"messages": [{"role": "system", "content": system}, question]}
    return {"system": system, "messages": [question], "max_tokens": 2048}


def tokens_used(response: dict[str, Any]) -> dict[str, int]:
    """Return the `prompt_tokens` and `completion_tokens` of a response in either API, as far as it gives them."""
    usage = response.get("usage") or {}
    counts = {
        "prompt_tokens": usage.get("prompt_tokens", usage.get("input_tokens")),
        "completion_tokens": usage.get("completion_tokens", usage.get("output_tokens")),
    }
    return {name: count for name, count in counts.items() if isinstance(count, int) and count >= 0}


def wrong_format(api: str) -> Refused:
    return Refused(f"its response is not in the format of api = {api!r}")


def retry_after(headers: httpx.Headers) -> float:
    """Return the seconds that a response asks its client to wait, up to a day."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        value = headers.get(name, "")
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
            return min(float(value) / per_second, DAY_SECONDS)
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(headers.get("retry-after", ""))
        return min(max(0.0, date.timestamp() - time.time()), DAY_SECONDS)
    return 0.0


def _parse_reply(api: str, body: dict[str, Any]) -> str:
    """Return the text of the model's reply, without its reasoning."""
    try:
        if api == "openai":
            choice = body["choices"][0]
            text = choice["message"]["content"]
            stop = choice.get("finish_reason")
        else:
            text = "".join(block["text"] for block in body["content"] if block["type"] == "text")
            stop = body.get("stop_reason")
        text = (text or "").rpartition("</think>")[2].strip()
    except (LookupError, TypeError, AttributeError):
        raise wrong_format(api) from None
    if stop in ("length", "max_tokens", "model_context_window_exceeded"):
        raise Refused("its reply was cut short: raise max_tokens in its options")
    if not text or stop in ("content_filter", "refusal"):
        raise Refused("it gave no reply")
    return str(text)


class Models:
    """Models in order of preference. Each is asked only if those before it gave no answer that can be used.

    `read` turns a reply into an answer, or raises `ValueError`. Answers are kept in the file `cache`, so that no
    question is asked twice, even after a resume.
    """

    def __init__(
        self, models: Sequence[EndpointSettings], http: httpx.AsyncClient, read: Callable[[str], str], cache: Path
    ) -> None:
        self._endpoints = [Endpoint(model, http) for model in models]
        self._read = read
        self._cache = cache
        self._identity = [(model.name, model.api, model.options) for model in models]
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._answers: dict[str, str] = {}
        for line in cache.read_bytes().splitlines() if cache.exists() else ():
            with suppress(ValueError, TypeError):  # a kill may have cut one short
                key, answer = json.loads(line)
                self._answers[key] = read(str(answer))

    async def ask(self, system: str, text: str) -> str:
        """Return the first answer that can be used. Raises `Unanswered`, with each model's cause."""
        key = hashlib.sha256(json.dumps([self._identity, system, text]).encode()).hexdigest()[:32]
        async with self._locks.setdefault(key, asyncio.Lock()):
            if key not in self._answers:
                self._answers[key] = await self._first_answer(system, text)
                with self._cache.open("a") as file:
                    file.write(f"\n{json.dumps([key, self._answers[key]])}")
        return self._answers[key]

    async def _first_answer(self, system: str, text: str) -> str:
        causes = []
        for endpoint in self._endpoints:
            try:
                answer = await endpoint.ask(system, text, Counter())
                return self._read(answer.text)
            except (Unanswered, ValueError) as error:
                causes.append(f"{endpoint.settings.name}: {error}")
        raise Unanswered("; ".join(causes))
