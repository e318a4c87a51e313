"""Rows in TRL's layouts become turns, as if the model had sampled them.

Every layout is first recast as a `prompt`, the `answers` that follow it (two for a pair), and `tools`.
"""

from collections.abc import Sequence
from typing import Any

from atoll.core.images import PLACEHOLDER, is_image_block, location
from atoll.core.records import Message, Task, Turn
from atoll.gateway.render import Renderer
from atoll.gateway.wire.chat import Chat
from atoll.tasks.formats import parse_json
from atoll.tasks.pictures import columns_of
from atoll.tasks.read import as_messages

LEADS = ("prompt", "messages", "chosen", "rejected", "text")
KEYS = (*LEADS, "completion", "tools")


def recast(row: dict[str, Any], pairs: bool) -> dict[str, Any]:
    """Raises `ValueError`. Text with no prompt is `raw`: it goes through no template."""
    given = {key: as_messages(value, key) for name, value in row.items() if (key := name.strip().lower()) in KEYS}
    if isinstance(given.get("prompt"), str) and not given["prompt"].strip():
        raise ValueError("`prompt` is empty")
    given = {key: value for key, value in given.items() if (value.strip() if isinstance(value, str) else value != [])}
    found, kept = ", ".join(row) or "nothing", {"id": row["id"]} if "id" in row else {}
    _refuse_unheeded(row, given)
    if pictures := {
        key: row[key] for key in columns_of(row | {"prompt": given.get("prompt") or given.get("messages")})
    }:
        given = {key: _with_placeholders(value) for key, value in given.items()}
    if pictures and not (given.keys() & {"prompt", "messages"} or isinstance(given.get("chosen"), list)):
        raise ValueError("a row with an image needs `prompt` or `messages`")
    names = ["chosen", "rejected"] if pairs else [key for key in ("completion", "messages") if key in given][:1]
    if missing := [name for name in names if name not in given]:
        raise ValueError(f"a pair needs both sides, but `{missing[0]}` is missing or empty; the row has {found:.200}")
    if not names and "text" in given:
        return kept | {"prompt": str(given["text"]), "answers": [str(given["text"])], "raw": True}
    if "prompt" not in given and pairs and all(isinstance(given[name], str) for name in names):
        if given["chosen"].split()[0] != given["rejected"].split()[0]:
            raise ValueError("there is no `prompt`, and `chosen` and `rejected` do not start with the same words")
        return kept | {"prompt": given["chosen"], "answers": [given[name] for name in names], "raw": True}
    if "prompt" not in given and names in ([], ["completion"]):
        raise ValueError(f"a row needs `messages`, `prompt` and `completion`, or `text`; this has {found:.200}")

    prompt, answers = _messages(given, "prompt", "user"), [_messages(given, name, "assistant") for name in names]
    # Many sets have a `prompt` as text beside conversations that hold it already.
    opens = all(answer[0]["role"] in ("system", "user") for answer in answers)
    if names == ["messages"] or (answers and opens and isinstance(given.get("prompt", ""), str)):
        shared = _common(*(each[:-1] for each in answers)) if pairs else 1
        prompt, answers = answers[0][:shared], [answer[shared:] for answer in answers]
        if not prompt:
            raise ValueError("there is no `prompt`, and `chosen` and `rejected` do not start with the same message")
    for name, answer in zip(names, answers, strict=True):
        if not any(message["role"] == "assistant" for message in answer):
            raise ValueError(f"`{name}` has no message from the assistant after the prompt")
    while answers and not pairs and answers[0][0]["role"] != "assistant":
        prompt.append(answers[0].pop(0))
    if pictures and any(PLACEHOLDER in message["content"] for answer in answers for message in answer):
        raise ValueError("a row's images must come before the assistant's first message")
    return kept | pictures | {"prompt": prompt, "answers": answers, "tools": _tools(given.get("tools", []), prompt)}


