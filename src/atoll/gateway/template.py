"""A model's chat template, adapted to take any conversation.

Templates differ in which roles, orders and tools they support. Each ability is found by rendering a probe, so no
model family is named here.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from atoll.core.errors import describe
from atoll.core.records import Message, Tool
from atoll.gateway import image_markers
from atoll.gateway.formats import CALL_FORMATS, REASONING_FORMATS, THINK, CallFormat, ReasoningFormat
from atoll.gateway.own_calls import split_own_calls
from atoll.gateway.parse import Call, split_calls

TOOLS_PROMPT = """You can call these tools:
{tools}

To call one, write:
{example}"""
_EXAMPLE_CALL = {"name": "the tool's name", "arguments": {"an argument's name": "its value"}}
# Some templates print today's date. It is fixed, so that a prompt is the same on every day and on every machine.
TODAY = datetime(2026, 1, 1)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # the fields that templates take reasoning from

# These are the parts of the probes.
_SYSTEM = {"role": "system", "content": "probe-system"}
_USER = {"role": "user", "content": "probe-user"}
_ASSISTANT = {"role": "assistant", "content": "probe-assistant"}
_RESULT = {"role": "tool", "tool_call_id": "call_0", "content": "probe-result"}
_CALL = {"id": "call_0", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_THOUGHT = "probe-thought"
_ARGUMENT = "probe-argument"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "probe-tool", "parameters": _SCHEMA}}


class BadRequest(ValueError):
    """A request that cannot be served as it stands."""


class _Generation(Extension):
    """`{% generation %}` marks text for transformers' loss masks, and adds nothing to it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox with faster checks, which would otherwise be most of the cost of rendering a long history."""

    _safe: ClassVar[dict[tuple[type, str], bool]] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and not hasattr(dict, attribute):  # `message.role`
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr  # Jinja's answer depends on nothing else
        if key not in self._safe:
            self._safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._safe[key]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _alternating(messages: Sequence[Message], prompt: bool) -> list[Message]:
    """Make the user and the assistant take turns, for a template that insists on it.

    Consecutive user messages are joined. Replies never are, since each must end where it was sampled to end. Instead,
    an empty user message goes before any reply that lacks one. With `prompt`, that includes the reply to come.
    """
    result: list[Message] = []
    with_next_reply = [*messages, _ASSISTANT] if prompt else messages
    for message in with_next_reply:
        previous_role = result[-1]["role"] if result else "system"
        if message["role"] == previous_role == "user":
            message = _joined(result.pop(), message)
        elif message["role"] == "assistant" and previous_role in ("system", "assistant"):
            result.append({"role": "user", "content": ""})
        result.append(message)
    return result[:-1] if prompt else result


def _joined(first: Message, second: Message) -> Message:
    return {"role": second["role"], "content": f"{first['content']}\n\n{second['content']}"}


def _write_calls(functions: Sequence[dict[str, Any]], syntax: CallFormat | None) -> str:
    """Write calls as text, in a format whose arguments are JSON, or else in `<tool_call>` tags."""
    if not syntax:
        return "\n".join(f"<tool_call>\n{to_json(function)}\n</tool_call>" for function in functions)
    calls = (syntax.head.replace("NAME", call["name"]) + to_json(call["arguments"]) + syntax.tail for call in functions)
    return syntax.opening + syntax.separator.join(calls) + syntax.closing


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    return {**call, "function": {**call["function"], "arguments": to_json(call["function"]["arguments"])}}


def _with_tools_in_prompt(
    messages: Sequence[Message], tools: Sequence[Tool], syntax: CallFormat | None
) -> list[Message]:
    """Describe the tools in the system message, for a template that takes none."""
    example = _write_calls([_EXAMPLE_CALL], syntax)
    if not syntax:
        example += "\nIts result comes back inside <tool_response> tags."
    description = TOOLS_PROMPT.format(tools="\n".join(to_json(tool["function"]) for tool in tools), example=example)
    system = {"role": "system", "content": description}
    if messages and messages[0]["role"] == "system":
        return [_joined(messages[0], system), *messages[1:]]
    return [system, *messages]


