import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.gateway.parse import Call, split_calls, split_reasoning
from tests.support.chats import BASH

LS = Call("bash", {"command": "ls"})
TEXT = st.lists(st.sampled_from([*"ab \"'\\{}[],:\n<é", "</tool_call>", "<tool_call>{"]), max_size=8).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.just(1.5e-7) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=5,
)
ARGUMENTS = st.dictionaries(st.sampled_from(["command", "a", "b"]), VALUES)


def read(body):
    (call,) = split_calls(f"<tool_call>{body}</tool_call>", [BASH])[1]
    return call


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "bash", "arguments": {"command": "ls",},}',
        "{'name': 'bash', 'arguments': {'command': 'ls'}}",
        '{name: "bash", arguments: {command: "ls"}}',
        '{"name": "bash" "arguments": {"command": "ls"}}',
        '{"name": "bash", "arguments": {"command": "ls"}',
        '{"name": "bash", "arguments": {"command": "ls"}}}',
        '{"name": "bash", "arguments": "{\\"command\\": \\"ls\\"}"}',
        '{"type": "function", "function": {"name": "bash", "parameters": {"command": "ls"}}}',
        '```json\n{"name": "bash", "arguments": {"command": "ls"}}\n```',
        '<function=bash>{"command": "ls"}</function>',
    ],
)
def test_a_clear_meaning_is_repaired(body):
    assert read(body) == LS


def test_raw_newlines_and_backslashes_survive_a_repair():
    call = read('{"name": "bash", "arguments": {"command": "cd a\ngrep \\d+\\.txt b\n"}}')
    assert call.arguments == {"command": "cd a\ngrep \\d+\\.txt b\n"}


@pytest.mark.parametrize(
    "body",
    [
        "",
        "null",
        "[1]",
        "run ls please",
        '{"name": "bash", "arguments": null}',
        '{"name": "bash", "command": "ls"}',
        '{"arguments": {"command": "ls"}}',
        '{"name": "bash", "arguments": {"command": "rm -r /tmp/a',
        '{"name": "bash", "arguments": {"command": "ls"',
        '{"name": "bash", "arguments": {"command": }}',
        '{"name": "bash", "arguments": {"command": "echo "hi" > a"}}',
        '{"name": "bash", "arguments": {"n": NaN}}',
        '{"name": "bash", "arguments": {"n": 1e999}}',
        '{"name": "\\ud800", "arguments": {}}',
        '{"name": "bash", "arguments": {"a": ' + "[" * 5000 + "]" * 5000 + "}}",
        "<function=bash>\n<parameter=command>\nrm -r /tmp/a",
        "<function=bash>\n<parameter=command>\nls\n</function>",
        "<function=bash>\n<parameter=command>\nls\n<parameter=n>\n1\n</parameter>\n</function>",
        """{"name": "bash", "arguments": {"command": "echo }""",
        "bash<arg_key>command</arg_key><arg_value>rm -r /tmp/a",
    ],
    ids=lambda body: ascii(body[:50]),
)
def test_an_unclear_meaning_is_an_error(body):
    call = read(body)
    assert call.error and call.arguments == {} and call.name.isascii()


@given(ARGUMENTS, st.sampled_from(["tool_call", "function_call"]))
def test_any_arguments_come_through(arguments, tag):
    call = f"<{tag}>\n{json.dumps({'name': 'bash', 'arguments': arguments})}\n</{tag}>"
    assert split_calls(f"First.\n{call}\n{call}", [BASH]) == ("First.", [Call("bash", arguments)] * 2)


@given(
    ARGUMENTS, st.sampled_from([repr, lambda call: json.dumps(call)[:-1], lambda call: json.dumps(call)[:-1] + ",}"])
)
def test_a_repair_changes_no_value(arguments, damage):
    text = damage({"name": "bash", "arguments": arguments})
    if "tool_call>" not in text:
        assert read(text) == Call("bash", arguments)


@given(ARGUMENTS)
def test_a_call_cut_anywhere_never_runs_with_other_arguments(arguments):
    whole = json.dumps({"name": "bash", "arguments": arguments})
    for length in range(len(whole)):
        for ending in ("", "</tool_call>"):
            calls = split_calls(f"<tool_call>{whole[:length]}{ending}", [BASH])[1]
            assert calls and all(call.error or call.arguments == arguments for call in calls)
        assert all(call.error for call in split_calls(f"<tool_call>{whole[:length]}", [BASH], cut=True)[1])


def test_tagged_arguments_take_their_types_from_the_schema():
    types = {"s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"}, "o": {"type": "object"}}
    types["u"] = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    tool = {"function": {"name": "t", "parameters": {"properties": types}}}
    given = {"s": " 7\n", "n": "7", "b": "True", "o": '{"a": [1]}', "u": "8"}
    qwen = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in given.items())
    glm = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in given.items())
    text = f"<tool_call>\n<function=t>\n{qwen}</function>\n</tool_call><tool_call>t{glm}</tool_call>"
    assert split_calls(text, [tool])[1] == [Call("t", {"s": " 7\n", "n": 7, "b": True, "o": {"a": [1]}, "u": "8"})] * 2


def test_bare_json_is_a_call_only_where_the_template_writes_calls_so():
    text = '{"name": "bash", "parameters": {"command": "ls"}}'
    assert split_calls(text, [BASH], bare=True) == split_calls(f"<|python_tag|>{text}", [BASH], bare=True) == ("", [LS])
    assert split_calls(text, [BASH]) == (text, [])
    for answer in ('{"total": 3}', '{"name": "Ada", "born": 1815}'):
        assert split_calls(answer, [BASH], bare=True) == (answer, [])


def test_reasoning():
    assert (
        split_reasoning("<think>\nwhy\n</think>\n\nso", False)
        == split_reasoning("why</think>so", True)
        == ("why", "so")
    )
    assert split_reasoning("cut off", True) == ("cut off", "")
    assert split_reasoning(" no </think> here", False) == ("", " no </think> here")
