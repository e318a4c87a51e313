"""What the three APIs have in common: the internal form of a request, and the base class that each implements."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from atoll.core.records import Message, Tool
from atoll.gateway.link import Refusal
from atoll.gateway.recorder import FullReply
from atoll.gateway.reply_format import ReplyFormat
from atoll.gateway.template import BadRequest
from atoll.gateway.wire.fields import Json, allow_only, get_field

_COMMON_FIELDS = {"model", "stream", "chat_template_kwargs"}
# These fields are accepted and ignored, since the recipe decides how to sample and how to reason.
_SET_BY_RECIPE = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("reasoning", "reasoning_effort", "thinking", "verbosity"),
}
# These are ignored too, since they are only labels, or hints about a provider's caches, queues and storage.
_PROVIDER_HINTS = {
    *("metadata", "client_metadata", "user", "safety_identifier", "user_profile_id", "workspace_id", "access_programs"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "diagnostics"),
    *("service_tier", "speed", "inference_geo", "prediction", "store", "storage_routing", "stream_options"),
}


@dataclass
class ChatRequest:
    """A model call, in the same form for every API."""

    messages: list[Message]
    tools: list[Tool]
    max_tokens: int | None
    stop: list[str] = field(default_factory=list)
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)


class Wire(ABC):
    """One request and its response, in one API's wire format.

    The constructor parses the body into `request`. It raises `BadRequest` for any field that it cannot honour.
    """

    id_prefix: ClassVar[str]
    supported_fields: ClassVar[set[str]]  # the fields of the body that `parse` handles
    neutral_values: ClassVar[Json]  # unsupported fields, each with the one value that asks for nothing and is accepted

    def __init__(self, body: Json) -> None:
        self.body = body
        self.id = self.id_prefix + secrets.token_hex(12)
        self.model = get_field(body, "model", str, "policy")
        self.stream = get_field(body, "stream", bool, False)
        self.template_options = get_field(body, "chat_template_kwargs", dict, {})
        unsupported = body.keys() - self.supported_fields - _COMMON_FIELDS - _SET_BY_RECIPE - _PROVIDER_HINTS
        for key in sorted(unsupported):
            allowed = [self.neutral_values[key]] if key in self.neutral_values else []
            allow_only(body, key, *allowed)
        allow_only(get_field(body, "prompt_cache_options", dict, {}), "prewarm", False)
        self.request = self.parse(body)
        if not self.request.messages:
            raise BadRequest("the request has no messages")

    @abstractmethod
    def parse(self, body: Json) -> ChatRequest: ...

    @abstractmethod
    def response(self, reply: FullReply) -> Json:
        """Return the body of a response that is not streamed."""

    @abstractmethod
    def events(self, reply: FullReply) -> Iterator[str]:
        """Yield the server-sent events of a streamed response."""

    @abstractmethod
    def keep_alive(self) -> str:
        """Return something to send that keeps a stream open while the reply is sampled."""

    def error_events(self, refusal: Refusal) -> str:
        """Report an error in a stream that has already begun."""
        return event(self.error(refusal))

    @staticmethod
    def error(refusal: Refusal) -> Json:
        """Return the body of an error response. By default it has OpenAI's shape."""
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        message = refusal.message
        if refusal.code == "context_length_exceeded":
            message = f"This model's maximum context length is exceeded: {message}"
        return {"error": {"message": message, "type": kind, "param": None, "code": refusal.code}}


def event(data: Json) -> str:
    """Format one server-sent event."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"
