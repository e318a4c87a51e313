"""Every chat template that trl ships: what it writes for a reply is read back as that reply."""
# ruff: noqa: RUF001

import re
import time

import jsonschema
import pytest

from atoll.core.errors import UserError
from atoll.core.vocabulary import vocabulary_of
from atoll.gateway.render import ChatSettings, Renderer
from atoll.gateway.template import Template
from tests.gateway.test_grammar import ORDER, TOOLS, Conversation, tool
from tests.support.chats import BASH, extends, recorded, result, user
from tests.support.templates import NAMES, load

THINK = "<think>", "</think>"
# The first pattern that matches a template's name gives the marks of its reasoning, and a part of its calls.
EXPECTED = {
    "deepseekv3_v[34]": (None, "<｜tool▁sep｜>"),
    "deepseekv4": (THINK, "｜DSML｜"),
    "deepseek": (THINK, "<｜tool▁sep｜>"),
    "gemma4|diffusion_gemma": (("<|channel>thought\n", "\n<channel|>"), "call:run{"),
    "glm": (THINK, "<arg_key>"),
    "gptoss": (("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"), "to=functions.run"),
    "inkling": (("<|content_thinking|>", "<|end_message|><|message_model|>"), "<|content_invoke_tool_json|>"),
    "laguna": (THINK, "<arg_key>"),
    "lfm2_2_5": (THINK, "[run("),
    "lfm2_v2": (None, "[run("),
    "lfm2_v3": (THINK, "<tool_call>"),
    "llama3_[12](_training)?$": (None, '"parameters"'),
    "mistral_(large|medium)": (("[THINK]", "[/THINK]"), "[TOOL_CALLS]run[ARGS]"),
    "muse": ((" to=self<|message|>", "<|eom|><|start|>assistant"), "<atem:invoke"),
    "nemotron|qwen3_[568]": (THINK, "<function=run>"),
    "olmo3_instruct": (None, "<function_calls>run("),
    "olmo3_think|qwen3(_thinking_2507|_v2|_instruct_2507_v2)?(_training)?$": (THINK, "<tool_call>"),
    "qwen3_coder": (None, "<function=run>"),
    "": (None, "<tool_call>"),
}
NEEDS_IMAGES = "idefics|llava|smolvlm(_training)?$"  # these take only a vision model's messages
OWN_FORMATS = [
    *("mistral_medium_3_5", "deepseekv3_v4", "deepseekv3_v5", "deepseekv4_1_flash", "gptoss", "gemma4"),
    *("lfm2_2_5_v4", "olmo3_instruct", "muse_glimmer", "inkling"),
]
TYPES = {"command": {"type": "string"}, "version": {"$ref": "#/$defs/version"}, "sizes": {"type": "array"}}
RUN = tool("run", {"type": "object", "properties": TYPES, "$defs": {"version": {"enum": ["3.10"], "type": "string"}}})
ARGUMENTS = {"command": "grep -c </tool_call> (a), {b}: é", "sizes": [1, 2.5], "version": "3.10"}
QUESTION = user("How many?")


def expected(name):
    return next(row for pattern, row in EXPECTED.items() if re.match(pattern, name))


def calling(*arguments):
    functions = [{"name": "run", "arguments": each} for each in arguments]
    calls = [{"id": f"call_{n}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def as_sampled(name, history, reply, thought):
    """The ids that the template writes for a reply. If it drops the reasoning, that is put in as a model writes it."""
    chat, marks = load(name), expected(name)[0]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "-"} for call in reply.get("tool_calls", ())]
    prompt = chat.render(history, [RUN])
    text = chat.render([*history, reply | ({"reasoning_content": thought} if marks else {}), *results], [RUN], False)
    start = next((n for n, (a, b) in enumerate(zip(prompt, text, strict=False)) if a != b), len(prompt))
    opened = marks and prompt.rstrip().endswith(marks[0].strip())
    if start < len(prompt) and marks and thought and thought in text:  # the template has rewritten the past
        start = text.index(thought) if opened else text.rindex(marks[0].strip())
    elif start < len(prompt) and opened:
        start = min(start, prompt.rindex(marks[0].strip()))
    text = text[start:]
    if marks and thought not in text:
        text = f"{'' if opened else marks[0]}{thought}{marks[1]}{text.split(marks[1], 1)[-1]}"
    ids = chat.encode(text)
    stop = next((index for index, id in enumerate(ids) if id in chat.stop_ids), None)
    return [*ids, chat.stop_ids[0]] if stop is None else ids[: stop + 1]


