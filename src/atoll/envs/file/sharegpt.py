"""Convert a row in ShareGPT's layout to TRL's.

Such a row has `conversations`, whose messages are like `{"from": "human", "value": "Hello"}`. LLaMA-Factory's additions
are read too: `system` and `tools` columns, tool calls, and a `chosen` and a `rejected` message.
"""

import re
from typing import Any

from atoll.tasks.formats import json_cell, parse_json

Row = dict[str, Any]

ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}  # Any other role keeps its name.
_MESSAGE_COLUMNS = ("conversations", "messages", "prompt", "completion", "chosen", "rejected")
_JSON_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](from|value|role|content)["']\s*:""")


def from_sharegpt(row: Row, pairs: bool) -> Row:
    """Return the row in TRL's layout. A row of any other layout is returned as it is. Raises `ValueError`."""
    columns = {name.strip().lower(): value for name, value in row.items() if value is not None}
    converted: Row = {}
    for key in _MESSAGE_COLUMNS:
        if key == "conversations" and not _needs_conversations(columns, pairs):
            continue
        # A plain-text prompt or answer may itself be JSON with a key called "from".
        may_be_json = key in ("conversations", "messages") or "conversations" in converted
        if messages := _read_messages(columns.get(key), key, may_be_json):
            converted[key] = messages
    if not converted:
        return row

    if "conversations" in converted:
        converted["prompt" if pairs else "messages"] = converted.pop("conversations")
    opening = converted.get("messages") or converted.get("prompt")
    if opening and columns.get("system") and opening[0].get("role") != "system":
        opening.insert(0, {"role": "system", "content": columns["system"]})
        converted["system"] = None
    if columns.get("tools"):
        converted["tools"] = _tools(columns["tools"])
    return {name: value for name, value in row.items() if name.strip().lower() not in converted} | converted


def _needs_conversations(columns: Row, pairs: bool) -> bool:
    """Return False if other columns already hold the conversation."""
    if pairs:
        chosen = columns.get("chosen")
        return "prompt" not in columns and not (isinstance(chosen, list) and len(chosen) > 1)
    return not columns.keys() & {"messages", "prompt", "text"}


def _read_messages(value: Any, key: str, may_be_json: bool) -> list[Row]:
    """Return a column's messages, or nothing if they are not ShareGPT's."""
    if isinstance(value, str) and may_be_json and _JSON_MESSAGES.match(value):
        value = json_cell(value, key)
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return []
    if all("from" in item and "role" not in item for item in items):
        return [_message(item, key) for item in items]
    return list(items) if key == "conversations" else []  # Some sets have ordinary messages under that name.


def _message(item: Row, key: str) -> Row:
    role, text = item["from"], item.get("value")
    if not isinstance(role, str) or not isinstance(text, str):
        raise ValueError(f"each message of `{key}` needs `from` and `value`, as text")
    if role == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": _calls(text, key)}
    message = {name: value for name, value in item.items() if name not in ("from", "value")}
    message |= {"role": ROLES.get(role, role), "content": text}
    if message["role"] != "assistant":  # These are never trained, so sets often give them the weight 0.
        message.pop("weight", None)
    return message


def _calls(text: str, key: str) -> list[Row]:
    try:
        calls = parse_json(text)
    except ValueError as error:
        raise ValueError(f"a `function_call` in `{key}` is not JSON: {error}") from None
    return [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]


def _tools(tools: Any) -> Any:
    """Wrap bare function schemas as OpenAI's API does. Whatever is malformed is left for `layouts.py` to refuse."""
    try:
        schemas = parse_json(tools) if isinstance(tools, str) else tools
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in schemas]
    except (ValueError, TypeError):
        return tools
