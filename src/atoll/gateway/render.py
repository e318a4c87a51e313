"""Render messages to text, and text to token ids, from a model's own files.

transformers is not used, since its tokenizers import torch.
"""

import hashlib
import os
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue

from atoll.core.errors import UserError, describe
from atoll.core.images import ImageSpan, images_of, parts_of, text_of
from atoll.core.records import Message, Tool
from atoll.core.settings import Free, LocalPath, Settings, Unscored
from atoll.core.vision import Layout, VisionSettings, read_json
from atoll.gateway import image_markers
from atoll.gateway.formats import THINK
from atoll.gateway.own_calls import split_own_calls
from atoll.gateway.parse import Call, split_calls, split_reasoning

# A message may spell out a special token, such as <|im_end|>, which must be tokenised as plain text. So `escape` puts
# _BREAK inside it, and `encode` takes that out again. These are all Unicode noncharacters.
_ESCAPE = "\ufdd0"
_ESCAPED_ESCAPE = "\ufdd0\ufdd1"  # stands for an _ESCAPE that a message itself holds
_BREAK = "\ufdd0\ufdd2"
REPLY_MARKER = "\ufdd0\ufdd3"  # the recorder renders this in place of a reply, to find where the reply is
_SURROGATE = re.compile("[\ud800-\udfff]")
# Replies hold these tags, so an earlier reply or a system message, which may teach their use, keeps them as tokens.
_REPLY_TAG = re.compile(r"</?(think|tool_call|function_calls?|tool_response|arg_key|arg_value)>")
# An agent that writes its own calls gives their result in this form, which Qwen's templates treat as a tool's message.
_WRAPPED_RESULT = re.compile(r"(\s*<tool_response>)(.*)(</tool_response>\s*)", re.DOTALL)
_CACHED_CHARACTERS = 16_000  # the ids of a longer piece of text are not cached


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
        """`folder` holds the model's files, and `source` is the text of the chat template."""
        from tokenizers import Tokenizer

        from atoll.gateway.template import Template

        self.folder = folder
        self.source = source
        self.settings = settings
        self.vision = vision

        # Texts are tokenised one at a time, so threads would only take cores.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        try:
            definition = (folder / "tokenizer.json").read_bytes()
            self._tokenizer = Tokenizer.from_buffer(definition)
        except Exception as error:  # tokenizers raises plain Exception
            raise UserError(f"{folder} has no usable tokenizer.json: {describe(error)}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._encode_piece_cached = lru_cache(maxsize=2048)(self._encode_piece)
        self.layout = Layout.of(folder, vision)  # None if the model takes only text
        layout = self.layout.signature if self.layout else ""
        self.fingerprint = hashlib.sha256(definition + f"{source}{layout}".encode()).hexdigest()

        named_tokens = _named_tokens(folder)
        max_images = vision.max_images if vision else None
        added_tokens = self._tokenizer.get_added_tokens_decoder()
        added_ids = {token.content: token_id for token_id, token in added_tokens.items()}
        variables = named_tokens | settings.options
        try:
            self.template = Template(source, variables, bool(self.layout), max_images, added_ids)
        except Exception as error:
            raise UserError(f"the chat template of {settings.template or folder} is unusable: {error}") from None
        self.native_tools = self.template.native_tools

        # Many tokenizers leave control tokens unflagged, so the flag is only one of the ways to know one.
        end_tokens = {added_tokens[eos_id].content for eos_id in _eos_ids(folder) if eos_id in added_tokens}
        end_tokens.add(named_tokens.get("eos_token", ""))
        flagged = {token.content for token in added_tokens.values() if token.special}
        unflagged = {text for text in added_ids.keys() - flagged if text in end_tokens or _is_control(text, source)}
        marks = self.template.reasoning_format or THINK
        tags = {text for text in unflagged if _REPLY_TAG.fullmatch(text) or text in marks.opening + marks.closing}
        self._control_ids = {text: added_ids[text] for text in flagged | unflagged}
        self._special_ids = {text: added_ids[text] for text in self._control_ids.keys() - (tags - end_tokens)}
        self._control_pattern = re.compile(f"({_any_of(self._control_ids)})")
        self._special_pattern = re.compile(_any_of(self._special_ids))
        # The tokenizer can take only flagged tokens as plain text.
        self._tokenizer.add_special_tokens([_flagged(added_tokens[added_ids[text]]) for text in sorted(unflagged)])
        self._split_pattern = re.compile(f"({self._special_pattern.pattern})")
        self._placeholder = self._image_placeholder(self.layout) if self.layout else ""

        # ChatML ends a reply with a token of its own. GLM only opens the next message, so those tokens end a reply.
        at_end, *before_next_message = (self._special_pattern.match(text.lstrip()) for text in self.template.endings)
        self._has_end_token = at_end is not None
        ending_matches = [at_end] if at_end else before_next_message
        after_calls = self._special_pattern.match(self.template.after_calls)
        stop_tokens = {match[0] for match in (*ending_matches, after_calls) if match} | end_tokens
        self.stop_ids = tuple(sorted(token_id for text, token_id in self._special_ids.items() if text in stop_tokens))
        if not self.stop_ids:
            raise UserError(f"{folder}: no special token ends a reply, in the chat template or as the eos token")
        self._stop_pattern = re.compile(_any_of(added_tokens[stop_id].content for stop_id in self.stop_ids))
        self._eos_id = self._special_ids.get(named_tokens.get("eos_token") or "", self.stop_ids[0])

    def _image_placeholder(self, layout: Layout) -> str:
        """Return the text of the special token that stands for an image."""
        token = next((text for text, token_id in self._special_ids.items() if token_id == layout.placeholder), "")
        if not token or token not in self.template.image_text:
            origin = self.settings.template or self.folder
            raise UserError(f"the chat template of {origin} does not write the token for an image")
        return token

    @classmethod
    def load(cls, folder: Path, settings: ChatSettings, vision: VisionSettings | None = None) -> "Renderer":
        """Load a model's tokenizer and template, and check that each setting has an effect. Raises `UserError`."""
        source = _read_template(folder, settings)
        renderer = cls(folder, source, settings, vision)
        for option in settings.options:
            if option in ("messages", "tools", "add_generation_prompt") or option not in re.findall(r"\w+", source):
                raise UserError(f"chat.options.{option} has no effect: the chat template has no such option")
        if settings.keep_reasoning:
            marks = renderer.template.reasoning_format
            if not marks:
                raise UserError("chat.keep_reasoning has no effect: the chat template has no reasoning")
            if marks.has_channels and not renderer._stop_pattern.match(renderer.template.endings.before_user):
                raise UserError("chat.keep_reasoning has no effect: the chat template ends past replies another way")
        return renderer

    def escape(self, value: Any) -> Any:
        """Return a copy of a JSON value whose strings cannot turn into control tokens."""
        if isinstance(value, str):
            return _escape_text(value, self._control_pattern)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def prepare(self, message: Message) -> Message:
        """Escape a message for the template. Its images become markers, or `[image]` if the model takes only text."""
        keeps_tags = message.get("role") in ("assistant", "system")
        escape = partial(_escape_text, tokens=self._special_pattern if keeps_tags else self._control_pattern)
        content = message.get("content")
        if isinstance(content, list):
            content = image_markers.to_text(parts_of(content), escape) if self.layout else escape(text_of(content))
        elif isinstance(content, str):
            wrapped = _WRAPPED_RESULT.fullmatch(content) if message.get("role") == "user" else None
            content = wrapped[1] + escape(wrapped[2]) + wrapped[3] if wrapped else escape(content)
        else:
            return self.escape(message)
        return self.escape({**message, "content": ""}) | {"content": content}

    def locate_images(self, ids: Sequence[int], messages: Sequence[Message]) -> list[ImageSpan]:
        """Find the images of `messages` in `ids`, which are the ids of those messages."""
        images = [image for message in messages for image in images_of(message.get("content"))]
        if self.vision and self.vision.max_images:
            images = images[-self.vision.max_images :]
        return image_markers.locate(ids, images, self.layout) if self.layout and images else []

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), prompt: bool = True) -> str:
        """Return the text to pass to `encode`. With `prompt`, it ends with the opening of the next reply."""
        return self.template.render([self.prepare(message) for message in messages], self.escape(list(tools)), prompt)

    def encode(self, text: str) -> list[int]:
        """Tokenise rendered text. Special tokens split it into independent pieces, whose ids are cached."""
        if self.layout:
            try:
                text = image_markers.expand(text, self.layout, self._placeholder)
            except ValueError as error:
                from atoll.gateway.template import BadRequest

                raise BadRequest(str(error)) from None
        ids: list[int] = []
        parts = ["", *self._split_pattern.split(text)]
        for token, piece in zip(parts[::2], parts[1::2], strict=True):
            if len(piece) <= _CACHED_CHARACTERS:
                ids += self._encode_piece_cached(token, piece)
            else:
                ids += self._encode_piece(token, piece)
        return ids

    def encode_text(self, text: str) -> list[int]:
        """Tokenise a whole document, with no template. Special tokens that it spells out are taken as such."""
        ids = self._tokenizer.encode(text).ids
        return ids if ids[-1:] == [self._eos_id] else [*ids, self._eos_id]

    def _encode_piece(self, token: str, piece: str) -> Sequence[int]:
        """Tokenise a special token, which may be empty, and the plain text after it."""
        if _ESCAPE not in piece:  # the two go together, since the token may swallow the space after it
            return array("i", self._tokenizer.encode_batch_fast([token + piece], add_special_tokens=False)[0].ids)
        before, *tag_and_rest = self._control_pattern.split(piece)
        if tag_and_rest:  # the tags that are not escaped are still tokens
            pieces = [(token, before), *zip(tag_and_rest[::2], tag_and_rest[1::2], strict=True)]
            return array("i", [token_id for pair in pieces for token_id in self._encode_piece(*pair)])
        unescaped = piece.replace(_BREAK, "").replace(_ESCAPED_ESCAPE, _ESCAPE)
        self._tokenizer.encode_special_tokens = True  # this makes it treat special tokens as plain text
        try:
            ids = self._tokenizer.encode(unescaped, add_special_tokens=False).ids
        finally:
            self._tokenizer.encode_special_tokens = False
        return array("i", [self._control_ids[token], *ids] if token else ids)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, special tokens included."""
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def reply_end(self, text: str, start: int, sampled: str) -> int | None:
        """Return where the reply that begins at `start` ends in `text`. `sampled` is the reply as it was sampled.

        Return None if the template does not mark the end, since the next message could then be lost.
        """
        end = self._stop_pattern.search(text, start)
        if not end:
            return None
        written = Counter(self._special_pattern.findall(text, start, end.start()))
        if any(sampled.count(token) < count for token, count in written.items()):
            return None
        return end.start()

    def encode_after(self, text: str, last_id: int) -> list[int]:
        """Tokenise the text that follows a reply. Leave out its stop token if `last_id` has already ended the reply."""
        ids = self.encode(text)
        closed = last_id == ids[0] or (self._has_end_token and last_id in self.stop_ids)
        return ids[1:] if closed else ids

    def parse(self, text: str, tools: Sequence[Tool] | None, thinking: bool, cut: bool) -> tuple[str, str, list[Call]]:
        """Split sampled text into reasoning, content and tool calls. If `tools` is None, nothing is read as a call.

        `thinking` says that the prompt ended inside the reasoning, and `cut` that a token limit ended the text.
        """
        marks = self.template.reasoning_format
        reasoning, rest = split_reasoning(text, thinking, marks) if marks else ("", text)
        content, calls = (rest, []) if tools is None else self._split_calls(rest, tools, cut)
        return reasoning, marks.without_marks(content) if marks else content, calls

    def first_call_end(self, text: str, thinking: bool) -> int | None:
        """Return where sampled text has to end if it may make only one call, or None if it can stay whole."""
        marks = self.template.reasoning_format
        rest = split_reasoning(text, thinking, marks)[1] if marks else text
        calls = self._split_calls(rest, (), cut=False)[1]
        if not calls or not calls[0].end or (self.template.call_format and len(calls) == 1):
            return None
        through_call = rest[: calls[0].end]
        if through_call == rest and not rest.endswith(("</tool_call>", "</function_call>")):
            return None
        start = len(text) - len(rest) if text.endswith(rest) else text.find(through_call)
        return start + len(through_call) if start >= 0 else None

    def _split_calls(self, text: str, tools: Sequence[Tool], cut: bool) -> tuple[str, list[Call]]:
        syntax = self.template.call_format
        if syntax and syntax.marker in text:
            return split_own_calls(text, syntax, tools, cut)
        return split_calls(text, tools, cut=cut, bare=self.template.bare_calls)


def _is_control(token: str, source: str) -> bool:
    """Return whether an unflagged token marks the structure of a conversation, which Gemma's `<table>` does not."""
    if _REPLY_TAG.fullmatch(token) or re.fullmatch(r"<[|｜].+[|｜]>|｜\w+｜", token):  # noqa: RUF001
        return True
    return token in source and re.fullmatch(r"<.+>|\[.+\]", token) is not None


