"""Whatever reaches one of our parsers is read, or refused with a cause. `make fuzz` tries many more examples."""

import json
import tomllib
from contextlib import suppress
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from atoll import recipes
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.config.tables import all_keys
from atoll.core.errors import UserError
from atoll.gateway.parse import split_calls
from atoll.gateway.server import App
from atoll.islands import codec, syncer, wire
from atoll.islands.settings import IslandSettings
from atoll.store import checkpoints
from atoll.store.events import EventLog
from tests.support.chats import BASH, FAMILIES, SCHEMA, recorded
from tests.support.fuzz import JSON, SCALARS, spliced, spoiled

CALLS = sorted({family.call % "ls -l" for family in FAMILIES.values()})
SYNTAX = [*"{}[]\"'\\:,<>\n", "", "1e999", "NaN", "\\ud800", "[" * 300, "9" * 5000, "True", "```", "<tool_call>"]
SYNTAX += ["</tool_call>", "<function=", "<parameter=a>", "</parameter>", "<arg_key>", "</arg_value>"]
BYTES = st.binary(max_size=4) | st.sampled_from([each.encode() for each in SYNTAX])


@given(
    st.sampled_from(CALLS).flatmap(lambda call: spliced(call, st.sampled_from(SYNTAX) | st.text(max_size=3))),
    spoiled(SCHEMA),
    st.booleans(),
)
def test_a_tool_call_is_json_or_says_what_is_wrong(text, schema, bare):
    tool = {"type": "function", "function": {"name": "bash", "parameters": schema}}
    for call in split_calls(text, [tool], bare=bare)[1]:
        assert isinstance(call.name, str) and isinstance(call.arguments, dict) and not (call.error and call.arguments)
        json.dumps(call.arguments, allow_nan=False, ensure_ascii=False).encode()


