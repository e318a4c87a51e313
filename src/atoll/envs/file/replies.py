"""Find the tokens that a model would have to sample, after the gateway's prompt, to give a reply from a file.

A chat template is made for writing history, so it often writes a reply otherwise than the model samples it. DeepSeek's
prompt ends with `<think>`, for example, but its history has neither that tag nor the reasoning. The reasoning is then
written here, and the template gives only the rest of the reply.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from atoll.core.records import Message, Tool
from atoll.gateway.formats import THINK
from atoll.gateway.render import Renderer

_MARKER = "probe-text"
_USER = {"role": "user", "content": "probe-user"}
_INLINE_REASONING = re.compile(r"\s*(<think>)?(.*?)</think>(.*)", re.DOTALL)


class ReplyEncoder:
    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        marks = renderer.template.reasoning_format
        self._tags = marks if marks and not marks.has_channels else None  # channels are left to the template
        self._stop_pattern = re.compile("|".join(re.escape(renderer.decode([id])) for id in renderer.stop_ids))
        probe = _with_reasoning({"role": "assistant", "content": "probe-answer"}, _MARKER)
        self._writes_reasoning = _MARKER in renderer.render([_USER, probe], prompt=False)
        self._starts_in_reasoning = self._opens_reasoning(renderer.render([_USER]))

    def encode(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> tuple[list[int], list[int]]:
        """Return the prompt ids and the completion ids of the last message. Raise `ValueError` if there are none."""
        *history, reply = messages
        if self._writes_reasoning:
            history = [self._separate_reasoning(message) for message in history]
        if self._writes_reasoning or self._tags:
            reply = self._separate_reasoning(reply)
        prompt = self.renderer.render(history, tools)
        if any(message.get("reasoning_content") for message in history):
            # A template may drop earlier reasoning once another reply follows, and its text then differs from `prompt`.
            history = [_with_reasoning(message, "") for message in history]
            text = self._reply_text(history, reply, tools, self.renderer.render(history, tools))
        else:
            text = self._reply_text(history, reply, tools, prompt)

        stop = self._stop_pattern.search(text)
        text = text[: stop.end()] if stop else text
        self._check_nothing_is_lost(reply, text)
        ids = self.renderer.encode(text)
        if not stop:  # This template ends a reply only by opening the next message.
            ids.append(end_id(self.renderer, after_call=bool(reply.get("tool_calls"))))
        return self.renderer.encode(prompt), ids

    def _separate_reasoning(self, message: Message) -> Message:
        """Move reasoning that a reply's content starts with, as `<think>…</think>`, to fields of its own."""
        if message["role"] != "assistant":
            return message
        if message.get("reasoning_content"):
            return _with_reasoning(message, message["reasoning_content"])
        inline = _INLINE_REASONING.match(message["content"])
        # A reply that was sampled after a prompt's `<think>` has only the closing tag.
        if inline and (inline[1] or self._starts_in_reasoning):
            return _with_reasoning(message | {"content": inline[3].lstrip()}, inline[2].strip())
        return message

    def _reply_text(self, history: list[Message], reply: Message, tools: Sequence[Tool], prompt: str) -> str:
        """Return the text that follows `prompt`. It may go on after the stop token."""
        reasoning = self.renderer.prepare(reply).get("reasoning_content", "").strip()
        if reasoning and self._tags and prompt.rstrip().endswith(self._tags.closing):
            raise ValueError(
                "a reply has reasoning, but the chat template's prompt turns reasoning off: "
                "turn it on in chat.options, as with `enable_thinking = true`, or remove it from the row"
            )
        if reasoning and not (self._writes_reasoning or self._tags):
            raise ValueError(
                "a reply has reasoning, but the chat template has no place for it: "
                "put it in the reply's `content`, remove it, or set chat.template"
            )

        text = self.renderer.render([*history, reply], tools, prompt=False)
        if text.startswith(prompt) and (self._writes_reasoning or not (reasoning or self._opens_reasoning(prompt))):
            return text.removeprefix(prompt)
        if self._writes_reasoning and not reasoning:
            # The template leaves out a tag when there is no reasoning, so it is given some, which is then taken out.
            marked = self.renderer.render([*history, _with_reasoning(reply, _MARKER)], tools, prompt=False)
            if marked.startswith(prompt):
                return marked.removeprefix(prompt).replace(_MARKER, "", 1)
        return self._reasoning_text(reasoning, prompt) + self._answer_text(history, reply, tools, prompt)

    def _reasoning_text(self, reasoning: str, prompt: str) -> str:
        """Return all that the model samples before its answer."""
        is_open = self._opens_reasoning(prompt)
        if not self._tags or not (reasoning or is_open):
            return ""
        opening = "" if is_open else f"{self._tags.opening}\n"
        space = "\n\n" if self._tags == THINK else ""
        return f"{opening}{reasoning}\n{self._tags.closing}{space}"

    def _answer_text(self, history: list[Message], reply: Message, tools: Sequence[Tool], prompt: str) -> str:
        """Return the reply's content and tool calls, as the template writes them."""
        marked = self.renderer.render([*history, {"role": "assistant", "content": _MARKER}], tools, prompt=False)
        before_answer = marked.rpartition(_MARKER)[0]
        text = self.renderer.render([*history, _with_reasoning(reply, "")], tools, prompt=False)
        if not text.startswith(before_answer) or self._last_line(before_answer) != self._last_line(prompt):
            raise ValueError("the chat template does not write a reply after its own prompt: set chat.template")
        return text.removeprefix(before_answer)

    def _last_line(self, text: str) -> str:
        """Return the line that opens a reply. Earlier lines may depend on which message is the last."""
        if self._tags:  # Empty or unfinished reasoning does not count.
            text = text.rstrip().removesuffix(self._tags.closing).rstrip().removesuffix(self._tags.opening)
        return text.rstrip().rpartition("\n")[2]

    def _opens_reasoning(self, prompt: str) -> bool:
        return self._tags is not None and prompt.rstrip().endswith(self._tags.opening)

    def _check_nothing_is_lost(self, reply: Message, text: str) -> None:
        escaped = self.renderer.prepare(reply)
        # Some models, such as Llama, cannot say anything beside a tool call.
        fields = ["reasoning_content"] if reply.get("tool_calls") else ["reasoning_content", "content"]
        for field in fields:
            if escaped.get(field, "").strip() not in text:
                raise ValueError(f"the chat template drops a reply's `{field}`, or puts a stop token before its end")


@lru_cache(4)
def encoder_of(renderer: Renderer) -> ReplyEncoder:
    return ReplyEncoder(renderer)


def end_id(renderer: Renderer, after_call: bool = False) -> int:
    """Return the token that ends a reply: the template's own, the next message's first, or else the eos token."""
    endings = renderer.template.endings
    following = endings.before_tool if after_call else endings.before_user
    ids = renderer.encode(endings.at_end + following) + renderer.encode_text("")[-1:]
    return next((id for id in ids if id in renderer.stop_ids), ids[-1])


def _with_reasoning(message: Message, reasoning: str) -> Message:
    """Give a message this reasoning, under each name that templates read. An empty text removes it."""
    names = ("reasoning_content", "reasoning", "thinking")
    others = {key: value for key, value in message.items() if key not in names}
    return others | dict.fromkeys(names, reasoning) if reasoning else others