def _flagged(token: Any) -> Any:
    """Return a copy of one of the tokenizer's added tokens that is flagged as special."""
    from tokenizers import AddedToken

    options = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
    return AddedToken(token.content, special=True, **options)


def _escape_text(text: str, tokens: re.Pattern[str]) -> str:
    if not text.isascii():
        text = _SURROGATE.sub("\ufffd", text).replace(_ESCAPE, _ESCAPED_ESCAPE)
    return tokens.sub(_break_token, text)


def _break_token(match: re.Match[str]) -> str:
    return match[0][0] + _BREAK + match[0][1:]


def _any_of(texts: Iterable[str]) -> str:
    """Return a regex that matches the longest of the texts. If there are none, it never matches."""
    return "|".join(re.escape(text) for text in sorted(texts, key=len, reverse=True)) or "(?!)"


def _read_template(folder: Path, settings: ChatSettings) -> str:
    file = Path(settings.template) if settings.template else folder / "chat_template.jinja"
    if settings.template or file.exists():
        try:
            return file.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise UserError(f"the chat template {file} cannot be read: {describe(error)}") from None
    config = read_json(folder / "chat_template.json") | read_json(folder / "tokenizer_config.json")
    source = config.get("chat_template") or ""
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry["name"] == "default"), "")
    if not source:
        raise UserError(f"{folder} has no chat template: choose an instruct model, or set chat.template")
    return source


def _named_tokens(folder: Path) -> dict[str, str]:
    """Return the tokens that a template may refer to by name, such as `bos_token`."""
    config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    values = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in values.items() if key.endswith("_token") and isinstance(value, str)}


def _eos_ids(folder: Path) -> list[Any]:
    ids: list[Any] = []
    for name in ("generation_config.json", "config.json"):
        value = read_json(folder / name).get("eos_token_id")
        ids += value if isinstance(value, list) else [value]
    return ids