def marked(name):
    return pytest.param(name, marks=[] if name in [*OWN_FORMATS, "olmo3_think"] else [pytest.mark.slow])


@pytest.mark.parametrize("name", [marked(name) for name in NAMES])
async def test_a_conversation_is_read_back(name):
    if re.match(NEEDS_IMAGES, name):
        with pytest.raises(UserError, match="leaves out the user's message"):
            load(name)
        return
    chat, (marks, call_text) = load(name), expected(name)
    script = [as_sampled(name, [QUESTION], calling(ARGUMENTS), "Count them.")]
    assert call_text in chat.decode(script[0])
    policy, episode, sampler = recorded(chat, script, max_tokens=2000, context=20_000)
    first = await policy.chat([QUESTION], [RUN])
    assert (first.reasoning, first.content) == ("Count them." if marks else "", "")
    assert [(call.name, call.arguments, call.error) for call in first.tool_calls] == [("run", ARGUMENTS, None)]

    history = [QUESTION, first.message, result(first.tool_calls[0], "1234")]
    sampler.script.append(as_sampled(name, history, {"role": "assistant", "content": "Many."}, "That is it."))
    second = await policy.chat(history, [RUN])
    assert (second.reasoning, second.content.strip(), second.tool_calls) == (
        "That is it." if marks else "",
        "Many.",
        [],
    )
    seen = chat.decode(episode.prompt_ids(1))
    assert "1234" in seen and seen.count(ARGUMENTS["command"]) == 1
    if not marks or "Count them." in chat.render(history, [RUN]):
        assert extends(episode, 1)


@pytest.mark.parametrize("name", OWN_FORMATS)
async def test_a_result_extends_the_sampled_call(name):
    chat = load(name)
    reasoning = "" if name == "deepseekv3_v5" else "Count them."  # this one's prompt turns reasoning off
    policy, episode, _ = recorded(chat, [as_sampled(name, [QUESTION], calling(ARGUMENTS), reasoning), "ok"])
    reply = await policy.chat([QUESTION], [RUN])
    history = [QUESTION, reply.message, result(reply.tool_calls[0], "1234")]
    await policy.chat(history, [RUN])
    assert extends(episode, 1)
    assert episode.prompt_ids(1) == chat.encode(chat.render(history, [RUN]))


@pytest.mark.parametrize("name", [name for name in OWN_FORMATS if name != "gptoss"])
async def test_parallel_calls_are_read_or_end_with_the_first(name):
    both = [ARGUMENTS, {"command": "ls"}]
    talk = Conversation(load(name), [as_sampled(name, [QUESTION], calling(*both), "hm")] * 2, max_tokens=2000)
    assert [call.arguments for call in (await talk.ask([RUN])).tool_calls] == both
    assert [call.arguments for call in (await talk.ask([RUN], parallel=False)).tool_calls] == both[:1]


@pytest.mark.parametrize("name", OWN_FORMATS)
def test_a_call_cut_anywhere_never_runs_with_other_arguments(name):
    chat = load(name)
    text = chat.decode(as_sampled(name, [QUESTION], calling(ARGUMENTS), "")[:-1])
    for length in range(len(text)):
        for cut in (False, True):
            calls = chat.parse(text[:length], [RUN], False, cut)[2]
            assert all(call.error or call.arguments == ARGUMENTS for call in calls), text[:length]
    assert chat.parse(text[: text.index("3.10")], [RUN], False, True)[2][0].error.endswith("the token limit")


