"""The trained tokens are the sampled ones, whatever the template or the agent does with a history."""

import asyncio
import copy
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.gateway import recorder
from atoll.gateway.render import Renderer
from atoll.gateway.template import Template
from tests.support.chats import BASH, FAMILIES, JSON_CALL, extends, recorded, renderer, result, user


def assert_exact(episode, sampler):
    assert [episode.prompt_ids(index) for index in range(len(episode.turns))] == [
        r.prompt_ids for r in sampler.requests
    ]
    assert [turn.completion_ids for turn in episode.turns] == [completion.ids for completion in sampler.completions]


async def converse(policy, turns):
    messages = []
    for number in range(turns):
        messages.append(user(f"question {number}"))
        messages.append((await policy.chat(messages)).message)
    return messages


async def test_an_unusual_split_is_kept():
    chat = renderer("smollm2")
    spelled = [id for letter in "hello" for id in chat.encode(letter)]
    assert spelled != chat.encode("hello")
    policy, episode, sampler = recorded(chat, [[*spelled, *chat.stop_ids], "bye"])
    await converse(policy, 2)
    first, second = (request.prompt_ids for request in sampler.requests)
    assert second[: len(first) + 5] == first + spelled
    assert extends(episode, 1) and episode.turns[0].text == "hello"
    assert_exact(episode, sampler)


@pytest.mark.parametrize("name", FAMILIES)
async def test_two_calls_built_turn_by_turn_equal_one_rendering(name):
    family, chat = FAMILIES[name], renderer(name)
    policy, episode, sampler = recorded(chat, [family.calls("ls"), family.calls("pwd"), family.says("Done.")])
    messages = [{"role": "system", "content": "Work."}, user("Where are we?")]
    for command in ("ls", "pwd"):
        reply = await policy.chat(messages, [BASH])
        assert [(call.name, call.arguments) for call in reply.tool_calls] == [("bash", {"command": command})]
        assert (reply.content, reply.reasoning) == ("", "hm" if family.thought else "")
        messages += [reply.message, result(reply.tool_calls[0], f"output of {command}")]
    counted = policy.count(messages, [BASH])
    assert (await policy.chat(messages, [BASH])).prompt_tokens == counted
    assert extends(episode, 1) and extends(episode, 2) and policy.answer == "Done."
    assert chat.decode(episode.prompt_ids(2)) == chat.render(messages, [BASH])
    if name in ("smollm2", "qwen2_5", "qwen3", "glm5"):  # elsewhere a token may span the end of a prompt
        assert episode.prompt_ids(2) == chat.encode(chat.render(messages, [BASH]))
    assert_exact(episode, sampler)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_6", "glm4moe", "glm4_7", "glm5"])
@pytest.mark.parametrize("keep", [False, True])
async def test_dropped_reasoning_starts_a_branch_unless_it_is_kept(name, keep):
    chat = renderer(name, keep)
    policy, episode, sampler = recorded(chat, [FAMILIES[name].says(f"answer {n}", f"secret {n}") for n in range(3)])
    messages = await converse(policy, 3)
    last = chat.decode(episode.prompt_ids(2))
    assert [extends(episode, 1), extends(episode, 2), "secret 0" in last, "secret 1" in last] == [keep] * 4
    assert all(last.count(text) == 1 for text in ("answer 0", "answer 1", "question 1", "question 2"))
    assert keep or episode.prompt_ids(2) == chat.encode(chat.render(messages[:-1]))
    assert all(turn.used for turn in episode.turns)
    assert_exact(episode, sampler)


