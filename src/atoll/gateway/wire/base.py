"""The internal form of a request, what each wire format provides, and helpers to read JSON with clear errors."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from atoll.core.images import Content, is_image_block, location
from atoll.core.records import Message, Tool
from atoll.gateway.link import Refusal
from atoll.gateway.parse import load_json
from atoll.gateway.recorder import FullReply
from atoll.gateway.reply_format import ReplyFormat
from atoll.gateway.template import BadRequest

Json = dict[str, Any]
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
# The fields of a request that are taken and have no effect: the recipe decides how to sample and how to reason,
# and the rest are labels, or hints about a provider's caches, queues and storage.
_OVERRIDDEN = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("reasoning", "reasoning_effort", "thinking", "verbosity"),
}
_HINTS = {
    *("metadata", "client_metadata", "user", "safety_identifier", "user_profile_id", "workspace_id", "access_programs"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "diagnostics"),
    *("service_tier", "speed", "inference_geo", "prediction", "store", "storage_routing", "stream_options"),
}
_REQUIRED: Any = object()
_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


@dataclass
class Ask:
    messages: list[Message]
    tools: list[Tool]
    max_tokens: int | None
    stop: list[str] = field(default_factory=list)
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)


class Wire(ABC):
    """One request in one API's shapes. Making it reads the body into `ask`, or raises `BadRequest`."""

    prefix: ClassVar[str]  # of its ids
    fields: ClassVar[set[str]]  # those of the body that `read` takes
    idle: ClassVar[Json]  # the fields that cannot be honoured, each with the one value that asks for nothing
    ask: Ask

    def __init__(self, body: Json) -> None:
        self.body, self.id = body, self.prefix + secrets.token_hex(12)
        self.model, self.stream = take(body, "model", str, "policy"), take(body, "stream", bool, False)
        self.template_options = take(body, "chat_template_kwargs", dict, {})
        for key in sorted(
            body.keys() - self.fields - _OVERRIDDEN - _HINTS - {"model", "stream", "chat_template_kwargs"}
        ):
            only(body, key, *([self.idle[key]] if key in self.idle else []))
        only(take(body, "prompt_cache_options", dict, {}), "prewarm", False)
        self.ask = self.read(body)
        if not self.ask.messages:
            raise BadRequest("the request has no messages")

    @abstractmethod
    def read(self, body: Json) -> Ask: ...

    @abstractmethod
    def whole(self, reply: FullReply) -> Json: ...

    @abstractmethod
    def events(self, reply: FullReply) -> Iterator[str]: ...

    @abstractmethod
    def waiting(self) -> str:
        """What keeps a stream open while the reply is sampled."""

    def failed(self, refusal: Refusal) -> str:
        """An error in a stream that has begun."""
        return event(self.error(refusal))

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind, message = "server_error" if refusal.status >= 500 else "invalid_request_error", refusal.message
        if refusal.code == "context_length_exceeded":
            message = f"This model's maximum context length is exceeded: {message}"
        return {"error": {"message": message, "type": kind, "param": None, "code": refusal.code}}


def event(data: Json) -> str:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def take(where: Json, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
    """`where[key]`, which must be of `kind`, a type or a tuple of them. Null is the same as absent."""
    value, kinds = where.get(key), kind if isinstance(kind, tuple) else (kind,)
    if type(value) in kinds:
        return value
    if value is None and default is not _REQUIRED:
        return default
    raise BadRequest(f"{key!r} must be {' or '.join(_NAMES[kind] for kind in kinds)}")


def objects(where: Json, key: str, default: Any = _REQUIRED) -> list[Json]:
    values = take(where, key, list, default)
    if not all(isinstance(value, dict) for value in values):
        raise BadRequest(f"{key!r} must be a list of objects")
    return values


def only(where: Json, key: str, *allowed: Any) -> None:
    """Refuse an option that cannot be honoured, unless it is absent or asks for nothing."""
    if where.get(key) not in (None, *allowed):
        choices = f": it can be {' or '.join(json.dumps(value) for value in allowed)}" if allowed else ""
        raise BadRequest(f"{key!r:.80} = {json.dumps(where[key])[:80]} is not supported{choices}")


def text(where: Json, key: str) -> str:
    """Content that is a string, or a list of text parts."""
    if isinstance(content := take(where, key, (str, list), ""), str):
        return content
    return "\n".join(part_text(part) for part in objects(where, key))


def content(where: Json, key: str) -> Content:
    """Content that may hold images too."""
    return given if isinstance(given := take(where, key, (str, list), ""), str) else joined(objects(where, key))


def joined(parts: list[Json]) -> Content:
    """An image's block holds its URL, until `read_images` has read that."""
    if not any(map(is_image_block, parts)):
        return "\n".join(map(part_text, parts))
    for image in filter(is_image_block, parts):
        if image.get("file_id") or not location(image):
            raise BadRequest("an image needs a URL or base64 data, and no 'file_id': no files are stored here")
        only(take(image, "transformations", dict, {}), "oversized_image", "downsize")
    return [
        {"type": "image", "image": location(part)}
        if is_image_block(part)
        else {"type": "text", "text": part_text(part)}
        for part in parts
    ]


def prefixed(prefix: str, given: Content) -> Content:
    return prefix + given if isinstance(given, str) else [{"type": "text", "text": prefix.rstrip()}, *given]


def part_text(part: Json) -> str:
    if part.get("type") == "refusal":
        return take(part, "refusal", str)
    if part.get("type") not in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
        raise BadRequest(f"content of type {part.get('type')!r} is not supported here")
    return take(part, "text", str)


def role(message: Json, *others: str) -> str:
    if (name := take(message, "role", str)) not in ("system", "developer", "user", "assistant", *others):
        raise BadRequest(f"the role {name!r} is not supported")
    return "system" if name == "developer" else name


def direct(item: Json) -> None:
    """Refuse a call or a result in a history that belongs to one of a provider's own ways to run tools."""
    only(item, "caller", {"type": "direct"})
    only(item, "async", False)
    only(item, "toolset_name")


def call(id: str, name: str, arguments: str | Json) -> Json:
    try:
        value = load_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise BadRequest(f"the arguments of the call {id!r} are not a JSON object")
    return {"id": id, "type": "function", "function": {"name": name, "arguments": value}}


def limit(body: Json, *keys: str) -> int | None:
    given = [value for key in keys if (value := take(body, key, int, None)) is not None]
    if given and min(given) < 1:
        raise BadRequest(f"{keys[0]!r} must be at least 1")
    return min(given, default=None)


def stops(body: Json, key: str) -> list[str]:
    given = take(body, key, (str, list), [])
    given = [given] if isinstance(given, str) else given
    if len(given) > MAX_STOPS or not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_CHARACTERS for s in given):
        raise BadRequest(f"{key!r} must be at most {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters")
    return given