@pytest.mark.parametrize("name", OWN_FORMATS)
async def test_the_model_is_told_of_a_broken_call(name):
    chat = load(name)
    good = as_sampled(name, [QUESTION], calling(ARGUMENTS), "hm")
    talk = Conversation(chat, [chat.decode(good).partition("3.10")[0], good], max_tokens=2000)
    reply = await talk.recorder.chat(talk.turn_sampler.sample, [QUESTION], [RUN], "act", None, retries=1)
    assert reply.tool_calls[0].arguments == ARGUMENTS
    assert "the tool call cannot be read" in chat.decode(talk.episode.prompt_ids(1))


@pytest.mark.parametrize("name", OWN_FORMATS)
def test_text_beside_a_call_stays_in_the_history(name):
    reply = calling(ARGUMENTS) | {"content": "Let me see.", "reasoning_content": "hm"}
    text = load(name).render([QUESTION, reply, {"role": "tool", "tool_call_id": "call_0", "content": "1234"}], [RUN])
    assert text.index("Let me see.") < text.index("grep -c") < text.index("1234")


@pytest.mark.parametrize("name", OWN_FORMATS)
async def test_a_grammar_gives_calls_in_the_models_own_format(name):
    talk = Conversation(load(name))
    optional = tool("optional", {**ORDER, "required": []})
    for _ in range(6):
        tools = [*TOOLS, optional]
        reply = await talk.ask(tools, must_call=True, strict=("order", "optional"))
        assert reply.tool_calls and not reply.content
        assert load(name).template.call_format.marker in talk.episode.turns[-1].text
        for call in reply.tool_calls:
            assert not call.error
            schema = next(each["function"]["parameters"] for each in tools if each["function"]["name"] == call.name)
            jsonschema.validate(call.arguments, schema)
    assert (await talk.ask(schema={"const": 7})).content.strip() == "7"


@pytest.mark.parametrize("name", OWN_FORMATS)
async def test_a_grammar_allows_what_the_template_writes(name):
    chat, thought = load(name), "" if name == "deepseekv3_v5" else "hm"
    for reply in (calling({"command": "ls -l", "version": "3.10"}), {"role": "assistant", "content": "Many."}):
        ids = as_sampled(name, [user("hi")], reply, thought)
        talk = Conversation(chat, [ids])
        await talk.ask([RUN], strict=("run",))
        assert vocabulary_of(chat.folder).matcher(talk.sampler.requests[0].grammar).consume_tokens(ids), chat.decode(
            ids
        )


@pytest.mark.parametrize("name", ["olmo3_think", "mistral_medium_3_5", "gemma4", "muse_glimmer", "inkling"])
async def test_reasoning_is_kept_on_request(name):
    chat = Renderer.load(load(name).folder, ChatSettings(keep_reasoning=True, options=load(name).settings.options))
    answer = as_sampled(name, [QUESTION], {"role": "assistant", "content": "Many."}, "Count them.")
    policy, episode, _ = recorded(chat, [answer, answer])
    await policy.chat([QUESTION, (await policy.chat([QUESTION])).message, user("Sure?")])
    assert extends(episode, 1) and "Sure?" in chat.decode(episode.turns[1].new_ids)


@pytest.mark.parametrize("name", ["gptoss", "mistral_medium_3_5", "gemma4", "muse_glimmer", "inkling"])
async def test_a_stop_string_does_not_apply_inside_reasoning(name):
    answer = as_sampled(name, [user("hi")], {"role": "assistant", "content": "One. Stop: two"}, "Stop: no")
    reply = await Conversation(load(name), [answer]).ask(stop=["Stop:"])
    assert (reply.reasoning, reply.content.strip(), reply.stop) == ("Stop: no", "One.", "Stop:")


def test_keeping_reasoning_is_refused_where_it_cannot_work():
    with pytest.raises(UserError, match="ends past replies another way"):
        Renderer.load(load("gptoss").folder, ChatSettings(keep_reasoning=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*OWN_FORMATS, "qwen3_coder", "glm5"])
