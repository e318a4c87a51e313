"""Episodes in forms that other tools read: chat messages, and Harbor's trajectory format (ATIF)."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from atoll.core.images import Image, parts_of
from atoll.core.records import Episode, Message, Turn

Json = dict[str, Any]
_FACTS = ("task_id", "env", "split", "step", "status", "failure", "crash", "detail", "reward", "success", "hint")


def chats(episode: Episode) -> Iterator[Json]:
    """A row for each conversation: more than one if the agent rewrote its history."""
    followed = {turn.follows for turn in episode.turns if turn.used}
    ends = [index for index, turn in enumerate(episode.turns) if turn.used and turn.reply and index not in followed]
    for number, end in enumerate(ends):
        messages, tools = episode.conversation(end)
        yield {
            "id": f"{episode.id}:{number}",
            "messages": [message | {"content": _content(message, _chat_image)} for message in messages],
            **({"tools": tools} if tools else {}),
            **{key: getattr(episode, key) for key in _FACTS},
        }


def trajectories(episodes: Iterable[Episode], agent: Json) -> Iterator[Json]:
    """One for each root, with its children inside it. A child comes after its parent, and before the next root."""
    tree: list[Episode] = []
    for episode in episodes:
        if tree and not episode.parent:
            yield _trajectory(tree[0], tree, agent)
            tree = []
        tree.append(episode)
    if tree:
        yield _trajectory(tree[0], tree, agent)


def _trajectory(episode: Episode, tree: list[Episode], agent: Json) -> Json:
    steps: list[Json] = []
    replies: dict[int | None, Json] = {}  # the step of each turn
    children = [each for each in tree if each.parent == episode.id]
    for index, turn in enumerate(episode.turns):
        asked = replies.get(turn.follows)
        # A request that was sent again brings nothing new.
        again = any(turn.follows == each.follows and turn.messages == each.messages for each in episode.turns[:index])
        for message in [] if again else turn.messages:
            calls = [call["tool_call_id"] for call in (asked or {}).get("tool_calls", ())]
            if asked and message["role"] == "tool":
                source = {"source_call_id": id} if (id := message.get("tool_call_id")) in calls else {}
                _observe(asked, {**source, "content": _content(message, _atif_image)})
            else:
                steps.append(step := _step(message))
                if message["role"] == "assistant":  # not sampled here
                    asked, step["is_copied_context"] = step, True
        steps.append(replies.setdefault(index, _step(turn.reply or {"role": "assistant", "content": turn.text})))
        steps[-1] |= {"metrics": _metrics(episode, index, turn), "extra": {"kind": turn.kind, "used": turn.used}}
        for child in (child for child in children if child.parent_turn == index):
            _observe(steps[-1], {"subagent_trajectory_ref": [{"trajectory_id": child.id}]})
    steps = steps or [{"source": "user", "message": episode.prompt}]
    tools = next((turn.tools for turn in episode.turns if turn.tools), None)
    return {
        "schema_version": "ATIF-v1.7",
        "session_id": tree[0].id,
        "trajectory_id": episode.id,
        "agent": agent | ({"tool_definitions": tools} if tools else {}),
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
        "extra": {key: getattr(episode, key) for key in _FACTS},
        **({"subagent_trajectories": [_trajectory(child, tree, agent) for child in children]} if children else {}),
    }


def _step(message: Message) -> Json:
    source = {"assistant": "agent", "system": "system", "developer": "system"}.get(message["role"], "user")
    step = {"source": source, "message": _content(message, _atif_image)}
    if source == "agent" and message.get("reasoning_content"):
        step["reasoning_content"] = message["reasoning_content"]
    if source == "agent" and message.get("tool_calls"):
        step["tool_calls"] = [
            {
                "tool_call_id": call.get("id") or "",
                "function_name": function["name"],
                "arguments": function["arguments"],
            }
            for call in message["tool_calls"]
            for function in [call["function"]]
        ]
    return step


def _observe(step: Json, result: Json) -> None:
    step.setdefault("observation", {"results": []})["results"].append(result)


def _metrics(episode: Episode, index: int, turn: Turn) -> Json:
    return {
        "prompt_tokens": turn.shared + len(turn.new_ids),
        "completion_tokens": len(turn.completion_ids),
        "prompt_token_ids": episode.prompt_ids(index),
        "completion_token_ids": turn.completion_ids,
        "logprobs": turn.logprobs,
    }


def _content(message: Message, image: Callable[[Image], Json]) -> str | list[Json]:
    parts = parts_of(message.get("content"))
    if all(isinstance(part, str) for part in parts):
        return "\n".join(map(str, parts))
    return [{"type": "text", "text": part} if isinstance(part, str) else image(part) for part in parts]


def _chat_image(image: Image) -> Json:
    return {"type": "image", "path": image.path}


def _atif_image(image: Image) -> Json:
    return {"type": "image", "source": {"media_type": "image/png", "path": image.path}}