class Endings(NamedTuple):
    """The text that a template writes after a reply, depending on what comes next."""

    at_end: str
    before_user: str
    before_tool: str


class Template:
    """With `takes_images`, a message's text may hold image markers, of which the last `max_images` are kept.

    `tokens` are the texts of the tokenizer's added tokens.
    """

    def __init__(
        self,
        source: str,
        variables: Mapping[str, Any],
        takes_images: bool = False,
        max_images: int | None = None,
        tokens: Collection[str] = (),
    ) -> None:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        environment.filters["tojson"] = to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=TODAY.strftime)
        self._template = environment.from_string(source, dict(variables))
        self._max_images = max_images

        # Rendering reads these two, so they need a value before the first probe.
        self._needs_blocks = False  # it takes content only as a list of blocks
        self.image_text = ""  # what it writes for one image
        if takes_images:
            self._needs_blocks = _USER["content"] not in self._try_render([_USER])
        if _USER["content"] not in self._render([_USER]):
            raise BadRequest("it leaves out the user's message")
        if takes_images:
            self.image_text = self._probe_image_text()

        self._reasoning_key = self._probe_reasoning_key()
        self.reasoning_format = self._probe_reasoning_format(source)
        self.has_reasoning = self.reasoning_format is not None
        self._takes_system = _SYSTEM["content"] in self._try_render([_SYSTEM, _USER])
        self._takes_late_system = self._takes_roles("system", "user", "system", "user", "assistant", "system", "user")
        self._takes_any_order = self._takes_roles("assistant", "user", "user", "assistant", "assistant", "user")
        has_no_call_tag = "<tool_call>" not in source
        self.native_tools = self._probe_native_tools(bare=has_no_call_tag)  # it shows the tools that are offered
        self.bare_calls = has_no_call_tag and self.native_tools  # a call is JSON with no tag round it, as in Llama
        self.call_format: CallFormat | None = None  # None if calls are in one of the formats of `parse.py`
        self.after_calls = ""  # what it writes after a reply's calls in that format
        self._writes_calls = self.native_tools
        self._arguments_as_text = False  # it takes a call's arguments only as a string of JSON
        if not self.native_tools:
            self._probe_call_format(tokens)
        # Why no tools can be offered. It is empty unless the template writes calls that no parser of ours can read.
        self.tools_problem = "" if self.native_tools or self.call_format else self._probe_unreadable_calls()
        self._probe_call_abilities()
        self.endings = Endings(self._probe_ending(), self._probe_ending(_USER), self._probe_ending(_RESULT))

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), prompt: bool = True) -> str:
        """Render a conversation. With `prompt`, the text ends with the opening of the next reply.

        Whatever the template does not support, such as tools or a system role, is written into ordinary messages.
        """
        if tools and self.tools_problem:
            raise BadRequest(self.tools_problem)
        if self._max_images:
            messages = image_markers.keep_last(messages, self._max_images)
        if tools and not self.native_tools:
            messages = _with_tools_in_prompt(messages, tools, self.call_format)
            tools = ()
        adapted: list[Message] = []
        previous_changed = False
        for original in messages:
            message = self._adapt(original, adapted)
            changed = message is not original
            repeats_role = bool(adapted) and adapted[-1]["role"] == message["role"]
            # Where adapting has put two messages of one role in a row, they are joined.
            if (changed or previous_changed) and repeats_role and message["role"] != "assistant":
                adapted[-1] = _joined(adapted[-1], message)
            else:
                adapted.append(message)
            previous_changed = changed
        if not self._takes_any_order:
            adapted = _alternating(adapted, prompt)
        return self._render(adapted, tools, prompt)

    def _adapt(self, message: Message, earlier: list[Message]) -> Message:
        """Return the message itself if the template supports it, and otherwise a replacement."""
        role, content = message["role"], message["content"]
        takes_system_here = self._takes_late_system if earlier else self._takes_system
        if role == "system" and not takes_system_here:
            follows_first_system = len(earlier) == 1 and earlier[0]["role"] == "system"
            return {"role": "system" if follows_first_system else "user", "content": content}
        if role == "tool" and not self._takes_result_after(earlier):
            return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        return self._adapt_reply(message) if role == "assistant" else message

    def _takes_result_after(self, earlier: list[Message]) -> bool:
        if not self.call_format:
            return self.native_tools
        caller = next((message for message in reversed(earlier) if message["role"] != "tool"), _USER)
        if caller.get("tool_calls"):
            return True
        return self._takes_result_of_text and self.call_format.marker in (caller["content"] or "")

    def _adapt_reply(self, message: Message) -> Message:
        content, calls = message["content"] or "", message.get("tool_calls")
        if calls and not (self._writes_calls and (self._takes_parallel_calls or len(calls) == 1)):
            syntax = None if self._writes_calls else self.call_format
            written = _write_calls([call["function"] for call in calls], syntax)
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = f"{content}\n{written}" if content and not syntax else content + written
        elif calls and self.call_format:
            if self._arguments_as_text:
                message = {**message, "tool_calls": [_with_arguments_as_text(call) for call in calls]}
            if content and not self._takes_text_before_calls:
                reasoning = f"{message.get('reasoning_content') or ''}\n{content}".lstrip()
                message = {**message, "content": ""} | dict.fromkeys(_REASONING_KEYS, reasoning)
        if self._reasoning_key != "reasoning_content" and message.get("reasoning_content"):
            return {**message, self._reasoning_key: message["reasoning_content"]}
        return message

    def _content_with_images(self, message: Message) -> Any:
        text = message["content"]
        if not isinstance(text, str):
            return text
        if message["role"] == "user" and image_markers.hashes(text):
            return image_markers.to_blocks(text)
        text = image_markers.insert_placeholders(text, self.image_text)
        return [{"type": "text", "text": text}] if self._needs_blocks else text

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), prompt: bool = True) -> str:
        if self.image_text or self._needs_blocks:
            messages = [{**message, "content": self._content_with_images(message)} for message in messages]
        try:
            return self._template.render(
                messages=messages, tools=list(tools) or None, documents=None, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is someone else's code
            raise BadRequest(f"the chat template refused the messages: {describe(error)}") from None

    def _try_render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), prompt: bool = True) -> str:
        """Render a probe. The text is empty if the template refuses it."""
        try:
            return self._render(messages, tools, prompt)
        except BadRequest:
            return ""

    def _takes_roles(self, *roles: str) -> bool:
        """Return whether the template takes messages with these roles, and leaves none out."""
        messages = [{"role": role, "content": f"probe-{number}"} for number, role in enumerate(roles)]
        text = self._try_render(messages)
        return all(message["content"] in text for message in messages)

    def _probe_image_text(self) -> str:
        word = {"type": "text", "text": _USER["content"]}
        pieces = self._render([{"role": "user", "content": [word, {"type": "image"}, word]}]).split(word["text"])
        return pieces[1] if len(pieces) > 1 else ""

    def _probe_native_tools(self, bare: bool) -> bool:
        """Return whether the template shows tools and their results, and writes a call that our parser reads back."""
        text = self._try_render([_USER, _CALLING, _RESULT], [_TOOL])
        if "probe-tool" not in text or _RESULT["content"] not in text:
            return False
        written = text.partition(_USER["content"])[2]
        if bare:
            written = written[written.find("{") : written.rfind("}") + 1]
        _, calls = split_calls(written, [_TOOL], bare=bare)
        return calls[-1:] == [Call("probe", {"key": "value"})]

    def _probe_call_format(self, tokens: Collection[str]) -> None:
        """Find the format in which the template writes calls, if it is one of `CALL_FORMATS`."""
        as_text = {**_CALLING, "tool_calls": [_with_arguments_as_text(_CALL)]}
        # The oldest DeepSeek templates write calls only for a reply with no content, so we write them in its content.
        for reply in (_CALLING, as_text, {**as_text, "content": None}):
            text = self._try_render([_USER, reply, _RESULT], [_TOOL])
            written = text.partition(_USER["content"])[2]
            if _RESULT["content"] not in written:
                continue
            for syntax in CALL_FORMATS:
                calls = split_own_calls(written, syntax, [_TOOL], cut=False)[1]
                if calls[:1] != [Call("probe", {"key": "value"})]:
                    continue
                shows_tools = "probe-tool" in text
                # A distilled model may have its teacher's template, and none of the tokens for calls.
                if not shows_tools and (syntax.marker not in tokens or syntax.arguments != "json"):
                    continue
                self.call_format = syntax
                self.native_tools = shows_tools
                self._writes_calls = reply["content"] is not None
                if self._writes_calls:
                    self.after_calls = written[calls[0].end :].removeprefix(syntax.closing)
                self._arguments_as_text = reply is not _CALLING
                return

    def _probe_unreadable_calls(self) -> str:
        """Return a refusal if the template shows tools and writes calls. The model was trained on that format."""
        call_id = "probe0001"  # Mistral's older templates take only ids of nine letters and digits
        call = {**_CALL, "id": call_id, "function": {"name": "probe", "arguments": {"key": _ARGUMENT}}}
        for each in (call, _with_arguments_as_text(call)):
            messages: list[Message] = [_USER, {**_CALLING, "tool_calls": [each]}, {**_RESULT, "tool_call_id": call_id}]
            text = self._try_render(messages, [_TOOL])
            written = text.partition(_USER["content"])[2].partition(_RESULT["content"])[0]
            if "probe-tool" in text and _ARGUMENT in written:
                return (
                    f"the chat template writes tool calls in a format that atoll cannot read: {written[-300:]!r}. "
                    "Offer no tools, or set chat.template to a template with another format, which training must teach"
                )
        return ""

    def _probe_call_abilities(self) -> None:
        call = _with_arguments_as_text(_CALL) if self._arguments_as_text else _CALL
        two_calls = {**_CALLING, "tool_calls": [call, call]}
        self._takes_parallel_calls = bool(self._try_render([_USER, two_calls, _RESULT, _RESULT], [_TOOL]))
        if not self.call_format:
            return
        self._takes_parallel_calls &= self.call_format.parallel
        self._takes_result_of_text = _RESULT["content"] in self._try_render([_USER, _ASSISTANT, _RESULT])
        reply = {**_ASSISTANT, self._reasoning_key: _THOUGHT, "tool_calls": [call]}
        written = self._try_render([_USER, reply, _RESULT], [_TOOL]).partition(_USER["content"])[2]
        self._takes_text_before_calls = _ASSISTANT["content"] in written.partition(self.call_format.marker)[0]

    def _probe_reasoning_key(self) -> str:
        """Return the field of a message from which the template takes the reasoning."""
        for key in _REASONING_KEYS:
            if _THOUGHT in self._try_render([_USER, {**_ASSISTANT, key: _THOUGHT}], prompt=False):
                return key
        return "reasoning_content"

    def _probe_reasoning_format(self, source: str) -> ReasoningFormat | None:
        """Return the known format that the source names, or else the marks that the template puts round reasoning."""
        for sign, marks in REASONING_FORMATS.items():
            if sign in source:
                return marks
        if self._render([_USER]).rstrip().endswith(THINK.opening):
            return THINK
        text = self._try_render([_USER, {**_ASSISTANT, self._reasoning_key: _THOUGHT}], prompt=False)
        before, _, after = text.partition(_THOUGHT)
        closing = after.rpartition(_ASSISTANT["content"])[0].strip()
        if not closing:
            return None
        opening = re.search(r"(<[^<>]+>|\[[^\[\]]+\])\s*\Z", before)
        if not opening:
            raise BadRequest("it opens a reply's reasoning with no tag, so reasoning cannot be told from the answer")
        return ReasoningFormat(opening[1], closing)

    def _probe_ending(self, *following: Message) -> str:
        text = self._try_render([_USER, _ASSISTANT, *following], prompt=False)
        ending = text.partition(_ASSISTANT["content"])[2]
        return ending.removeprefix(self.reasoning_format.answer_closing) if self.reasoning_format else ending