@pytest.mark.parametrize("name", ["qwen3_8", "glm5_3"])
async def test_a_template_that_keeps_reasoning_extends(name):
    policy, episode, _ = recorded(name, lambda _: FAMILIES[name].says("yes"))
    await converse(policy, 3)
    assert extends(episode, 1) and extends(episode, 2)


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
async def test_storage_is_linear(name):
    policy, episode, _ = recorded(name, lambda _: FAMILIES[name].says("an answer"))
    await converse(policy, 40)
    assert sum(len(turn.new_ids) for turn in episode.turns) < 1.5 * episode.turns[-1].length


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_late_turn_does_the_steps_of_an_early_one(name, monkeypatch):
    """The template's run is one step, however long the history."""
    counts = Counter()

    def count(owner, step):
        function = getattr(owner, step)
        monkeypatch.setattr(owner, step, lambda *arguments: counts.update([step]) or function(*arguments))

    policy, _, _ = recorded(name, lambda _: FAMILIES[name].says("an answer"))
    for owner, step in [(recorder, "_digest"), (Renderer, "escape"), (Renderer, "encode"), (Template, "render")]:
        count(owner, step)
    messages, steps = [], []
    for _ in range(30):
        messages.append(user("more"))
        messages.append(copy.deepcopy((await policy.chat(messages)).message))
        steps.append(counts.copy())
        counts.clear()
    assert steps[-1] == steps[3] and steps[-1]["render"] == 1


async def test_a_message_changed_in_place_is_read_again():
    chat, arguments = renderer("qwen3"), {"flag": 1}
    policy, episode, _ = recorded(chat, lambda _: "yes")
    call = {"id": "a", "function": {"name": "bash", "arguments": arguments}}
    messages = [user("go"), {"role": "assistant", "content": "", "tool_calls": [call]}, user("more")]
    await policy.chat(messages)
    arguments["flag"] = True  # which Python takes to be equal
    await policy.chat(messages)
    assert '{"flag": true}' in chat.decode(episode.prompt_ids(1))


async def test_a_reply_is_recognised_though_its_text_was_read_before_it_was_sampled():
    policy, episode, _ = recorded("smollm2", [later := asyncio.Future(), "end"])
    first = asyncio.create_task(policy.chat([user("go")]))
    await asyncio.sleep(0)
    messages = [user("go"), {"role": "assistant", "content": "yes"}, user("more")]
    policy.count(messages)
    later.set_result("yes")
    await first
    await policy.chat(messages)
    assert episode.turns[1].follows == 0


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "glm5_3"])
async def test_a_reply_cut_by_length_is_closed(name):
    chat = renderer(name)
    policy, episode, _ = recorded(chat, [FAMILIES[name].says("word " * 50), "ok"], max_tokens=12)
    await converse(policy, 2)
    closing = {
        "smollm2": "<|im_end|>\n<|im_start|>user",
        "llama3_1": "<|eot_id|><|start_",
        "glm5_3": "<|user|>question",
    }
    assert episode.turns[0].finish == "length" and extends(episode, 1)
    assert chat.decode(episode.turns[1].new_ids).startswith(closing[name])


async def test_llamas_own_ending_of_a_call_is_not_doubled():
    chat = renderer("llama3_1")
    policy, episode, _ = recorded(chat, ["<|python_tag|>" + FAMILIES["llama3_1"].calls("ls") + "<|eom_id|>", "ok"])
    reply = await policy.chat([user("go")], [BASH])
    await policy.chat([user("go"), reply.message, result(reply.tool_calls[0], "a")], [BASH])
    assert extends(episode, 1) and chat.decode(episode.turns[1].new_ids).startswith("<|start_header_id|>ipython")


async def test_a_message_after_an_unmarked_end_is_not_lost():
    chat = renderer("glm5_3")
    policy, episode, _ = recorded(chat, lambda _: "hm</think>yes")
    reply = await policy.chat([user("go")])
    await policy.chat([user("go"), reply.message, {"role": "system", "content": "a notice"}, user("more")])
    assert "<|system|>a notice<|user|>more" in chat.decode(episode.prompt_ids(1))


