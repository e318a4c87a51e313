"""The constraints that a request puts on the form of its reply."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ReplyFormat:
    """The three APIs' `tool_choice`, `strict` tools and JSON formats, in one record. The default allows any reply."""

    must_call: bool = False  # the reply has to call a tool
    allowed: tuple[str, ...] | None = None  # the names of the tools that it may call, or None for all that are offered
    strict: tuple[str, ...] = ()  # the names of the tools whose arguments have to fit their schema
    parallel: bool = True  # it may make more than one call
    schema: dict[str, Any] | None = None  # what a reply without a call has to fit; JSON mode is {"type": "object"}

    @property
    def needs_grammar(self) -> bool:
        """`parallel` alone needs none, since the reply can simply end with its first call."""
        return self.must_call or self.allowed is not None or bool(self.strict) or self.schema is not None
