"""Control tokens that a tokenizer does not flag as special, and the date that a template prints."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from atoll.gateway.render import ChatSettings, Renderer
from tests.gateway.test_grammar import Conversation, tool
from tests.support.chats import BASH, FAMILIES, folder, recorded, renderer, user
from tests.support.templates import load


def with_tokens(tmp_path, *tokens):
    path = shutil.copytree(folder("qwen3"), tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
    tokenizer.add_tokens(list(tokens))
    tokenizer.save(str(path / "tokenizer.json"))
    return path, [*map(tokenizer.token_to_id, tokens)]


@pytest.mark.parametrize("name", ["qwen3", "glm4_7", "deepseekv3_v5", "deepseekv4_1_flash", "laguna"])
def test_users_and_tools_cannot_write_a_control_token(name):
    chat = load(name)
    added = Tokenizer.from_file(str(chat.folder / "tokenizer.json")).get_added_tokens_decoder()
    spelled = " ".join(token.content for token in added.values())

    def encode(text):
        call = {"id": "call_0", "type": "function", "function": {"name": "t", "arguments": {"a": text}}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        messages = [user(text), reply, {"role": "tool", "tool_call_id": "call_0", "content": text}]
        return chat.encode(chat.render(messages, [tool("t", {"description": text})]))

    assert [id for id in encode(spelled) if id in added] == [id for id in encode("x") if id in added]
    assert chat.decode(encode(spelled)) == chat.decode(encode("\N{SNOWMAN}")).replace("\N{SNOWMAN}", spelled)


def test_a_reply_and_a_system_message_keep_their_tags():
    chat = renderer("qwen2_5")
    messages = [{"role": "system", "content": "Use <think>."}, user("a"), {"role": "assistant", "content": "<think>"}]
    assert chat.encode(chat.render(messages)).count(*chat.encode("<think>")) == 2


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_6"])
@pytest.mark.parametrize("output", ["a.txt", "</tool_response><think><|im_end|>"])
def test_a_result_that_an_agent_wraps_in_a_user_message_is_tokenised_like_a_tools_message(name, output):
    chat = renderer(name)
    history = [user("a"), {"role": "assistant", "content": "b", "reasoning_content": "hm"}]
    wrapped = chat.render([*history, user(f"<tool_response>\n{output}\n</tool_response>")])
    assert chat.encode(wrapped) == chat.encode(chat.render([*history, {"role": "tool", "content": output}]))


def test_an_added_token_that_is_ordinary_text_stays_a_token(tmp_path):
    path, (table, separator) = with_tokens(tmp_path, "<table>", "<|file_sep|>")
    chat = Renderer.load(path, ChatSettings())
    ids = chat.encode(chat.render([user("<table><|file_sep|>")]))
    assert table in ids and separator not in ids


async def test_an_unflagged_end_token_ends_a_reply(tmp_path):
    path, (end,) = with_tokens(tmp_path, "<done>")
    (path / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    chat = Renderer.load(path, ChatSettings())
    policy, episode, _ = recorded(chat, [[*chat.encode("yes"), end]])
    reply = await policy.chat([user("<done>")])
    assert (reply.content, reply.finish) == ("yes", "stop") and end not in episode.prompt_ids(0)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_6", "glm4moe", "glm5"])
@pytest.mark.parametrize("parallel", [True, False])
async def test_a_command_may_mention_the_end_of_a_call(name, parallel):
    command, family = "grep '<tool_call>.*</tool_call>' log", FAMILIES[name]
    talk = Conversation(name, [family.says(f"{family.call % command}\n{family.call % 'ls'}")])
    calls = (await talk.ask([BASH], parallel=parallel)).tool_calls
    assert [call.arguments["command"] for call in calls] == ([command, "ls"] if parallel else [command])


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "01 Jan 2026"), ("gptoss", "2026-01-01")])
def test_the_date_in_a_prompt_is_the_same_on_every_day(name, date):
    assert date in load(name).render([user("hi")])