TEXT, ARGUMENTS = [{"type": "text", "text": "go"}], '{"command": "ls"}'
REQUESTS = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "system", "content": "be brief"},
            {"role": "user", "content": TEXT},
            {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "bash", "arguments": ARGUMENTS}}]},
            {"role": "tool", "tool_call_id": "a", "content": "done"},
        ],
        "tools": [BASH],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [BASH]}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
        "stop": ["zz"],
        "max_tokens": 300,
        "stream_options": {"include_usage": True},
    },
    "/v1/messages": {
        "system": TEXT,
        "messages": [
            {"role": "user", "content": "go"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "hm"},
                    {"type": "tool_use", "id": "a", "name": "bash", "input": {"command": "ls"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": TEXT}]},
        ],
        "tools": [{"name": "bash", "input_schema": SCHEMA, "strict": True, "input_examples": [{"command": "ls"}]}],
        "tool_choice": {"type": "tool", "name": "bash", "disable_parallel_tool_use": True},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "max_tokens": 300,
    },
    "/v1/responses": {
        "instructions": "be brief",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "go"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
            {"type": "function_call", "call_id": "a", "name": "bash", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "a", "output": "done"},
        ],
        "tools": [{"type": "function", **BASH["function"]}, {"type": "namespace", "name": "n", "tools": []}],
        "tool_choice": {"type": "function", "name": "bash"},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
    },
}
IMAGES = [
    {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    {"type": "input_image", "image_url": "data:,"},
]


async def ask(family, route, body):
    policy, _, _ = recorded(family, lambda _: FAMILIES[family].calls("ls"), context=100_000)
    client = SimpleNamespace(may_fetch=False, open=lambda _: (policy._recorder, policy._turn_sampler.sample))
    transport = httpx.ASGITransport(App(lambda _: client, 1))
    return await transport.handle_async_request(httpx.Request("POST", f"http://gateway{route}", content=body))


@pytest.mark.parametrize("route", REQUESTS)
async def test_the_requests_that_are_spoiled_below_are_good(route):
    assert (await ask("qwen3", route, json.dumps(REQUESTS[route]))).status_code == 200


@pytest.mark.parametrize("route", REQUESTS)
@given(data=st.data(), family=st.sampled_from(["qwen3", "qwen3_8", "llama3_1", "glm5", "smollm2"]))
async def test_a_request_is_answered_or_is_the_senders_fault(route, data, family):
    junk = JSON | st.sampled_from(IMAGES).flatmap(spoiled)
    body = data.draw(spoiled(REQUESTS[route], junk)) | {"stream": data.draw(st.booleans())}
    response = await ask(family, route, json.dumps(body))
    assert response.status_code in (200, 400), await response.aread()


def loads_or_is_refused(path, words=()):
    """What loads is written to the run folder and to the event log, and must load again from there."""
    try:
        recipe = load(path, parse_overrides(words))
    except UserError:
        return
    assert tomllib.loads(recipe.toml().encode().decode()) == json.loads(json.dumps(recipe.resolved(), allow_nan=False))


TOML = [*"[]{}\"'=.,#\n\\", "", "\0", "\\u0000", "inf", "nan", "9" * 5000, "1979-05-27", "a." * 2000, "[" * 2000]


@given(st.data(), st.sampled_from(recipes.names()))
def test_a_spoiled_recipe_file(tmp_path_factory, data, name):
    path = tmp_path_factory.getbasetemp() / "spoiled.toml"
    junk = st.binary(max_size=2) | st.sampled_from([each.encode() for each in TOML])
    path.write_bytes(data.draw(spliced(recipes.path(name).read_bytes(), junk)))
    loads_or_is_refused(path)


KEYS = st.sampled_from(sorted({key for key, _ in all_keys()}))
VALUES = st.sampled_from(["nan", "{a=nan}", "{a=1979-05-27}", "[{}]", "[[]]", "{a={b=[1]}}", "\udcff", "~\0", "a.py:b"])


@given(
    st.sampled_from(recipes.names()),
    st.dictionaries(KEYS | st.builds("{}.{}".format, KEYS, SCALARS), VALUES | SCALARS, min_size=1, max_size=2),
)
@example("quickstart", {"envs.0.system": "a\r\nb"})
@example("quickstart", {"cloud.resources.a": "nan"})
@example("quickstart", {"envs." + "9" * 5000: 1})
def test_any_overrides_of_any_recipe(name, overrides):
    loads_or_is_refused(name, [f"{key}={value}" for key, value in overrides.items()])


EVENTS = [{"type": "step", "step": 1}, {"type": "checkpoint", "step": 1}, {"type": "rollback", "step": 0}]


@given(st.data())
def test_a_damaged_event_log_is_refused_or_differs_in_its_last_line_alone(tmp_path_factory, data):
    event_log = EventLog(tmp_path_factory.mktemp("event_log") / "events.jsonl")
    lines = [json.dumps(event_log.append(event["type"], step=event["step"], time=0)) + "\n" for event in EVENTS]
    with suppress(UserError):
        read = EventLog(event_log.path, data.draw(spliced("".join(lines).encode(), BYTES)))
        assert read.events[:-1] == event_log.events[: len(read.events[:-1])] and len(read.live()) <= len(read.events)


@given(spoiled([{"keyed": True, "prev": "", **event} for event in EVENTS]))
def test_an_event_log_that_cannot_be_checked_is_still_read_with_care(tmp_path_factory, events):
    with suppress(UserError):
        event_log = EventLog(
            tmp_path_factory.getbasetemp() / "none", "".join(json.dumps(e) + "\n" for e in events).encode()
        )
        assert all(isinstance(event["type"], str) for event in event_log.live())


@given(st.data())
def test_a_checkpoint_with_a_damaged_state_is_not_used(tmp_path_factory, data):
    saver = checkpoints.Checkpoints(tmp_path_factory.mktemp("saved"), checkpoints.CheckpointSettings(), 0, 0)
    saver.save(7, {"tasks": {"cursors": [14], "pending": [[13, 0]]}}, lambda draft: (draft / "weights").touch())
    good, _ = checkpoints.latest(saver.folder)
    file = good.path / "state.json"
    spoiled_json = spoiled(json.loads(file.read_bytes())).map(json.dumps)
    file.write_bytes(data.draw(spliced(file.read_bytes(), BYTES) | spoiled_json.map(str.encode)))
    found, _ = checkpoints.latest(saver.folder)
    assert not found or (found.step, found.state["tasks"]) == (7, good.state["tasks"])


@pytest.mark.parametrize("transport", ["fp32", "int4"])
@given(data=st.data(), verb=st.sampled_from(["join", "beat", "push", "wait", "pull", "finish", "leave"]))
def test_a_message_to_the_syncer_is_answered_or_refused(tmp_path_factory, transport, data, verb):
    settings = IslandSettings(count=1, transport=transport)
    served = syncer.Syncer(tmp_path_factory.mktemp("syncer"), settings, lambda _: None)
    served._changed.wait_for = served._changed.wait = lambda *_: None
    who = {"island": 0, "session": "a", "identity": settings.agreed(), "sizes": {"actor-0": 256}}
    served.answer({"verb": "join", **who}, {})
    fields = {"verb": verb, **who, "fragment": "actor-0", "step": 1, "round": 0, "weight": 1}
    arrays = codec.encode(np.ones(256, np.float32), transport)
    spoiled_fields = spoiled(fields).map(lambda each: wire.pack(each, arrays))
    with suppress(wire.Refused):
        wire.pack(*served.answer(*wire.unpack(data.draw(spoiled_fields | spliced(wire.pack(fields, arrays), BYTES)))))
    served.work()
    assert syncer.Syncer(served.folder, settings, lambda _: None).state.sizes == served.state.sizes