def _with_placeholders(value: Any) -> Any:
    """TRL marks the place of a column's image with an empty block."""

    def spelled(block: Any) -> Any:
        if is_image_block(block):
            return None if location(block) else PLACEHOLDER
        return block.get("text") if isinstance(block, dict) else None

    def joined(message: Any) -> Any:
        blocks = message.get("content") if isinstance(message, dict) else None
        texts = [*map(spelled, blocks)] if isinstance(blocks, list) else []
        whole = PLACEHOLDER in texts and all(isinstance(text, str) for text in texts)
        return message | {"content": "".join(texts)} if whole else message

    return [*map(joined, value)] if isinstance(value, list) else value


def _refuse_unheeded(row: dict[str, Any], given: dict[str, Any]) -> None:
    """What would change the meaning of a row, if it were left out in silence."""
    columns = {name.strip().lower(): value for name, value in row.items()}
    if "completion" in given and str(columns.get("label")).strip().lower() in ("false", "0"):
        raise ValueError("`label` is false, so this answer is a bad one: leave such rows out")
    for key, instead in {"system": "put it in the messages", "chat_template_kwargs": "use chat.options"}.items():
        if columns.get(key):
            raise ValueError(f"`{key}` is not read: {instead}")
    if isinstance(given.get("text"), list | dict) and not given.keys() & {"completion", "messages", "chosen"}:
        raise ValueError("`text` must be text")
    for key, value in given.items():
        if isinstance(value, list) and any(isinstance(each, dict) and each.get("weight") == 0 for each in value):
            raise ValueError(f"a message of `{key}` has weight 0, but every assistant message there is trained")


def _messages(given: dict[str, Any], key: str, role: str) -> list[Message]:
    """Read as the gateway reads a request."""
    if (value := given.get(key)) is None:
        return []
    if isinstance(value, str | int | float) and key != "messages":
        return [{"role": role, "content": str(value)}]
    value = [value] if isinstance(value, dict) else value
    try:
        messages = Chat({"messages": value}).ask.messages
    except ValueError as error:
        raise ValueError(f"`{key}` is not a list of chat messages: {error}") from None
    if any(isinstance(message["content"], list) for message in messages):
        raise ValueError(f"`{key}` holds an image: put it in an `image` or `images` column")
    for number, message in enumerate(value, 1):
        if message.get("content") is None and not message.get("tool_calls"):
            raise ValueError(f"message {number} of `{key}` needs `content`, as text")
    return [{key: each for key, each in message.items() if each or key == "content"} for message in messages]


def _tools(tools: Any, prompt: list[Message]) -> list[Any]:
    try:
        return Chat({"messages": prompt, "tools": parse_json(tools) if isinstance(tools, str) else tools}).ask.tools
    except ValueError as error:
        raise ValueError(f"`tools` is not a list of function schemas: {error}") from None


def to_turns(task: Task, renderer: Renderer) -> list[list[Turn]]:
    """For each answer, a turn for each message from the assistant. Raises `ValueError`."""
    answers = task.data["answers"]
    if task.data.get("stored"):
        return [[Turn(**turn) for turn in answer] for answer in answers]
    if task.data.get("raw"):
        ids = [renderer.encode_text(text) for text in answers]
        start = max(1, _common(ids[0][:-1], ids[1][:-1])) if len(ids) > 1 else 1
        return [[_turn(renderer, None, 0, each[:start], each[start:])] for each in ids]
    return [_chat(task, answer, renderer) for answer in answers]


def _chat(task: Task, answer: list[Message], renderer: Renderer) -> list[Turn]:
    turns: list[Turn] = []
    before: list[int] = []
    for index in (index for index, message in enumerate(answer) if message["role"] == "assistant"):
        prompt, reply = renderer.encode_reply([*task.messages(), *answer[: index + 1]], task.data["tools"])
        shared = _common(before, prompt)
        if shared < len(before) and renderer.settings.keep_reasoning:
            raise ValueError("the template drops earlier reasoning from a file's rows, even with chat.keep_reasoning")
        turns.append(_turn(renderer, len(turns) - 1 if shared else None, shared, prompt[shared:], reply))
        turns[-1].images = [each for each in renderer.shown(prompt, task.messages()) if each.start >= shared]
        before = prompt + reply
    return turns


def _common(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _turn(renderer: Renderer, parent: int | None, shared: int, new_ids: list[int], reply: list[int]) -> Turn:
    return Turn(parent, shared, new_ids, reply, [], [], renderer.decode(reply[:-1]))
