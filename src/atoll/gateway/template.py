"""A model's chat template, and what it can take. Each ability is found by trying it, so no family is named here."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from atoll.core.errors import describe
from atoll.core.records import Message, Tool
from atoll.gateway import marks
from atoll.gateway.parse import Call, split_calls

TOOLS_PROMPT = """You can call these tools:
{tools}

To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Its result comes back inside <tool_response> tags."""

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
    """Jinja's sandbox, with the same answers. Its checks would be most of the cost of a long history."""

    _safe: ClassVar[dict[tuple[type, str], bool]] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and not hasattr(dict, attribute):  # `message.role`
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._safe:  # Jinja's answer depends on nothing else
            self._safe[key] = super().is_safe_attribute(obj, attr, value)
        return self._safe[key]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _alternating(messages: Sequence[Message], prompt: bool) -> list[Message]:
    """Make the user and the assistant take turns, for a template that insists on it.

    The user's messages in a row are joined. Replies never are, since each must end where it was sampled to end: an
    empty message of the user's goes before a reply that follows none, and so before the next reply with `prompt`.
    """
    turns: list[Message] = []
    for message in [*messages, _ASSISTANT] if prompt else messages:
        before = turns[-1]["role"] if turns else "system"
        if message["role"] == before == "user":
            message = {"role": "user", "content": f"{turns.pop()['content']}\n\n{message['content']}"}
        elif message["role"] == "assistant" and before in ("system", "assistant"):
            turns.append({"role": "user", "content": ""})
        turns.append(message)
    return turns[:-1] if prompt else turns


class Template:
    """With `sees`, its messages' text may hold the marks of images, of which the last `max_images` are kept."""

    def __init__(
        self, source: str, variables: Mapping[str, Any], sees: bool = False, max_images: int | None = None
    ) -> None:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        environment.filters["tojson"] = to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        self._template = environment.from_string(source, dict(variables))
        self._max_images, self._only_blocks, self.image = max_images, False, ""
        self._only_blocks = sees and _USER["content"] not in self._try([_USER])
        if _USER["content"] not in self._run([_USER]):
            raise BadRequest("it leaves out the user's message")
        if sees:
            word = {"type": "text", "text": _USER["content"]}
            around = self._run([{"role": "user", "content": [word, {"type": "image"}, word]}]).split(word["text"])
            self.image = "".join(around[1:2])  # what it writes for one

        self.thinks = "</think>" in source
        self.bare_calls = "<tool_call>" not in source
        self._system = _SYSTEM["content"] in self._try([_SYSTEM, _USER])
        self._late_system = self._shows("system", "user", "system", "user", "assistant", "system", "user")
        self._any_order = self._shows("assistant", "user", "user", "assistant", "assistant", "user")
        calling = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        self._parallel = bool(self._try([_USER, {**calling, "tool_calls": [_CALL, _CALL]}, _RESULT, _RESULT], [_TOOL]))
        # Tools are native only if a call, as the template writes it, is one that we read back.
        text = self._try([_USER, calling, _RESULT], [_TOOL])
        written = text.partition(_USER["content"])[2]
        if self.bare_calls:
            written = written[written.find("{") : written.rfind("}") + 1]
        self.native_tools = (
            "probe-tool" in text
            and _RESULT["content"] in text
            and split_calls(written, [_TOOL], bare=self.bare_calls)[1][-1:] == [Call("probe", {"key": "value"})]
        )
        self.bare_calls &= self.native_tools
        # What follows a reply: at the end, before a user's message, and before a tool's result.
        self.endings = [
            self._try([_USER, _ASSISTANT, *rest], prompt=False).partition(_ASSISTANT["content"])[2]
            for rest in ([], [_USER], [_RESULT])
        ]

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), prompt: bool = True) -> str:
        """The prompt for the next reply. What the template has no place for is written into the messages."""
        if self._max_images:
            messages = marks.latest(messages, self._max_images)
        if tools and not self.native_tools:
            listing = TOOLS_PROMPT.format(tools="\n".join(to_json(tool["function"]) for tool in tools))
            if messages and messages[0]["role"] == "system":
                listing, messages = f"{messages[0]['content']}\n\n{listing}", messages[1:]
            messages, tools = [{"role": "system", "content": listing}, *messages], ()
        fitted: list[Message] = []
        recast = False
        for message in messages:
            fit = self._fit(message, fitted)
            joins, recast = recast or fit is not message, fit is not message
            if joins and fitted and fitted[-1]["role"] == fit["role"] != "assistant":
                fitted[-1] = {"role": fit["role"], "content": f"{fitted[-1]['content']}\n\n{fit['content']}"}
            else:
                fitted.append(fit)
        return self._run(fitted if self._any_order else _alternating(fitted, prompt), tools, prompt)

    def _fit(self, message: Message, before: list[Message]) -> Message:
        role, content, calls = message["role"], message["content"], message.get("tool_calls")
        if role == "system" and not (self._late_system if before else self._system):
            leading = len(before) == 1 and before[0]["role"] == "system"
            return {"role": "system" if leading else "user", "content": content}
        if role == "tool" and not self.native_tools:
            return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
        if calls and not (self.native_tools and (self._parallel or len(calls) == 1)):
            written = [f"<tool_call>\n{to_json(call['function'])}\n</tool_call>" for call in calls]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return {**rest, "content": "\n".join([content, *written] if content else written)}
        return message

    def _content(self, message: Message) -> Any:
        text = message["content"]
        if not isinstance(text, str):
            return text
        if message["role"] == "user" and marks.hashes(text):
            return marks.blocks(text)
        text = marks.inline(text, self.image)
        return [{"type": "text", "text": text}] if self._only_blocks else text

    def _run(self, messages: Sequence[Message], tools: Sequence[Tool] = (), prompt: bool = True) -> str:
        if self.image or self._only_blocks:
            messages = [{**message, "content": self._content(message)} for message in messages]
        try:
            return self._template.render(
                messages=messages, tools=list(tools) or None, documents=None, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is someone else's code
            raise BadRequest(f"the chat template refused the messages: {describe(error)}") from None

    def _shows(self, *roles: str) -> bool:
        """Whether the template takes messages with these roles, and leaves none out."""
        messages = [{"role": role, "content": f"probe-{number}"} for number, role in enumerate(roles)]
        text = self._try(messages)
        return all(message["content"] in text for message in messages)

    def _try(self, messages: Sequence[Message], tools: Sequence[Tool] = (), prompt: bool = True) -> str:
        try:
            return self._run(messages, tools, prompt)
        except BadRequest:
            return ""
