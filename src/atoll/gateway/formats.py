"""How model families mark reasoning and tool calls in a reply, as data.

The parser and the grammar are both made from these records, and `template.py` finds which of them a chat template
uses. So a new format is a new row. The `<tool_call>` formats, which every model may use, are in `parse.py`.
"""
# ruff: noqa: RUF001

import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ReasoningFormat:
    """A reply is `opening`, the reasoning, `closing`, and then the answer or the calls.

    In a format with *channels*, a reply is a series of messages, so the answer has marks of its own.
    """

    opening: str
    closing: str
    answer_opening: str = ""
    answer_closing: str = ""
    other_marks: tuple[str, ...] = ()  # these may also surround text that is meant for the user

    @property
    def has_channels(self) -> bool:
        return bool(self.answer_opening)

    def without_marks(self, text: str) -> str:
        """Return the text of the messages that remain in a reply, once its reasoning and its calls are taken out."""
        if not self.has_channels:
            return text
        marks = (self.closing, self.answer_opening.strip(), self.answer_closing, *self.other_marks)
        pieces = re.split("|".join(re.escape(mark) for mark in marks if mark), text)
        return "\n".join(piece.strip() for piece in pieces if piece.strip())


THINK = ReasoningFormat("<think>", "</think>")
# Each key is a text by which a template's source shows that it uses the format.
REASONING_FORMATS = {
    "</think>": THINK,
    "[THINK]": ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    "<channel|>": ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    "<|channel|>analysis": ReasoningFormat(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer_opening="<|channel|>final<|message|>",
        other_marks=("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>", "<|end|>"),
    ),
    "to=self": ReasoningFormat(  # Muse
        " to=self<|message|>",
        "<|eom|><|start|>assistant",
        answer_opening=" to=user<|message|>",
        other_marks=("<|message|>",),
    ),
    "<|content_thinking|>": ReasoningFormat(  # Inkling
        "<|content_thinking|>",
        "<|end_message|><|message_model|>",
        answer_opening="<|content_text|>",
        answer_closing="<|end_message|>",
    ),
}


@dataclass(frozen=True)
class CallFormat:
    """A reply's calls are `opening`, the calls with `separator` between them, and `closing`.

    One call is `head`, the arguments, and `tail`. In these texts NAME stands for the tool's name, and KEY for an
    argument's. The arguments are one JSON object, or `key=value` literals, or each in its own tags.
    """

    marker: str  # a text that only a call holds
    head: str
    tail: str = ""
    opening: str = ""
    separator: str = ""
    closing: str = ""
    parallel: bool = True  # a reply can make several calls
    head_pattern: str = ""  # a regex with the group `name`, if models write the head in more ways than their template

    arguments: Literal["json", "literals", "tags"] = "json"
    # These two are the texts before and after a value: one that is written as JSON, and a string with no escapes.
    around_json: tuple[str, str] = ("", "")
    around_string: tuple[str, str] | None = None
    comma: str = ""  # what stands between two arguments


def _dsml(prefix: str, outer: str) -> CallFormat:
    """Return a version of DeepSeek's markup. Each tag's name starts with `prefix`, and `outer` holds all the calls."""
    return CallFormat(
        "<｜DSML｜",
        opening=f"<{prefix}{outer}>\n",
        head=f'<{prefix}invoke name="NAME">',
        tail=f"\n</{prefix}invoke>",
        separator="\n",
        closing=f"\n</{prefix}{outer}>",
        arguments="tags",
        around_json=(f'\n<{prefix}parameter name="KEY" string="false">', f"</{prefix}parameter>"),
        around_string=(f'\n<{prefix}parameter name="KEY" string="true">', f"</{prefix}parameter>"),
    )


_DEEPSEEK_OPENING = "<｜tool▁calls▁begin｜>"
_DEEPSEEK_CLOSING = "<｜tool▁calls▁end｜>"
CALL_FORMATS = (
    CallFormat("[TOOL_CALLS]", head="[TOOL_CALLS]NAME[ARGS]"),  # Mistral
    CallFormat(  # DeepSeek V3 and R1
        _DEEPSEEK_OPENING,
        opening=_DEEPSEEK_OPENING,
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        separator="\n",
        closing=_DEEPSEEK_CLOSING,
    ),
    CallFormat(  # DeepSeek V3.1
        _DEEPSEEK_OPENING,
        opening=_DEEPSEEK_OPENING,
        head="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
        tail="<｜tool▁call▁end｜>",
        closing=_DEEPSEEK_CLOSING,
    ),
    _dsml("｜DSML｜", "function_calls"),  # DeepSeek V3.2
    _dsml("｜DSML｜", "tool_calls"),  # DeepSeek V4
    _dsml("｜DSML｜ ", "calls"),  # DeepSeek V4.1
    CallFormat(  # MiniMax M2
        "<minimax:tool_call>",
        opening="<minimax:tool_call>\n",
        head='<invoke name="NAME">',
        tail="\n</invoke>",
        separator="\n",
        closing="\n</minimax:tool_call>",
        arguments="tags",
        around_json=('\n<parameter name="KEY">', "</parameter>"),
        around_string=('\n<parameter name="KEY">', "</parameter>"),
    ),
    CallFormat(  # gpt-oss, which may name the tool before or after the channel
        "to=functions.",
        head=" to=functions.NAME<|channel|>commentary json<|message|>",
        head_pattern=r"(?:<\|channel\|>\w+ )?to=functions\.(?P<name>[^\s<]++)"
        r"(?:[\w ]|<\|channel\|>|<\|constrain\|>){0,40}<\|message\|>",
        parallel=False,
    ),
    CallFormat(  # Gemma 4
        "<|tool_call>",
        head="<|tool_call>call:NAME{",
        tail="}<tool_call|>",
        arguments="literals",
        around_json=("KEY:", ""),
        around_string=('KEY:<|"|>', '<|"|>'),
        comma=",",
    ),
    CallFormat(  # LFM2
        "<|tool_call_start|>",
        opening="<|tool_call_start|>[",
        head="NAME(",
        tail=")",
        separator=", ",
        closing="]<|tool_call_end|>",
        arguments="literals",
        around_json=("KEY=", ""),
        comma=", ",
    ),
    CallFormat(  # OLMo 3 Instruct
        "<function_calls>",
        opening="<function_calls>",
        head="NAME(",
        tail=")",
        separator="\n",
        closing="</function_calls>",
        arguments="literals",
        around_json=("KEY=", ""),
        comma=", ",
    ),
    CallFormat(  # Muse
        "<atem:function_calls>",
        head=' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">',
        tail="\n</atem:invoke>\n</atem:function_calls>",
        separator="<|eom|><|start|>assistant",
        arguments="tags",
        around_json=('\n<atem:parameter name="KEY">', "</atem:parameter>"),
        around_string=('\n<atem:parameter name="KEY">', "</atem:parameter>"),
    ),
    CallFormat(  # Inkling
        "<|content_invoke_tool_json|>",
        head='NAME<|content_invoke_tool_json|>{"name":"NAME","args":',
        tail="}<|end_message|>",
        separator="<|message_model|>",
    ),
)
