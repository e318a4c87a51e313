"""Messages in any order, under templates that want the user and the assistant to take turns."""

import json
from itertools import product

import pytest
from tokenizers import Tokenizer

from atoll.gateway.render import ChatSettings, Renderer
from atoll.gateway.template import Template
from tests.support.chats import BASH, JSON_CALL, TEMPLATES, extends, folder, recorded, renderer, result, user

ENDS = {"gemma": "<end_of_turn>", "gemma3": "<end_of_turn>", "mistral": "</s>", "mistral_v3": "</s>"}


@pytest.fixture(params=ENDS)
def chat(request, tmp_path):
    tokenizer = Tokenizer.from_file(str(folder("smollm2") / "tokenizer.json"))
    tokenizer.add_special_tokens(["<s>", "<start_of_turn>", ENDS[request.param]])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": ENDS[request.param]}))
    return Renderer.load(tmp_path, ChatSettings(template=str(TEMPLATES / f"{request.param}.jinja")))


@pytest.mark.parametrize("name", [*ENDS, "cohere2", "deepseek_r1_distill", "mistral_medium_3_5"])
def test_every_order_of_roles_is_shown_whole(name):
    template = Template((TEMPLATES / f"{name}.jinja").read_text(), {"bos_token": "<s>", "eos_token": "</s>"})
    for roles in product(["system", "user", "assistant", "tool"], repeat=4):
        text = template.render([{"role": role, "content": f"[{n}]"} for n, role in enumerate(roles)])
        assert all(f"[{n}]" in text for n in range(4)), roles


async def test_messages_in_a_row_extend_the_sampled_ids(chat):
    policy, episode, _ = recorded(chat, [JSON_CALL % "ls", "one", "two", "three"])
    messages = [user("Look."), user("Be quick.")]
    reply = await policy.chat(messages, [BASH])
    messages += [reply.message, result(reply.tool_calls[0], "a.txt"), user("And?"), user("Well?")]
    messages.append((await policy.chat(messages, [BASH])).message)
    messages += [(await policy.chat(messages, [BASH])).message, {"role": "assistant", "content": "added"}, user("So?")]
    await policy.chat(messages, [BASH])
    assert all(extends(episode, index) for index in (1, 2, 3))
    seen = chat.decode(episode.prompt_ids(3))
    assert "Look.\n\nBe quick." in seen and "And?\n\nWell?" in seen and "added" in seen


def test_a_template_that_takes_any_order_gets_the_messages_as_they_are():
    assert "a<|im_end|>\n<|im_start|>user\nb" in renderer("qwen3").render([user("a"), user("b")])
