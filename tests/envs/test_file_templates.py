"""What a row trains, under every chat template that trl ships."""

import json
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from atoll.core.records import Episode, Task
from atoll.envs.file.layouts import to_standard_row
from atoll.envs.file.turns import to_turns
from atoll.gateway.render import ChatSettings, Renderer
from atoll.gateway.template import Template
from tests.support.chats import BASH, TEMPLATES, user

IM = "<|im_end|>"
DEEPSEEK = "<｜end▁of▁sentence｜>"  # noqa: RUF001
NO_PLACE, OFF = "has no place for it", "turns reasoning off"
THINK = "<think>\nWHY\n</think>\n\nYES"
# The first pattern that matches a template's name gives its stop token, and what the model must sample before that:
# for the answer YES, and for that answer with the reasoning WHY. In place of the last there may be a refusal.
EXPECTED = {
    "cohere2": ("<|END_RESPONSE|>", "YES", NO_PLACE),
    "cohere": ("<|END_OF_TURN_TOKEN|>", "YES", NO_PLACE),
    "deepseek(_r1_distill|v3)": (DEEPSEEK, "\n</think>\n\nYES", "WHY\n</think>\n\nYES"),
    "deepseek(_r1_distill|v3)_v2": (DEEPSEEK, "YES", THINK),
    "deepseekv3_v[34]": (DEEPSEEK, "YES", NO_PLACE),
    "deepseekv3_v[56]": (DEEPSEEK, "YES", OFF),
    "deepseekv4.*": (DEEPSEEK, "</think>YES", "WHY</think>YES"),
    "gemma4_v([6-9]|10)": ("<turn|>", "YES", OFF),
    "gemma4.*|diffusion_gemma": ("<turn|>", "YES", "<|channel>thought\nWHY\n<channel|>YES"),
    "gemma3?": ("<end_of_turn>", "YES", NO_PLACE),
    "glm4moe": ("<|user|>", "\n<think></think>\nYES", "\n<think>WHY</think>\nYES"),
    "glm.*": ("<|user|>", "</think>YES", "WHY</think>YES"),
    "gptoss": (
        "<|return|>",
        "<|channel|>final<|message|>YES",
        "<|channel|>analysis<|message|>WHY<|end|><|start|>assistant<|channel|>final<|message|>YES",
    ),
    "inkling": (
        "<|content_model_end_sampling|>",
        "<|content_text|>YES<|end_message|>",
        "<|content_thinking|>WHY<|end_message|><|message_model|><|content_text|>YES<|end_message|>",
    ),
    "laguna(_v2)?": ("</assistant>", "\nYES\n", OFF),
    "laguna_v3": ("</assistant>", "YES", OFF),
    "laguna_v4": ("</assistant>", "</think>YES", "WHY</think>YES"),
    "lfm2_2_5_v3": (IM, "</think>YES", "WHY</think>YES"),
    "lfm2_2_5.*": (IM, "YES", "<think>WHY</think>YES"),
    "lfm2_v3": (IM, "YES", THINK),
    "llama3.*": ("<|eot_id|>", "YES", NO_PLACE),
    "mistral(_v2)?": ("</s>", " YES", NO_PLACE),
    "mistral_v3": ("</s>", "YES", NO_PLACE),
    "mistral.*": ("</s>", "YES", "[THINK]WHY[/THINK]YES"),
    "muse.*": (
        "<|eot|>",
        " to=user<|message|>YES",
        " to=self<|message|>WHY<|eom|><|start|>assistant to=user<|message|>YES",
    ),
    "nemotron_3_(nano|super)": (IM, "\n</think>\nYES", "WHY\n</think>\nYES"),
    "nemotron.*": (IM, "</think>YES", "WHY</think>YES"),
    "olmo3_think.*|qwen3_(5_think|6.*|8.*|thinking.*)": (IM, "\n</think>\n\nYES", "WHY\n</think>\n\nYES"),
    "phi3.*|phi4_mini.*": ("<|end|>", "YES", NO_PLACE),
    "qwen3(_v2|_instruct_2507_v2)?": (IM, "<think>\n\n</think>\n\nYES", THINK),
    "qwen3_5_nothink": (IM, "YES", OFF),
    "smolvlm_v2": ("<end_of_utterance>", " YES", NO_PLACE),
    "lfm2.*|olmo3.*|phi4|qwen.*|smollm2": (IM, "YES", NO_PLACE),
}
# These take a message only as a list of blocks, so they load only with a vision model.
NEED_VISION = re.compile("(idefics[23]|llava_next|smolvlm)(_training)?")
NAMES = sorted(file.stem for file in TEMPLATES.glob("*.jinja") if not NEED_VISION.fullmatch(file.stem))


def expected(name):
    return next(row for pattern, row in EXPECTED.items() if re.fullmatch(f"({pattern})(_training)?", name))


