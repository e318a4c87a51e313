"""Each family's real chat template, from the trl package, over a small tokenizer with that family's control tokens."""

import importlib.util
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from atoll.core.records import Episode
from atoll.core.sampling import Budget
from atoll.gateway.gateway import Gateway
from atoll.gateway.render import ChatSettings, Renderer
from tests.support.scripted import ScriptedSampler

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_ROOT = TemporaryDirectory(prefix="atoll-chats-")


@dataclass(frozen=True)
class Family:
    special: list[str]
    eos: list[str]
    call: str  # a call of `bash`, with %s for the command
    thought: str = ""  # what the model writes first, with %s for the reasoning
    call_end: str = ""  # the stop token after a call, where it is not the usual one
    native: bool = True

    def says(self, text, reasoning="hm"):
        return (self.thought % reasoning if self.thought else "") + text

    def calls(self, command, reasoning="hm"):
        return self.says(self.call % command + self.call_end, reasoning)


_CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], ["<|im_end|>"]
_LLAMA = (
    ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"],
    ["<|eot_id|>", "<|eom_id|>"],
)
_GLM = (
    ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"],
    ["<|endoftext|>"],
)
JSON_CALL = '<tool_call>\n{"name": "bash", "arguments": {"command": "%s"}}\n</tool_call>'
_XML_CALL = "<tool_call>\n<function=bash>\n<parameter=command>\n%s\n</parameter>\n</function>\n</tool_call>"
_BARE_CALL = '{"name": "bash", "parameters": {"command": "%s"}}'
_GLM4_CALL = "<tool_call>bash\n<arg_key>command</arg_key>\n<arg_value>%s</arg_value>\n</tool_call>"
_GLM5_CALL = "<tool_call>bash<arg_key>command</arg_key><arg_value>%s</arg_value></tool_call>"
FAMILIES = {
    "smollm2": Family(*_CHATML, JSON_CALL, native=False),
    "qwen2_5": Family(*_CHATML, JSON_CALL),
    "qwen3": Family(*_CHATML, JSON_CALL, "<think>\n%s\n</think>\n\n"),
    **dict.fromkeys(["qwen3_5_think", "qwen3_6", "qwen3_8"], Family(*_CHATML, _XML_CALL, "%s\n</think>\n\n")),
    "llama3": Family(*_LLAMA, JSON_CALL, native=False),
    **dict.fromkeys(["llama3_1", "llama3_2"], Family(*_LLAMA, _BARE_CALL)),
    "glm4moe": Family(*_GLM, _GLM4_CALL, "\n<think>%s</think>\n", "<|observation|>"),
    **dict.fromkeys(["glm4_7", "glm5", "glm5_3"], Family(*_GLM, _GLM5_CALL, "%s</think>", "<|observation|>")),
}

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
BASH = {"type": "function", "function": {"name": "bash", "description": "Run a command.", "parameters": SCHEMA}}


@cache
def _vocabulary():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    text = [(TEMPLATES / "qwen3_8.jinja").read_text(), "hello\n" * 50]
    tokenizer.train_from_iterator(
        text, trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    )
    return tokenizer.to_str()


@cache
def folder(name):
    family, path = FAMILIES[name], Path(_ROOT.name) / name
    path.mkdir()
    tokenizer = Tokenizer.from_str(_vocabulary())
    tokenizer.add_special_tokens(family.special)
    tokenizer.add_tokens(_TAGS)
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "chat_template.jinja").write_text((TEMPLATES / f"{name}.jinja").read_text())
    (path / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": family.special[0], "eos_token": family.eos[0]})
    )
    (path / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [*map(tokenizer.token_to_id, family.eos)]})
    )
    return path


@cache
def renderer(name, keep_reasoning=False, **options):
    return Renderer.load(folder(name), ChatSettings(keep_reasoning=keep_reasoning, options=options))


def budget(**changes):
    return Budget(**{"seed": 1, "max_tokens": 400, "context": 8000, **changes})


def recorded(chat, script, **limits):
    """An in-process policy that says `script`, its episode, and its sampler. `chat` is a family or a renderer."""
    chat = renderer(chat) if isinstance(chat, str) else chat
    sampler, episode = ScriptedSampler(chat, script), Episode("e", "t", "g")
    return Gateway(chat, None).policy(sampler, episode, budget(**limits)), episode, sampler


def user(text):
    return {"role": "user", "content": text}


def result(call, text):
    return {"role": "tool", "tool_call_id": call.id, "content": text}


def extends(episode, index):
    """Whether turn `index` keeps every id of the turn before it."""
    turn = episode.turns[index]
    return turn.parent == index - 1 and turn.shared == episode.turns[index - 1].length
