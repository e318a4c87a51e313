"""Every field in the SDKs' request types is honoured, is refused by name, or is in the manual as having no effect."""

import re
from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin

import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from typing_extensions import get_type_hints, is_typeddict

from atoll.gateway.recorder import FullReply
from atoll.gateway.template import BadRequest
from atoll.gateway.wire.chat import Chat
from atoll.gateway.wire.messages import Messages
from atoll.gateway.wire.responses import Responses
from tests.support.chats import user

MANUAL = (Path(__file__).parents[2] / "docs/gateway.md").read_text()
NO_EFFECT = set(re.findall(r"`(\w+)`", MANUAL.partition("### Without effect")[2].partition("###")[0]))
REPLY = FullReply({}, "ok", "", [], "stop", 1, 1)
# Each string is the name of an offered tool and a call's arguments at once, and each object names one of the tools.
STRINGS = ['{"a": 1}', '{"b": 2}']
OBJECTS = [{"type": "function", "name": name, "function": {"name": name}} for name in STRINGS]
APIS = {
    Chat: (CompletionCreateParamsStreaming, {"messages": [user("hi")], "tools": OBJECTS}),
    Responses: (ResponseCreateParamsStreaming, {"input": "hi", "tools": OBJECTS}),
    Messages: (MessageCreateParamsStreaming, {"messages": [user("hi")], "tools": [{"name": n} for n in STRINGS]}),
}


def examples(kind):
    """Values of a type, each with the `TypedDict` that it holds, if any, and the depth of lists around that."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        hints, marked = get_type_hints(kind), get_type_hints(kind, include_extras=True)
        needed = [key for key in hints if "Required[" in str(marked[key])[:30] or key in ("type", "image_url")]
        return [({key: [] if key == "summary" else examples(hints[key])[0][0] for key in needed}, kind, 0)]
    if origin in (Union, UnionType):
        return [example for each in arguments if each is not NoneType for example in examples(each)]
    if origin is Literal:
        values = arguments
    elif kind is object or (origin and issubclass(origin, Mapping)):
        values = OBJECTS
    elif origin:
        return [([value], inner, depth + 1) for value, inner, depth in examples(arguments[0])]
    else:
        values = {str: STRINGS, bool: [True, False], int: [2, 3], float: [0.5], bytes: []}.get(kind, [])
    return [(value, None, 0) for value in values]


def outcome(api, body):
    """All that the gateway makes of a request, or its refusal."""
    if api is Messages:  # or a reply at the end would be refused as a prefill
        body = body | {"messages": [*body["messages"], user("go on")]}
    try:
        wire = api(body)
    except BadRequest as refusal:
        return refusal
    return repr((wire.request, wire.model, wire.stream, len(list(wire.events(REPLY)))))


def undecided(api, kind, least, place, path):
    """The fields of `kind` that have no decision. `least` is a value of it, and `place` puts one in a request."""
    for key, hint in get_type_hints(kind).items():
        values = examples(hint)
        if key in ("type", "role") and len(values) == 1:
            continue  # a tag, such as the `type` of a block
        results = [outcome(api, place(least | {key: value})) for value, _, _ in values]
        accepted = {outcome(api, place(least)), *(result for result in results if isinstance(result, str))}
        for (value, inner, depth), result in zip(values, results, strict=True):
            held = value[0] if depth else value
            if isinstance(result, BadRequest):
                tags = [held[tag] for tag in ("type", "role") if tag in held] if inner else []
                if not any(name in str(result) for name in (key, *tags)):
                    yield f"{path}{key} is refused as: {result}"
            elif inner and (key not in NO_EFFECT or len(accepted) > 1):

                def put(new, key=key, depth=depth):
                    return place(least | {key: [new] if depth else new})

                yield from undecided(api, inner, held, put, f"{path}{key}:{inner.__name__}.")
        silent = len(accepted) == 1 and all(isinstance(result, str) for result in results)
        # An object that is always there, or that may be empty, says nothing by itself. Its fields were judged above.
        container = all(inner and (key in least or not value) for value, inner, _ in values)
        if silent and not container and key not in NO_EFFECT:
            yield f"{path}{key} is dropped in silence"


@pytest.mark.parametrize("api", APIS)
def test_every_field_has_a_decision(api):
    kind, least = APIS[api]
    assert list(undecided(api, kind, least, dict, "")) == []


def test_the_walk_finds_a_nested_field_that_is_dropped(monkeypatch):
    monkeypatch.setattr("atoll.gateway.wire.messages.with_prefix", lambda _, content: content)
    kind, least = APIS[Messages]
    (found,) = undecided(Messages, kind, least, dict, "")
    assert found.endswith("ToolResultBlockParam.is_error is dropped in silence")
