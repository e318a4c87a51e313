"""A model's chat template, adapted to take any conversation.

Templates differ in which roles, orders and tools they support. Each ability is found by rendering a probe, so no
model family is named here.
"""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from atoll.core.errors import describe
from atoll.core.records import Message, Tool
from atoll.gateway import image_markers
from atoll.gateway.parse import Call, split_calls

TOOLS_PROMPT = """You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Its result comes back inside <tool_response> tags."""

# These are the parts of the probes.
_SYSTEM = {"role": "system", "content": "probe-system"}
_USER = {"role": "user", "content": "probe-user"}
_ASSISTANT = {"role": "assistant", "content": "probe-assistant"}
_RESULT = {"role": "tool", "tool_call_id": "call_0", "content": "probe-result"}
_CALL = {"id": "call_0", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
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


def _with_tools_in_prompt(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Describe the tools in the system message, for a template that takes none."""
    description = TOOLS_PROMPT.format(tools="\n".join(to_json(tool["function"]) for tool in tools))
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
    """With `takes_images`, a message's text may hold image markers, of which the last `max_images` are kept."""

    def __init__(
        self, source: str, variables: Mapping[str, Any], takes_images: bool = False, max_images: int | None = None
    ) -> None:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        environment.filters["tojson"] = to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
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

        self.has_reasoning = "</think>" in source
        self._takes_system = _SYSTEM["content"] in self._try_render([_SYSTEM, _USER])
        self._takes_late_system = self._takes_roles("system", "user", "system", "user", "assistant", "system", "user")
        self._takes_any_order = self._takes_roles("assistant", "user", "user", "assistant", "assistant", "user")
        two_calls = {"role": "assistant", "content": "", "tool_calls": [_CALL, _CALL]}
        self._takes_parallel_calls = bool(self._try_render([_USER, two_calls, _RESULT, _RESULT], [_TOOL]))
        has_no_call_tag = "<tool_call>" not in source
        self.native_tools = self._probe_native_tools(bare=has_no_call_tag)
        self.bare_calls = has_no_call_tag and self.native_tools  # a call is JSON with no tag round it, as in Llama
        self.endings = Endings(self._probe_ending(), self._probe_ending(_USER), self._probe_ending(_RESULT))

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), prompt: bool = True) -> str:
        """Render a conversation. With `prompt`, the text ends with the opening of the next reply.

        Whatever the template does not support, such as tools or a system role, is written into ordinary messages.
        """
        if self._max_images:
            messages = image_markers.keep_last(messages, self._max_images)
        if tools and not self.native_tools:
            messages = _with_tools_in_prompt(messages, tools)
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
        if role == "tool" and not self.native_tools:
            return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        calls = message.get("tool_calls")
        if calls and not (self.native_tools and (self._takes_parallel_calls or len(calls) == 1)):
            written = [f"<tool_call>\n{to_json(call['function'])}\n</tool_call>" for call in calls]
            other_fields = {key: value for key, value in message.items() if key != "tool_calls"}
            return {**other_fields, "content": "\n".join([content, *written] if content else written)}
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
        text = self._try_render([_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, _RESULT], [_TOOL])
        if "probe-tool" not in text or _RESULT["content"] not in text:
            return False
        written = text.partition(_USER["content"])[2]
        if bare:
            written = written[written.find("{") : written.rfind("}") + 1]
        _, calls = split_calls(written, [_TOOL], bare=bare)
        return calls[-1:] == [Call("probe", {"key": "value"})]

    def _probe_ending(self, *following: Message) -> str:
        text = self._try_render([_USER, _ASSISTANT, *following], prompt=False)
        return text.partition(_ASSISTANT["content"])[2]
