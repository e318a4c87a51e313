"""Convert rows in TRL's dataset layouts, or in ShareGPT's, to one standard layout.

A standard row has a `prompt`, a list of the `answers` that follow it, and `tools`. A preference pair has two answers,
and a row that only has a prompt has none. The prompt and each answer are lists of chat messages. The exception is a
`raw` row: each of its answers is a whole text, which goes through no chat template.

A row that cannot be converted raises `ValueError`.
"""

from typing import Any

from atoll.core.images import PLACEHOLDER, image_location, is_image_block
from atoll.core.prefixes import common_length
from atoll.core.records import Message
from atoll.envs.file.sharegpt import from_sharegpt
from atoll.gateway.wire.chat import Chat
from atoll.tasks.formats import parse_json
from atoll.tasks.images import image_columns
from atoll.tasks.values import as_messages

Row = dict[str, Any]

# Every layout has at least one of these.
MAIN_COLUMNS = ("prompt", "messages", "conversations", "chosen", "rejected", "text")
KNOWN_COLUMNS = ("prompt", "messages", "chosen", "rejected", "text", "completion", "tools")
# Ignoring these columns would change the meaning of a row. Each has the advice that the user is given.
UNSUPPORTED_COLUMNS = {"system": "put it in the messages", "chat_template_kwargs": "use chat.options"}


def to_standard_row(row: Row, pairs: bool, trains: bool = False) -> Row:
    """Convert one row. With `pairs`, it must have a `chosen` and a `rejected` answer."""
    if trains and row.get("split") == "eval" and "task_id" in row:  # as `atoll export` marks it
        raise ValueError("it was exported from a held-out task, and training on it would spoil the verdict")
    row = from_sharegpt(row, pairs)
    columns = _known_columns(row)
    _refuse_unsupported(row, columns)
    row_with_prompt = row | {"prompt": columns.get("prompt") or columns.get("messages")}
    images = {key: row[key] for key in image_columns(row_with_prompt)}
    if images:
        columns = {key: _with_placeholders(value) for key, value in columns.items()}
        if not (columns.keys() & {"prompt", "messages"} or isinstance(columns.get("chosen"), list)):
            raise ValueError("a row with an image needs `prompt` or `messages`")

    identity = {"id": row["id"]} if "id" in row else {}
    is_export = "task_id" in row and "task_hash" in row
    if is_export:
        identity["task_hash"] = row["task_hash"]
    row_has = f"{', '.join(row) or 'nothing':.200}"
    answer_keys = _answer_keys(columns, pairs)
    if missing := [key for key in answer_keys if key not in columns]:
        raise ValueError(f"a pair needs both sides, but `{missing[0]}` is missing or empty; the row has {row_has}")
    if raw_row := _raw_row(columns, answer_keys, pairs):
        return identity | raw_row
    if "prompt" not in columns and answer_keys in ([], ["completion"]):
        layouts = "`messages`, `conversations`, `prompt` and `completion`, or `text`"
        raise ValueError(f"a row needs {layouts}; this has {row_has}")

    if is_export and answer_keys == ["messages"] and row.get("prompt_messages") not in (None, ""):
        columns |= _split_messages(columns["messages"], row["prompt_messages"])
        answer_keys = ["completion"]
    prompt, answers = _prompt_and_answers(columns, answer_keys, pairs)
    if images and any(PLACEHOLDER in message["content"] for answer in answers for message in answer):
        raise ValueError("a row's images must come before the assistant's first message")
    tools = _tools(columns.get("tools", []), prompt)
    return identity | images | {"prompt": prompt, "answers": answers, "tools": tools}


def _known_columns(row: Row) -> Row:
    """Return those of `KNOWN_COLUMNS` that the row has, in any case and spacing, and that are not empty."""
    columns = {}
    for name, value in row.items():
        key = name.strip().lower()
        if key in KNOWN_COLUMNS:
            columns[key] = as_messages(value, key)
    if isinstance(columns.get("prompt"), str) and _is_empty(columns["prompt"]):
        raise ValueError("`prompt` is empty")
    return {key: value for key, value in columns.items() if not _is_empty(value)}


def _is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else bool(value == [])


def _refuse_unsupported(row: Row, columns: Row) -> None:
    """Refuse anything that would change the meaning of the row if it were silently ignored."""
    all_columns = {name.strip().lower(): value for name, value in row.items()}
    if "completion" in columns and str(all_columns.get("label")).strip().lower() in ("false", "0"):
        raise ValueError("`label` is false, so this answer is a bad one: leave such rows out")
    for key, advice in UNSUPPORTED_COLUMNS.items():
        if all_columns.get(key):
            raise ValueError(f"`{key}` is not read: {advice}")
    if isinstance(columns.get("text"), list | dict) and not columns.keys() & {"completion", "messages", "chosen"}:
        raise ValueError("`text` must be text")
    for key, value in columns.items():
        if isinstance(value, list) and any(isinstance(item, dict) and item.get("weight") == 0 for item in value):
            raise ValueError(f"a message of `{key}` has weight 0, but every assistant message there is trained")


