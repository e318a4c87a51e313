"""Messages to text to token ids, from a model's own files. transformers is not used: its tokenizers import torch."""

import hashlib
import os
import re
from array import array
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue

from atoll.core.errors import UserError, describe
from atoll.core.images import Shown, images_of, parts_of, text_of
from atoll.core.records import Message, Tool
from atoll.core.settings import Free, LocalPath, Settings, Unscored
from atoll.core.vision import Layout, VisionSettings, read_json
from atoll.gateway import marks
from atoll.gateway.parse import Call, split_calls, split_reasoning

# Unicode noncharacters. While a template runs, _BREAK sits inside each special token that a message spells out.
_ESCAPE, _SELF, _BREAK, MARK = "\ufdd0", "\ufdd0\ufdd1", "\ufdd0\ufdd2", "\ufdd0\ufdd3"
_SURROGATE = re.compile("[\ud800-\udfff]")
_CACHED_CHARACTERS = 16_000


class ChatSettings(Settings):
    template: Free[Unscored[LocalPath | None]] = None
    """A Jinja file to use in place of the model's chat template."""
    keep_reasoning: bool = False
    """Keep the reasoning of earlier turns in the prompt, even where the template drops it."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking = false`."""


class Renderer:
    """A tokenizer and a chat template. In the text from `render`, only the template's own special tokens are whole."""

    def __init__(self, folder: Path, source: str, settings: ChatSettings, vision: VisionSettings | None = None) -> None:
        from tokenizers import Tokenizer

        from atoll.gateway.template import Template

        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # one text at a time: threads would only take cores
        self.folder, self.source, self.settings = folder, source, settings
        try:
            definition = (folder / "tokenizer.json").read_bytes()
            self._tokenizer = Tokenizer.from_buffer(definition)
        except Exception as error:  # tokenizers raises plain Exception
            raise UserError(f"{folder} has no usable tokenizer.json: {describe(error)}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.vision, self.layout = vision, Layout.of(folder, vision)  # no layout if the model takes text only
        self.fingerprint = hashlib.sha256(definition + f"{source}{self.layout or ''}".encode()).hexdigest()

        config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
        named = {key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)}
        try:
            self.template = Template(
                source, named | settings.options, bool(self.layout), vision.max_images if vision else None
            )
        except Exception as error:
            raise UserError(f"the chat template of {settings.template or folder} is unusable: {error}") from None
        self.native_tools = self.template.native_tools

        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token.content: id for id, token in added.items() if token.special}
        self._placeholder = next(
            (t for t, id in self._special.items() if self.layout and id == self.layout.placeholder), ""
        )
        if self.layout and not (self._placeholder and self._placeholder in self.template.image):
            raise UserError(f"the chat template of {settings.template or folder} does not write the token for an image")
        self._control = re.compile(_any_of(self._special))
        self._pieces = re.compile(f"({self._control.pattern})")
        last, *others = (self._control.match(ending.lstrip()) for ending in self.template.endings)
        self._closes = last is not None  # ChatML closes a reply with a token; GLM only opens the next message
        stops = {match[0] for match in ([last] if last else others) if match} | {named.get("eos_token")}
        for name in ("generation_config.json", "config.json"):
            ids = read_json(folder / name).get("eos_token_id")
            stops |= {added[id].content for id in (ids if isinstance(ids, list) else [ids]) if id in added}
        self.stop_ids = tuple(sorted(id for text, id in self._special.items() if text in stops))
        if not self.stop_ids:
            raise UserError(f"{folder}: no special token ends a reply, in the chat template or as the eos token")
        self._stop = re.compile(_any_of([added[id].content for id in self.stop_ids]))
        self._eos = self._special.get(named.get("eos_token") or "", self.stop_ids[0])
        self._cached = lru_cache(maxsize=2048)(self._encode)

    @classmethod
    def load(cls, folder: Path, settings: ChatSettings, vision: VisionSettings | None = None) -> "Renderer":
        """Raises `UserError`."""
        file = Path(settings.template) if settings.template else folder / "chat_template.jinja"
        if settings.template or file.exists():
            try:
                source = file.read_text(encoding="utf-8-sig")
            except (OSError, ValueError) as error:
                raise UserError(f"the chat template {file} cannot be read: {describe(error)}") from None
        else:
            config = read_json(folder / "chat_template.json") | read_json(folder / "tokenizer_config.json")
            source = config.get("chat_template") or ""
            if isinstance(source, list):
                source = next((entry["template"] for entry in source if entry["name"] == "default"), "")
            if not source:
                raise UserError(f"{folder} has no chat template: choose an instruct model, or set chat.template")
        renderer = cls(folder, source, settings, vision)
        for option in settings.options:
            if option in ("messages", "tools", "add_generation_prompt") or option not in re.findall(r"\w+", source):
                raise UserError(f"chat.options.{option} has no effect: the chat template has no such option")
        if settings.keep_reasoning and not renderer.template.thinks:
            raise UserError("chat.keep_reasoning has no effect: the chat template has no reasoning")
        return renderer

    def escape(self, value: Any) -> Any:
        """A JSON value whose strings cannot turn into special tokens."""
        if isinstance(value, str):
            if not value.isascii():
                value = _SURROGATE.sub("\ufffd", value).replace(_ESCAPE, _SELF)
            return self._control.sub(_broken, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def prepare(self, message: Message) -> Message:
        """A message for the template: escaped, with its images as marks, or as `[image]` if the model cannot see."""
        given = message.get("content")
        if not isinstance(given, list):
            return self.escape(message)
        text = marks.marked(parts_of(given), self.escape) if self.layout else self.escape(text_of(given))
        return self.escape({**message, "content": ""}) | {"content": text}

    def shown(self, ids: Sequence[int], messages: Sequence[Message]) -> list[Shown]:
        """Where the images are in the ids of these messages."""
        images = [image for message in messages for image in images_of(message.get("content"))]
        kept = images[-((self.vision and self.vision.max_images) or 0) :]
        return marks.locate(ids, kept, self.layout) if self.layout and images else []

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """The prompt for the next reply, to pass to `encode`."""
        return self.template.render([*map(self.prepare, messages)], self.escape(list(tools)))

    def encode(self, text: str) -> list[int]:
        """Special tokens split the text into pieces that tokenise alone, so a piece seen before costs nothing."""
        if self.layout:
            try:
                text = marks.spelled(text, self.layout, self._placeholder)
            except ValueError as error:
                from atoll.gateway.template import BadRequest

                raise BadRequest(str(error)) from None
        ids: list[int] = []
        parts = ["", *self._pieces.split(text)]
        for token, piece in zip(parts[::2], parts[1::2], strict=True):
            ids += (self._cached if len(piece) <= _CACHED_CHARACTERS else self._encode)(token, piece)
        return ids

    def encode_reply(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> tuple[list[int], list[int]]:
        """The prompt of the last message, and the ids in which the model would say it. Raises `ValueError`."""
        prompt = self.render(messages[:-1], tools)
        text = self.template.render([*map(self.prepare, messages)], self.escape(list(tools)), prompt=False)
        if text.startswith(prompt.removesuffix("<think>") + "</think>"):  # GLM opens no reasoning that is empty
            text = prompt + text[len(prompt.removesuffix("<think>")) :]
        if not text.startswith(prompt):
            raise ValueError("the chat template does not write a reply after its own prompt: set chat.template")
        if end := self._stop.search(text, len(prompt)):
            return self.encode(prompt), self.encode(text[len(prompt) : end.end()])
        # This template ends a reply only by opening the next message.
        end = self._stop.search(self.template.endings[2 if messages[-1].get("tool_calls") else 1])
        return self.encode(prompt), [*self.encode(text[len(prompt) :]), self._special[end[0]] if end else self._eos]

    def encode_text(self, text: str) -> list[int]:
        """A whole document, with no template. Special tokens that it spells out are taken as such."""
        ids = self._tokenizer.encode(text).ids
        return ids if ids[-1:] == [self._eos] else [*ids, self._eos]

    def _encode(self, token: str, piece: str) -> Sequence[int]:
        if _ESCAPE not in piece:  # with its token, which may swallow the space after it
            return array("i", self._tokenizer.encode_batch_fast([token + piece], add_special_tokens=False)[0].ids)
        self._tokenizer.encode_special_tokens = True
        try:
            ids = self._tokenizer.encode(
                piece.replace(_BREAK, "").replace(_SELF, _ESCAPE), add_special_tokens=False
            ).ids
        finally:
            self._tokenizer.encode_special_tokens = False
        return array("i", [self._special[token], *ids] if token else ids)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, special tokens included."""
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def reply_end(self, text: str, start: int, sampled: str) -> int | None:
        """Where the reply at `start` ends. None if the template does not mark that, so a message could be lost."""
        end = self._stop.search(text, start)
        if not end or any(token not in sampled for token in self._control.findall(text, start, end.start())):
            return None
        return end.start()

    def encode_after(self, text: str, last_id: int) -> list[int]:
        """The ids of the text from a reply's end, less the stop token if the reply's `last_id` stands for it."""
        ids = self.encode(text)
        closed = last_id == ids[0] or (self._closes and last_id in self.stop_ids)
        return ids[1:] if closed else ids

    def parse(self, text: str, tools: Sequence[Tool] | None, thinking: bool, cut: bool) -> tuple[str, str, list[Call]]:
        """Reasoning, content and calls. With `tools` None, nothing is a call."""
        reasoning, rest = split_reasoning(text, thinking) if self.template.thinks else ("", text)
        if tools is None:
            return reasoning, rest, []
        return reasoning, *split_calls(rest, tools, cut=cut, bare=self.template.bare_calls)


def _broken(match: re.Match[str]) -> str:
    return match[0][0] + _BREAK + match[0][1:]


def _any_of(texts: Any) -> str:
    return "|".join(re.escape(text) for text in sorted(texts, key=len, reverse=True)) or "(?!)"
