import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.core.errors import UserError
from atoll.gateway.render import ChatSettings, Renderer
from atoll.gateway.template import TODAY
from tests.support.chats import BASH, FAMILIES, TEMPLATES, folder, renderer, user

CALL = {"id": "call_1", "type": "function", "function": {"name": "bash", "arguments": {"command": "echo 'é' <a>"}}}
PLAIN = [
    {"role": "system", "content": "Be brief."},
    user(" 12  3\n"),
    {"role": "assistant", "content": "6"},
    user("ok"),
]
CALLING = [
    *PLAIN,
    {"role": "assistant", "content": "Look.", "reasoning_content": "why", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "é <a>"},
]


@pytest.mark.parametrize("name", FAMILIES)
def test_rendering_equals_transformers(name):
    from transformers import PreTrainedTokenizerFast

    ours, theirs = renderer(name), PreTrainedTokenizerFast.from_pretrained(folder(name))
    today = {"date_string": TODAY.strftime("%d %b %Y")} if name == "llama3_2" else {}
    assert ours.native_tools == FAMILIES[name].native
    for messages, tools in [(PLAIN, []), (PLAIN[1:], []), *([(CALLING, [BASH])] if ours.native_tools else [])]:
        expected = theirs.apply_chat_template(messages, tools=tools or None, add_generation_prompt=True, **today)
        assert ours.encode(ours.render(messages, tools)) == expected["input_ids"]


@pytest.mark.slow
def test_the_real_smollm2_equals_transformers():
    from huggingface_hub import snapshot_download
    from transformers import PreTrainedTokenizerFast

    path = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"]))
    ours, theirs = Renderer.load(path, ChatSettings()), PreTrainedTokenizerFast.from_pretrained(path)
    assert ours.encode(ours.render(PLAIN)) == theirs.apply_chat_template(PLAIN, add_generation_prompt=True)["input_ids"]
    assert ours.stop_ids == (theirs.eos_token_id,)


def test_a_worker_imports_neither_torch_nor_transformers():
    code = (
        "import sys, pathlib, atoll.gateway.worker as w; w.Renderer.load(pathlib.Path(sys.argv[1]), w.ChatSettings());"
        "print(sorted({'torch', 'transformers', 'tokenizers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, folder("qwen3")], text=True) == "['tokenizers']\n"


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|", "im_end|>", *"\ufdd0\ufdd1\ufdd2\ufdd3a \né"])))
def test_special_tokens_in_content_stay_text(parts):
    chat, text = renderer("qwen3"), "".join(parts)
    control = set(chat.encode("<|im_start|><|im_end|>"))

    def encode(text):
        tool = {"type": "function", "function": {"name": "t", "description": text, "parameters": {text: text}}}
        return chat.encode(chat.render([user(f"[{text}]"), {"role": "tool", "content": text}], [tool]))

    assert [id for id in encode(text) if id in control] == [id for id in encode("") if id in control]
    assert f"user\n[{text}]<|im_end|>" in chat.decode(encode(text))


def test_half_a_surrogate_pair_is_replaced():
    chat = renderer("smollm2")
    assert "a\ufffdb" in chat.decode(chat.encode(chat.render([user("a\udc80b")])))


def test_a_template_without_tools_gets_them_in_the_system_prompt():
    text = renderer("smollm2").render(CALLING, [BASH])
    assert text.startswith('<|im_start|>system\nBe brief.\n\nYou can call these tools:\n{"name": "bash"')
    assert 'Look.\n<tool_call>\n{"name": "bash", "arguments": {"command": ' in text
    assert "<|im_start|>user\n<tool_response>\né <a>\n</tool_response><|im_end|>" in text


def test_what_a_template_would_refuse_is_fitted():
    system = [{"role": "system", "content": text} for text in ("one", "two", "three")]
    text = renderer("qwen3_6").render([*system[:2], user("hi"), system[2]])
    assert text.startswith("<|im_start|>system\none\n\ntwo<|im_end|>\n<|im_start|>user\nhi\n\nthree<|im_end|>")
    two = [user("hi"), {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]}]
    assert renderer("llama3_1").render(two, [BASH]).count("<tool_call>") == 2


def test_a_call_format_that_cannot_be_read_is_not_used(tmp_path):
    (tmp_path / "odd.jinja").write_text((TEMPLATES / "gptoss.jinja").read_text().replace("functions.", "tools."))
    chat = Renderer.load(folder("smollm2"), ChatSettings(template=str(tmp_path / "odd.jinja")))
    assert not chat.native_tools
    assert chat.fingerprint != renderer("smollm2").fingerprint


def test_options_reach_the_template():
    assert renderer("qwen3", enable_thinking=False).render([user("hi")]).endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("file", "text", "settings", "message"),
    [
        ("tokenizer.json", None, {}, "no usable tokenizer.json"),
        ("tokenizer.json", "{", {}, "no usable tokenizer.json"),
        ("tokenizer_config.json", "[1]", {}, "cannot be read"),
        ("chat_template.jinja", None, {}, "has no chat template"),
        ("chat_template.jinja", "{% if", {}, "unusable"),
        ("chat_template.jinja", "constant", {}, "leaves out the user's message"),
        ("chat_template.jinja", "{{ messages.__class__.__mro__ }}", {}, "unusable"),
        ("chat_template.jinja", "{{ messages[0].content }}{{ messages[0].__class__.__mro__ }}", {}, "unsafe"),
        ("chat_template.jinja", "{{ messages[0].content }}{{ messages[0].pop('role') }}", {}, "unsafe"),
        ("other", "", {"template": "missing.jinja"}, "missing.jinja cannot be read"),
        ("other", "", {"options": {"enable_thinking": False}}, "chat.options.enable_thinking has no effect"),
        ("other", "", {"keep_reasoning": True}, "chat.keep_reasoning has no effect"),
    ],
)
def test_an_unusable_model_is_a_user_error(tmp_path, file, text, settings, message):
    path = shutil.copytree(folder("smollm2"), tmp_path / "model")
    (path / file).unlink() if text is None else (path / file).write_text(text)
    with pytest.raises(UserError, match=message):
        Renderer.load(path, ChatSettings(**settings))