def _answer_keys(columns: Row, pairs: bool) -> list[str]:
    """Return the columns that the answers come from."""
    if pairs:
        return ["chosen", "rejected"]
    for key in ("completion", "messages"):
        if key in columns:
            return [key]
    return []


def _split_messages(messages: Any, count: Any) -> Row:
    """Divide a conversation after its first `count` messages, whose replies are then not trained on."""
    text = str(count).removesuffix(".0")  # a table with empty cells has floats
    if not (isinstance(messages, list) and text.isdecimal() and 0 < int(text) < len(messages)):
        raise ValueError(f"`prompt_messages` must be the number of `messages` before the answer, not {count!r:.40}")
    return {"prompt": messages[: int(text)], "completion": messages[int(text) :]}


def _raw_row(columns: Row, answer_keys: list[str], pairs: bool) -> Row | None:
    """Return the standard row for plain text that has no prompt, or None for any other layout."""
    if not answer_keys and "text" in columns:
        text = str(columns["text"])
        return {"prompt": text, "answers": [text], "raw": True}
    if pairs and "prompt" not in columns and all(isinstance(columns[key], str) for key in answer_keys):
        chosen, rejected = columns["chosen"], columns["rejected"]
        if chosen.split()[0] != rejected.split()[0]:
            raise ValueError("there is no `prompt`, and `chosen` and `rejected` do not start with the same words")
        return {"prompt": chosen, "answers": [chosen, rejected], "raw": True}
    return None


def _prompt_and_answers(columns: Row, answer_keys: list[str], pairs: bool) -> tuple[list[Message], list[list[Message]]]:
    prompt = _messages(columns, "prompt", "user")
    answers = [_messages(columns, key, "assistant") for key in answer_keys]

    # Many sets have a `prompt` as text beside conversations that hold it already.
    are_conversations = bool(answers) and all(answer[0]["role"] in ("system", "user") for answer in answers)
    if answer_keys == ["messages"] or (are_conversations and isinstance(columns.get("prompt", ""), str)):
        prompt_length = common_length(answers[0][:-1], answers[1][:-1]) if pairs else 1
        prompt = answers[0][:prompt_length]
        answers = [answer[prompt_length:] for answer in answers]
        if not prompt:
            raise ValueError("there is no `prompt`, and `chosen` and `rejected` do not start with the same message")

    for key, answer in zip(answer_keys, answers, strict=True):
        if not any(message["role"] == "assistant" for message in answer):
            raise ValueError(f"`{key}` has no message from the assistant after the prompt")
    if answers and not pairs:
        # All that comes before the assistant's first message belongs to the prompt.
        while answers[0][0]["role"] != "assistant":
            prompt.append(answers[0].pop(0))
    return prompt, answers


def _messages(columns: Row, key: str, role: str) -> list[Message]:
    """Read a column as the gateway reads a request's messages. Plain text becomes one message with this `role`."""
    value = columns.get(key)
    if value is None:
        return []
    if isinstance(value, str | int | float) and key != "messages":
        return [{"role": role, "content": str(value)}]
    if isinstance(value, dict):
        value = [value]
    try:
        messages = Chat({"messages": value}).request.messages
    except ValueError as error:
        raise ValueError(f"`{key}` is not a list of chat messages: {error}") from None
    if any(isinstance(message["content"], list) for message in messages):
        raise ValueError(f"`{key}` holds an image: put it in an `image` or `images` column")
    for number, message in enumerate(value, 1):
        if message.get("content") is None and not message.get("tool_calls"):
            raise ValueError(f"message {number} of `{key}` needs `content`, as text")
    for message, given in zip(messages, value, strict=True):
        # Sets that were made for gpt-oss have this name for the reasoning.
        if message["role"] == "assistant" and isinstance(given.get("thinking"), str):
            message["reasoning_content"] = message.get("reasoning_content") or given["thinking"]
    return [{field: item for field, item in message.items() if item or field == "content"} for message in messages]


def _tools(tools: Any, prompt: list[Message]) -> list[Any]:
    try:
        schemas = parse_json(tools) if isinstance(tools, str) else tools
        return Chat({"messages": prompt, "tools": schemas}).request.tools
    except ValueError as error:
        raise ValueError(f"`tools` is not a list of function schemas: {error}") from None


def _with_placeholders(column: Any) -> Any:
    """Replace the empty blocks with which TRL marks the places of a row's images by atoll's placeholder."""
    return [_message_with_placeholders(message) for message in column] if isinstance(column, list) else column


def _message_with_placeholders(message: Any) -> Any:
    blocks = message.get("content") if isinstance(message, dict) else None
    if not isinstance(blocks, list):
        return message
    texts = [_block_text(block) for block in blocks]
    if PLACEHOLDER in texts and all(isinstance(text, str) for text in texts):
        return message | {"content": "".join(texts)}
    return message


def _block_text(block: Any) -> Any:
    if is_image_block(block):
        return None if image_location(block) else PLACEHOLDER
    return block.get("text") if isinstance(block, dict) else None
