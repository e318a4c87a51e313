"""The `[hosted]` table, and the client that stands in for a sampler."""

import asyncio
from collections import Counter
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import httpx
from pydantic import Field, model_validator

from atoll.core.endpoints import (
    Endpoint,
    EndpointSettings,
    RateLimited,
    Refused,
    TooLong,
    Unanswered,
    tokens_used,
    wrong_format,
)
from atoll.core.errors import EpisodeFailure, LimitReached
from atoll.core.records import Message, Split
from atoll.core.sampling import Completion, Request, Sampler

CHARACTERS_PER_TOKEN = 4  # a guess, for when the server gives no count
SET_BY_RECIPE = ("temperature", "top_p", "top_k", "max_tokens", "max_completion_tokens")
SET_BY_AGENT = ("tools", "tool_choice", "response_format", "stop", "n")


class HostedSettings(EndpointSettings):
    api: Literal["openai"] = "openai"
    """The API that the endpoint speaks, which is OpenAI's Chat Completions."""
    timeout: float = Field(default=600.0, gt=0, le=3600)
    """Seconds that one request may take."""
    retries: int = Field(default=6, ge=0, le=10)
    """Further tries after a rate limit, a server's error or a timeout."""
    split: Split = "eval"
    """`eval` runs the held-out tasks. `train` runs the training tasks, whose successes can then be fine-tuned on."""
    max_tasks: int | None = Field(default=None, ge=1)
    """Run only this many of the tasks, chosen at random. By default, all."""

    @model_validator(mode="after")
    def _options_leave_sampling_alone(self) -> Self:
        for key in self.options:
            if key in SET_BY_RECIPE:
                raise ValueError(f"options cannot set {key}: set it under [eval]")
            if key in SET_BY_AGENT:
                raise ValueError(f"options cannot set {key}, which is the agent's choice")
        return self


@dataclass(frozen=True)
class HostedRequest(Request):
    """It has no `prompt_ids`."""

    body: dict[str, Any] = field(default_factory=dict)  # the messages, the tools and the format of the reply


@dataclass(frozen=True)
class HostedCompletion(Completion):
    """It has no `ids`, `logprobs` or `versions`."""

    message: Message = field(default_factory=dict)  # as the server wrote it
    usage: dict[str, int] = field(default_factory=dict)  # `prompt_tokens` and `completion_tokens`

    @property
    def token_count(self) -> int:
        return self.usage["completion_tokens"]


class HostedModel:
    """A `Sampler` of `HostedRequest`s."""

    def __init__(self, settings: HostedSettings, http: httpx.AsyncClient) -> None:
        self.usage: Counter[str] = Counter()
        self.outage = asyncio.Future[str]()  # its result is the cause, once the server is found to be down
        self._endpoint = Endpoint(settings, http)
        self._length_field = "max_tokens"

    def lease(self, user: str) -> AbstractAsyncContextManager[Sampler]:
        return nullcontext(self)

    async def generate(self, request: Request) -> Completion:
        assert isinstance(request, HostedRequest)
        body = request.body | {"temperature": request.temperature}
        if request.top_p < 1:
            body["top_p"] = request.top_p
        if request.top_k:
            body["top_k"] = request.top_k
        try:
            return _completion(await self._post(body, request.max_tokens, may_rest=False))
        except TooLong as error:
            raise LimitReached("context", str(error)) from None
        except Unanswered as error:
            if isinstance(error, RateLimited) or not await self._answers(body):
                self._note_outage(str(error))
            raise EpisodeFailure("sampler", f"{self._endpoint.settings.name}: {error}") from None

    async def _post(self, body: dict[str, Any], max_tokens: int, may_rest: bool) -> dict[str, Any]:
        length_field = self._length_field
        try:
            return await self._endpoint.post(body | {length_field: max_tokens}, self.usage, may_rest)
        except Refused as error:
            # OpenAI's newer models take only the newer name, which some other servers would ignore in silence.
            if isinstance(error, TooLong) or length_field != "max_tokens" or "max_completion_tokens" not in str(error):
                raise
        self._length_field = "max_completion_tokens"
        return await self._post(body, max_tokens, may_rest)

    async def _answers(self, failed: dict[str, Any]) -> bool:
        """Tell whether the server answers a greeting. If so, only the request that `failed` is at fault."""
        sampling = {key: value for key, value in failed.items() if key in SET_BY_RECIPE}
        try:
            _completion(await self._post(sampling | {"messages": [{"role": "user", "content": "Hi"}]}, 16, True))
        except Unanswered:
            return False
        return True

    def _note_outage(self, cause: str) -> None:
        if not self.outage.done():
            self.outage.set_result(cause)


def _completion(response: dict[str, Any]) -> HostedCompletion:
    """Check the response's shape, so that what reads the message need not."""
    try:
        choice = response["choices"][0]
        message = {key: value for key, value in choice["message"].items() if value}
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
    except (LookupError, TypeError, AttributeError):
        raise wrong_format("openai") from None
    if not all(isinstance(name, str) for name in names) or choice.get("finish_reason") == "error":
        raise wrong_format("openai")
    usage = {"prompt_tokens": 0, "completion_tokens": len(str(message)) // CHARACTERS_PER_TOKEN} | tokens_used(response)
    finish: Literal["stop", "length"] = "length" if choice.get("finish_reason") == "length" else "stop"
    return HostedCompletion([], [], [], finish, message=message, usage=usage)
