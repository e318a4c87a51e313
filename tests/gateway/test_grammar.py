"""Grammars under each family's real template. A random walk over the allowed tokens stands for a random model."""

import json
import random
import time

import jsonschema
import numpy as np
import pytest

from atoll.core.records import Episode
from atoll.core.sampling import Completion
from atoll.core.vocabulary import vocabulary_of
from atoll.gateway.recorder import Recorder
from atoll.gateway.reply_format import ReplyFormat
from atoll.gateway.template import BadRequest
from atoll.gateway.turn_sampler import TurnSampler
from tests.support.chats import BASH, FAMILIES, budget, extends, renderer, result, user
from tests.support.scripted import ScriptedSampler

ORDER = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]{2}\\d$"},
        "note": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 4}, {"type": "null"}]},
        "count": {"type": "integer", "minimum": 1, "maximum": 20},
        "size": {"$ref": "#/$defs/size"},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 2},
        "gift": {"type": "boolean", "description": "It's </optional>."},
    },
    "required": ["code", "note", "count", "size", "lines"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "string", "enum": ["small", "größer", "7"]}},
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}


def tool(name, schema):
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}


TOOLS = [tool("order", ORDER), tool("order_nothing", NOTHING)]


class RandomSampler:
    """It takes any allowed token, but likes tags, so that free text soon ends."""

    def __init__(self, chat):
        self.vocabulary = vocabulary_of(chat.folder)

    async def generate(self, request):
        rng, matcher, ids = random.Random(request.seed), self.vocabulary.matcher(request.grammar), []
        while not ids or ids[-1] not in request.stop_ids:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            tags = [id for id in self.vocabulary.tags.values() if id in allowed]
            ids.append(rng.choice(tags if tags and rng.random() < 0.2 else allowed))
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        return Completion(ids, [0.0] * len(ids), [(0, len(ids))], "stop")


class Conversation:
    def __init__(self, name, script=None, **limits):
        chat = renderer(name) if isinstance(name, str) else name
        self.sampler = RandomSampler(chat) if script is None else ScriptedSampler(chat, script)
        self.episode, self.recorder = Episode("e", "t", "g"), Recorder(chat)
        self.turn_sampler = TurnSampler(chat, self.sampler, self.episode, budget(**limits))

    async def ask(self, tools=(), stop=(), history=(), **demand):
        messages = [user("hi"), *history]
        return await self.recorder.chat(
            self.turn_sampler.sample, messages, tools, "act", None, stop, 0, ReplyFormat(**demand)
        )


async def allows(name, text, tools=(BASH,), **demand):
    """Whether the grammar lets the model say `text`, in the tokens that its tokenizer gives."""
    talk = Conversation(name, [text])
    await talk.ask(tools, **demand)
    matcher = vocabulary_of(renderer(name).folder).matcher(talk.sampler.requests[0].grammar)
    return matcher.consume_tokens(talk.sampler.completions[0].ids)


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_random_model_makes_the_required_calls(name):
    talk, called = Conversation(name), set()
    for _ in range(25):
        reply = await talk.ask(TOOLS, must_call=True)
        assert reply.tool_calls and not reply.content, talk.episode.turns[-1].text
        for call in reply.tool_calls:
            assert not call.error, talk.episode.turns[-1].text
            jsonschema.validate(call.arguments, {"order": ORDER, "order_nothing": NOTHING}[call.name])
            called.add(call.name)
    assert called == {"order", "order_nothing"}
    for _ in range(8):
        reply = await talk.ask(TOOLS, must_call=True, allowed=("order",), parallel=False)
        assert [call.name for call in reply.tool_calls] == ["order"]


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_random_model_fits_the_schema_or_calls_a_tool(name):
    talk, kinds = Conversation(name), set()
    for _ in range(8):
        jsonschema.validate(json.loads((await talk.ask(schema=ORDER)).content), ORDER)
    for _ in range(30):
        reply = await talk.ask([tool("buy", NOTHING)], schema=ORDER)
        kinds.add(bool(reply.tool_calls))
        if reply.tool_calls:
            assert {(call.name, call.error) for call in reply.tool_calls} == {("buy", None)}
        else:
            jsonschema.validate(json.loads(reply.content), ORDER)
    assert kinds == {False, True}


@pytest.mark.parametrize("name", FAMILIES)
async def test_what_a_family_says_of_its_own_accord_is_allowed_only_if_it_meets_the_demand(name):
    family = FAMILIES[name]
    call, words = family.calls("ls <a> | wc"), family.says("Hello, {you} <b>.")
    assert await allows(name, call, must_call=True)
    assert not await allows(name, words, must_call=True)
    assert await allows(name, call, strict=("bash",))
    assert await allows(name, words, strict=("bash",))
    assert not await allows(name, call.replace("command", "other"), strict=("bash",))
    assert not await allows(name, call, [BASH, *TOOLS], allowed=("order",))
    assert not await allows(name, call, allowed=())
    assert await allows(name, family.says('{"a": [1, {"b":null}]}'), (), schema={"type": "object"})
    assert not await allows(name, family.says("[1]"), (), schema={"type": "object"})
    assert not await allows(name, family.says('{"a":   1}'), (), schema={"type": "object"})


async def test_a_strict_tool_cannot_be_called_by_spelling_out_its_tag():
    chat = renderer("qwen2_5")
    spelled = [*chat.encode("Sure. <tool"), *chat.encode("_call>")]
    assert await allows("qwen2_5", spelled[:-1], strict=("bash",))
    assert not await allows("qwen2_5", spelled, strict=("bash",))


async def test_reasoning_that_the_template_has_turned_off_stays_off():
    talk = Conversation(renderer("qwen3", enable_thinking=False))
    for _ in range(10):
        await talk.ask(schema=NOTHING)
    assert {turn.text for turn in talk.episode.turns} == {"{}"}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4_7"])