async def test_an_echo_is_recognised_through_an_agents_changes():
    call = '<tool_call>{"name":"bash","arguments":{"n":1.0,"command":"ls",}}</tool_call>'
    policy, episode, _ = recorded("qwen3", [f"<think>why</think>I will  look.\n\n{call}", "ok"])
    await policy.chat([user("go")], [BASH])
    function = {"name": "bash", "arguments": {"command": "ls", "n": 1}}
    echo = {"role": "assistant", "content": "I will look.\n", "tool_calls": [{"id": "mine", "function": function}]}
    await policy.chat([user("go"), echo, {"role": "tool", "tool_call_id": "mine", "content": "a"}], [BASH])
    assert extends(episode, 1)


async def test_a_rewrite_keeps_the_ids_before_it():
    chat = renderer("smollm2")
    spelled = [id for letter in "hello" for id in chat.encode(letter)]
    policy, episode, _ = recorded(chat, [[*spelled, *chat.stop_ids], "second", "third", "fourth"])
    messages = await converse(policy, 3)
    messages[3] = {"role": "assistant", "content": "edited"}
    await policy.chat([*messages, user("last")])
    kept = episode.prompt_ids(0) + episode.turns[0].completion_ids
    assert episode.prompt_ids(3)[: len(kept)] == kept and not extends(episode, 3)
    assert chat.decode(episode.prompt_ids(3)) == chat.render([*messages, user("last")])


async def test_new_tools_start_a_branch_even_when_reasoning_is_kept():
    chat = renderer("qwen3", True)
    policy, episode, _ = recorded(chat, lambda _: "yes")
    reply = await policy.chat([user("go")])
    await policy.chat([user("go"), reply.message, user("more")], [BASH])
    assert "Run a command." in chat.decode(episode.prompt_ids(1))


async def test_without_tools_a_reply_is_plain_text():
    text = " <think>a</think>" + JSON_CALL % "ls"
    reply = await recorded("smollm2", [text])[0].chat([user("go")])
    assert (reply.content, reply.reasoning, reply.tool_calls) == (text, "", [])


@pytest.mark.parametrize("name", ["smollm2", "qwen3_6", "llama3_1", "glm5_3"])
async def test_broken_calls_come_back_as_errors_and_the_ids_go_on(name):
    family = FAMILIES[name]
    broken = ['<tool_call>{"name": "bash", "arguments": {"command": "l', "<tool_call>null</tool_call>"]
    policy, episode, sampler = recorded(name, [*map(family.says, broken), family.calls("ls"), family.says("Done.")])
    messages, errors = [user("go")], []
    while (reply := await policy.chat(messages, [BASH])).tool_calls:
        errors += [bool(call.error) for call in reply.tool_calls]
        messages += [reply.message, *(result(call, call.error or "a") for call in reply.tool_calls)]
    assert errors == [True, True, False] and all(extends(episode, index) for index in (1, 2, 3))
    assert_exact(episode, sampler)


@given(
    st.sampled_from(["smollm2", "qwen3", "glm5_3"]), st.lists(st.tuples(st.sampled_from("acdet"), st.integers(0, 99)))
)
def test_the_model_always_sees_the_history_that_was_sent(name, moves):
    """Moves: ask, call a tool, drop the end, edit a message, and send it twice."""

    async def play():
        family, chat = FAMILIES[name], renderer(name)
        policy, episode, sampler = recorded(chat, [])
        messages = [user("start")]
        for number, (move, at) in enumerate(moves[:10]):
            if move == "d":
                del messages[at % len(messages) // 2 * 2 + 1 :]
            if move == "e":
                messages[at % len(messages)]["content"] = f"edit {number}"
            for again in range(2 if move == "t" else 1):
                thought = f"thought {number} {again}"
                sampler.script.append(family.calls("ls", thought) if move == "c" else family.says("same", thought))
                reply = await policy.chat(copy.deepcopy(messages), [BASH])
                assert chat.decode(sampler.requests[-1].prompt_ids) == chat.render(messages, [BASH])
            messages += [reply.message, result(reply.tool_calls[0], "a") if move == "c" else user("more")]
        assert_exact(episode, sampler)

    asyncio.run(play())
