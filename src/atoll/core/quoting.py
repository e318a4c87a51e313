"""Show the policy's text to another model, such as a judge, so that it stays data."""

import json
import re
from typing import Any

# A server turns text such as <|im_end|>, </s> or [INST] into its model's control token, even inside a JSON string, and
# the policy could so end the message that quotes it. This matches the first character of any such text, and the line
# breaks that JSON leaves as they are.
_UNSAFE = re.compile(r"<(?=[|\uff5c]|[^\s<>]{1,60}>)|\[(?=[/|]?[A-Za-z_]{3,60}\|?\])|[\x85\u2028\u2029]")


def quoted(value: Any) -> str:
    """Return the value as JSON in which no string can start a line, or spell a chat template's control token."""
    text = json.dumps(value, ensure_ascii=False, indent=1, default=str)
    escaped = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return escaped.encode(errors="replace").decode()  # a server would refuse a lone surrogate


def shorten(text: str, limit: int) -> str:
    """Cut out the middle of a text that is too long."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}[{len(text) - limit} characters left out]{text[len(text) - limit // 2 :]}"