async def test_references_and_old_drafts(name):
    # Followed naively, these would make 2 ** 12 alternatives.
    chain = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(12)} | {"d12": {"enum": ["x", 1]}}
    inner = {"type": "object", "properties": {"a": {"$ref": "#/$defs/d0"}}, "required": ["a"]}
    inner["additionalProperties"] = False
    old = inner | {"$defs": chain, "$schema": "http://json-schema.org/draft-04/schema#"}
    for schema in (old, {"$ref": "#/$defs/inner", "$defs": chain | {"inner": inner}}):
        talk = Conversation(name)
        replies = [await talk.ask([tool("t", schema)], must_call=True, strict=("t",)) for _ in range(12)]
        assert {call.arguments["a"] for reply in replies for call in reply.tool_calls} == {"x", 1}
        assert len(talk.episode.turns[0].grammar) < 3000


async def test_too_many_schemas_are_refused():
    with pytest.raises(BadRequest, match="300,000 characters in all"):
        await Conversation("qwen3").ask([tool(f"t{n}", ORDER) for n in range(1000)], must_call=True)


def deep(levels):
    return {"type": "array", "items": deep(levels - 1)} if levels else {"type": "null"}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6"])
@pytest.mark.parametrize(
    "schema, cause",
    [
        (deep(70), "nested more than 64"),
        ({"enum": [str(n) for n in range(30_000)]}, "more than 100,000 characters"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"type": "string", "pattern": "(?=a)"}, "regex"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": 7}, "type"),
    ],
)
async def test_a_schema_that_cannot_be_followed_is_refused_at_once_unless_its_tool_is_not_strict(name, schema, cause):
    talk = Conversation(name, [FAMILIES[name].says("hello")], context=10**6)
    tools = [tool("odd", {"type": "object", "properties": {"x": schema}, "required": ["x"]})]
    started = time.process_time()
    with pytest.raises(BadRequest, match=f"schema of the reply.*{cause}"):
        await talk.ask(schema=schema)
    with pytest.raises(BadRequest, match=f"strict tool 'odd'.*{cause}"):
        await talk.ask(tools, strict=("odd",))
    assert time.process_time() - started < 2 and not talk.episode.turns
    await talk.ask(tools, must_call=True)
    assert talk.episode.turns[0].grammar


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4_7", "smollm2"])
async def test_one_call_at_most_needs_no_grammar_and_the_next_turn_extends_it(name):
    family = FAMILIES[name]
    twice = family.says(family.call % "ls" + "\n" + family.call % "rm", "not </tool_call> yet")
    talk = Conversation(name, [twice, family.says("done")])
    reply = await talk.ask([BASH], parallel=False)
    assert [call.arguments for call in reply.tool_calls] == [{"command": "ls"}] and reply.stop is None
    await talk.ask([BASH], history=[reply.message, result(reply.tool_calls[0], "ok")])
    first, second = talk.sampler.requests
    assert (first.grammar, second.grammar, second.stops) == (None, None, None) and extends(talk.episode, 1)
    assert talk.episode.turns[1].new_ids[0] in first.stop_ids


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4moe"])
@pytest.mark.parametrize("stop", ["Observation:", "\n"])
async def test_a_stop_string_does_not_apply_inside_reasoning(name, stop):
    said = FAMILIES[name].says(f"Action: ls{stop} made up", "I wait for an Observation:\nthen go on")
    talk = Conversation(name, [said, FAMILIES[name].says("done")])
    reply = await talk.ask(stop=[stop])
    assert (reply.content, reply.stop) == ("Action: ls", stop) and reply.reasoning.endswith("then go on")
    await talk.ask(history=[reply.message, user("Observation: a.txt")])
    assert talk.episode.prompt_ids(1) == talk.sampler.requests[1].prompt_ids
    assert "Action: ls<|" in renderer(name).decode(talk.episode.prompt_ids(1))


@pytest.mark.parametrize(
    "name, arguments, demand, answer",
    [
        ("final_answer", {"answer": "Paris"}, {}, "Paris"),
        ("final_answer", {"answer": 42}, {"must_call": True}, "42"),
        ("final_result", {"response": [1, 2]}, {}, "[1, 2]"),
        ("final_result_City", {"city": "Zürich"}, {}, '{"city": "Zürich"}'),
        ("City", {"city": "Rome"}, {"must_call": True}, '{"city": "Rome"}'),
        ("search", {"answer": "Rome"}, {}, "Here."),
    ],
)
async def test_an_answer_that_is_given_as_a_call(name, arguments, demand, answer):
    call = json.dumps({"name": name, "arguments": arguments})
    talk = Conversation("qwen2_5", [f"Here.\n<tool_call>\n{call}\n</tool_call>"])
    await talk.ask([tool(name, {})], **demand)
    assert talk.turn_sampler.answer == answer


async def test_a_required_call_is_no_answer_if_the_agent_was_stopped_after_it():
    talk = Conversation("qwen2_5", [FAMILIES["qwen2_5"].calls("ls")], max_turns=1)
    reply = await talk.ask([BASH], must_call=True)
    with pytest.raises(Exception, match="turns"):
        await talk.ask([BASH], history=[reply.message, result(reply.tool_calls[0], "ok")], must_call=True)
    assert talk.turn_sampler.answer == ""


async def test_a_final_call_that_the_agent_never_gets_is_not_the_answer():
    final = '<tool_call>\n{"name": "final_answer", "arguments": {"answer": "4"}}\n</tool_call>'
    talk = Conversation("qwen3", [f'{final}\n<tool_call>\n{{"name": '])
    await talk.ask([tool("final_answer", {})])
    assert talk.turn_sampler.answer == ""