def test_a_reply_that_repeats_itself_is_read_quickly(name):
    chat = load(name)
    text = chat.decode(as_sampled(name, [QUESTION], calling({"command": "ls"}), "")[:-1]).rpartition("</think>")[2]
    for length in range(1, len(text), 7):
        for reply in (text[:length] * 1000, text[:length] + " " * 50_000, "a" * 50_000 + text[:length]):
            start = time.process_time()
            chat.parse(reply, [RUN], False, True)
            assert time.process_time() - start < 0.5, reply[:200]


async def test_a_call_that_is_only_thought_about_is_not_run():
    thought = 'Perhaps <tool_call>{"name": "bash", "arguments": {"command": "ls"}}</tool_call>, so 5.'
    policy, _, _ = recorded(load("olmo3_think"), [f"{thought}</think>It is 4."])
    reply = await policy.chat([QUESTION], [BASH])
    assert (reply.reasoning, reply.content, reply.tool_calls) == (thought, "It is 4.", [])


def test_gpt_oss_may_name_the_tool_after_the_channel():
    text = (
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
        "<|channel|>commentary<|message|>Let me see.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.bash <|constrain|>json<|message|>{"command": "ls"}'
    )
    reasoning, content, (call,) = load("gptoss").parse(text, [BASH], False, False)
    assert (reasoning, content, call.name, call.arguments) == ("hm", "Let me see.", "bash", {"command": "ls"})


def test_a_distilled_model_without_the_tokens_for_calls_gets_tagged_ones():
    template = Template(load("deepseek_r1_distill").source, {"bos_token": ""})
    assert "<tool_call>" in template.render([QUESTION], [BASH])
    assert "<tool_call>" not in load("deepseekv3").render([QUESTION], [BASH])


def test_unknown_marks_of_reasoning_are_found_or_refused():
    source = "{% for m in messages %}{% if m.reasoning_content %}OPEN{{ m.reasoning_content }}</plan>{% endif %}"
    source += "{{ m.content }}{% endfor %}"
    marks = Template(source.replace("OPEN", "<plan>"), {}).reasoning_format
    assert (marks.opening, marks.closing) == ("<plan>", "</plan>")
    with pytest.raises(ValueError, match="reasoning cannot be told from the answer"):
        Template(source.replace("OPEN", "Plan: "), {})


def template_with_calls(opening, head, argument, tail, closing=""):
    """A template that shows tools, and writes each call from these parts."""
    arguments = f"{{% for key, value in call.function.arguments.items() %}}{argument}{{% endfor %}}"
    calls = f"{{% for call in m.tool_calls %}}{head}{arguments}{tail}{{% endfor %}}"
    reply = f"{{% if m.tool_calls %}}{opening}{calls}{closing}{{% endif %}}"
    source = f"{{{{ tools | tojson }}}}{{% for m in messages %}}{{{{ m.content }}}}{reply}<eos>{{% endfor %}}"
    return (
        source.replace("NAME", "{{ call.function.name }}").replace("VALUE", "{{ value }}").replace("KEY", "{{ key }}")
    )


@pytest.mark.parametrize(
    ("outer", "prefix", "attribute"),
    [
        ("｜DSML｜function_calls", "｜DSML｜", ' string="true"'),
        ("｜DSML｜tool_calls", "｜DSML｜", ' string="true"'),
        ("minimax:tool_call", "", ""),
    ],
)
def test_formats_of_which_trl_has_no_template(outer, prefix, attribute):
    argument = f'<{prefix}parameter name="KEY"{attribute}>VALUE</{prefix}parameter>'
    head, tail = f'<{prefix}invoke name="NAME">', f"</{prefix}invoke>"
    template = Template(template_with_calls(f"<{outer}>", head, argument, tail, f"</{outer}>"), {})
    assert template.native_tools and template.call_format.opening == f"<{outer}>\n"


def test_tools_are_refused_under_a_format_that_cannot_be_read():
    needs_short_id = "{% if call.id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
    template = Template(template_with_calls("", needs_short_id + "CALL NAME WITH ", "KEY IS VALUE", "."), {})
    assert "How many?" in template.render([QUESTION])
    with pytest.raises(ValueError, match=r"cannot read: .*CALL probe WITH key IS"):
        template.render([QUESTION], [BASH])