def load(folder, name, **options):
    """Return a renderer of bytes, in which only the stop token is special."""
    stop = expected(name)[0]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([stop])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": stop}))
    return Renderer(folder, (TEMPLATES / f"{name}.jinja").read_text(), ChatSettings(options=options))


def said(content="YES", **fields):
    return {"role": "assistant", "content": content, **fields}


def trained(renderer, *messages, tools=()):
    """Return the text of each reply's prompt, and of each reply's target."""
    data = to_standard_row({"messages": list(messages), "tools": list(tools)}, pairs=False)
    (turns,) = to_turns(Task("", data["prompt"], data), renderer)
    episode = Episode("", "", "", turns=turns)
    prompts = [renderer.decode(episode.prompt_ids(index)) for index in range(len(turns))]
    return prompts, [renderer.decode(turn.completion_ids) for turn in turns]


def check(renderer, stop, plain, reasoned):
    question = user("Q")
    assert trained(renderer, question, said()) == ([renderer.render([question])], [plain + stop])

    chat = [{"role": "system", "content": "Be brief."}, question, said(), user("Sure?"), said()]
    assert trained(renderer, *chat) == ([renderer.render(chat[:2]), renderer.render(chat[:4])], [plain + stop] * 2)

    inline = said("<think>WHY</think>YES")
    for reply in (said(reasoning_content="WHY"), said(thinking="WHY"), inline):
        chat = [question, reply, user("Sure?"), reply]
        if reasoned == NO_PLACE and reply is inline:  # To such a model, the tags are text like any other.
            assert trained(renderer, *chat)[1] == [plain.replace("YES", inline["content"]) + stop] * 2
        elif reasoned in (NO_PLACE, OFF):
            with pytest.raises(ValueError, match=reasoned):
                trained(renderer, *chat)
        else:
            assert trained(renderer, *chat)[1] == [reasoned + stop] * 2

    reasoning = "" if reasoned in (NO_PLACE, OFF) else "WHY"
    call = {"id": "call12345", "type": "function", "function": {"name": "bash", "arguments": {"command": "uptime"}}}
    result = {"role": "tool", "tool_call_id": "call12345", "content": "RESULT"}
    chat = [question, said("", tool_calls=[call], reasoning_content=reasoning), result, said()]
    (_, prompt), (calling, answering) = trained(renderer, *chat, tools=[BASH])
    assert "uptime" in calling.partition(reasoning or "bash")[2] and "RESULT" not in calling
    assert "RESULT" in prompt and "YES" in answering and "RESULT" not in answering


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_target_is_what_the_model_would_have_to_sample(tmp_path, name):
    check(load(tmp_path, name), *expected(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", [file.stem for file in TEMPLATES.glob("*.jinja") if NEED_VISION.fullmatch(file.stem)])
def test_so_it_is_for_a_template_that_takes_only_blocks(tmp_path, name):
    stop, plain = ("</s>", " YES") if "llava" in name else ("<end_of_utterance>", " YES")
    renderer = load(tmp_path, "mistral" if "llava" in name else "smolvlm_v2")
    renderer.source = (TEMPLATES / f"{name}.jinja").read_text()
    renderer.template = Template(renderer.source, {"bos_token": "<s>", "eos_token": stop}, takes_images=True)
    check(renderer, stop, plain, NO_PLACE)


@pytest.mark.parametrize(
    ("name", "option", "plain", "reasoned"),
    [
        ("deepseekv3_v5", "thinking", "\n</think>\n\nYES", "WHY\n</think>\n\nYES"),
        ("gemma4_v6", "enable_thinking", "YES", "<|channel>thought\nWHY\n<channel|>YES"),
        ("gemma4_v10", "enable_thinking", "YES", "<|channel>thought\nWHY\n<channel|>YES"),
        ("laguna_v3", "enable_thinking", "</think>YES", "WHY</think>YES"),
        ("qwen3_5_nothink", "enable_thinking", "\n</think>\n\nYES", "WHY\n</think>\n\nYES"),
    ],
)
def test_reasoning_that_was_refused_is_trained_once_it_is_turned_on(tmp_path, name, option, plain, reasoned):
    check(load(tmp_path, name, **{option: True}), expected(name)[0], plain, reasoned)


def test_reasoning_may_lack_the_tag_that_the_prompt_opened_and_cannot_spell_a_stop_token(tmp_path):
    renderer = load(tmp_path, "deepseek_r1_distill")
    _, targets = trained(renderer, user("Q"), said(f"{DEEPSEEK}?</think>YES"))
    assert targets == [f"{DEEPSEEK}?\n</think>\n\nYES{DEEPSEEK}"]


def test_an_answer_that_the_template_cuts_is_refused(tmp_path):
    with pytest.raises(ValueError, match="drops a reply's `content`"):
        trained(load(tmp_path, "deepseek_r1_distill_v2"), user("Q"), said("Close it with </think> and go on."))
