"""Convert episodes to forms that other tools read: chat messages, and Harbor's trajectory format (ATIF)."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from atoll.core.images import Image, parts_of
from atoll.core.records import Episode, Message, Turn

Json = dict[str, Any]
# Both forms include these fields of the episode.
_FIELDS = (
    "task_id",
    "task_hash",
    "env",
    "split",
    "step",
    "status",
    "failure",
    "crash",
    "detail",
    "reward",
    "success",
    "hint",
)
_SOURCE_OF_ROLE = {"assistant": "agent", "system": "system", "developer": "system"}


def chats(episode: Episode) -> Iterator[Json]:
    """Yield a row for each conversation in the episode. There are several if the agent rewrote its history."""
    for number, end in enumerate(episode.last_turns):
        messages, tools = episode.conversation(end)
        row: Json = {
            "id": f"{episode.id}:{number}",
            "messages": [message | {"content": _content(message, _chat_image)} for message in messages],
        }
        if tools:
            row["tools"] = tools
        opening = episode.opening(end)
        if any(message["role"] == "assistant" for message in opening):  # such as the replies of worked examples
            row["prompt_messages"] = len(opening)
        yield row | _fields(episode)


def trajectories(episodes: Iterable[Episode], agent: Json) -> Iterator[Json]:
    """Yield an ATIF trajectory for each root episode, with its children nested inside it.

    `episodes` must be in their stored order, in which a root's descendants come after it and before the next root.
    """
    tree: list[Episode] = []
    for episode in episodes:
        if tree and not episode.parent:
            yield _trajectory(tree[0], tree, agent)
            tree = []
        tree.append(episode)
    if tree:
        yield _trajectory(tree[0], tree, agent)


def _fields(episode: Episode) -> Json:
    return {key: getattr(episode, key) for key in _FIELDS}


def _trajectory(episode: Episode, tree: list[Episode], agent: Json) -> Json:
    children = [node for node in tree if node.parent == episode.id]
    steps = _steps(episode, children) or [{"source": "user", "message": episode.prompt}]
    tools = next((turn.tools for turn in episode.turns if turn.tools), None)
    trajectory = {
        "schema_version": "ATIF-v1.7",
        "session_id": tree[0].id,
        "trajectory_id": episode.id,
        "agent": agent | ({"tool_definitions": tools} if tools else {}),
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
        "extra": _fields(episode),
    }
    if children:
        trajectory["subagent_trajectories"] = [_trajectory(child, tree, agent) for child in children]
    return trajectory


def _steps(episode: Episode, children: list[Episode]) -> list[Json]:
    """Return ATIF's steps: one for each message, except that a tool's result joins the step that called the tool."""
    steps: list[Json] = []
    step_of_turn: dict[int | None, Json] = {}
    for index, turn in enumerate(episode.turns):
        # A request that was sent again brings no new messages.
        is_retry = any(turn.follows == old.follows and turn.messages == old.messages for old in episode.turns[:index])
        if not is_retry:
            steps += _prompt_steps(turn.messages, step_of_turn.get(turn.follows))
        step = _step(turn.reply or {"role": "assistant", "content": turn.text})
        step["metrics"] = _metrics(episode, index, turn)
        step["extra"] = {"kind": turn.kind, "used": turn.used}
        for child in children:
            if child.parent_turn == index:
                _add_observation(step, {"subagent_trajectory_ref": [{"trajectory_id": child.id}]})
        steps.append(step)
        step_of_turn[index] = step
    answered = [step for step in step_of_turn.values() if step["extra"] == {"kind": "act", "used": True}]
    for message in episode.last_observations if answered else ():
        _add_observation(answered[-1], {"content": _content(message, _atif_image)})
    return steps


def _prompt_steps(messages: list[Message], last_reply: Json | None) -> list[Json]:
    """Return the steps for a turn's new messages. Tool results are added to the reply before them instead."""
    steps = []
    for message in messages:
        if last_reply and message["role"] == "tool":
            call_ids = [call["tool_call_id"] for call in last_reply.get("tool_calls", ())]
            call_id = message.get("tool_call_id")
            source = {"source_call_id": call_id} if call_id in call_ids else {}
            _add_observation(last_reply, {**source, "content": _content(message, _atif_image)})
            continue
        step = _step(message)
        steps.append(step)
        if message["role"] == "assistant":
            step["is_copied_context"] = True  # it is part of the prompt, and was not sampled in this turn
            last_reply = step
    return steps


def _step(message: Message) -> Json:
    source = _SOURCE_OF_ROLE.get(message["role"], "user")
    step: Json = {"source": source, "message": _content(message, _atif_image)}
    if source == "agent" and message.get("reasoning_content"):
        step["reasoning_content"] = message["reasoning_content"]
    if source == "agent" and message.get("tool_calls"):
        step["tool_calls"] = [
            {
                "tool_call_id": call.get("id") or "",
                "function_name": call["function"]["name"],
                "arguments": call["function"]["arguments"],
            }
            for call in message["tool_calls"]
        ]
    return step


def _add_observation(step: Json, result: Json) -> None:
    step.setdefault("observation", {"results": []})["results"].append(result)


def _metrics(episode: Episode, index: int, turn: Turn) -> Json:
    return {
        "prompt_tokens": turn.prompt_tokens,
        "completion_tokens": turn.completion_tokens,
        "prompt_token_ids": episode.prompt_ids(index),
        "completion_token_ids": turn.completion_ids,
        "logprobs": turn.logprobs,
    }


def _content(message: Message, image_block: Callable[[Image], Json]) -> str | list[Json]:
    """Return a message's content as one text, or as a list of blocks if it has an image."""
    parts = parts_of(message.get("content"))
    if all(isinstance(part, str) for part in parts):
        return "\n".join(map(str, parts))
    return [{"type": "text", "text": part} if isinstance(part, str) else image_block(part) for part in parts]


def _chat_image(image: Image) -> Json:
    return {"type": "image", "path": image.path}


def _atif_image(image: Image) -> Json:
    return {"type": "image", "source": {"media_type": "image/png", "path": image.path}}
