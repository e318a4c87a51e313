"""Convert episodes to and from JSON: the form that a run folder stores, and the form that `atoll export` prints."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from atoll.core.credentials import redact_error
from atoll.core.images import Image, ImageSpan
from atoll.core.records import Episode, Message, Turn


def image_file(hash: str) -> str:
    return f"images/{hash}.png"


def json_default(images: dict[str, Image], value: Any) -> Any:
    """Convert a record for `json.dumps(default=...)`. An image becomes a reference, and is added to `images`."""
    if isinstance(value, Image):
        images[value.hash] = value
        return {"hash": value.hash, "width": value.width, "height": value.height}
    # A grader's `info` may hold anything, and that must not keep the episodes from being stored.
    if not isinstance(value, Episode | Turn | ImageSpan):
        return redact_error(repr(value))
    if isinstance(value, Turn):
        return turn_fields(value)
    fields = {key: item for key, item in vars(value).items() if key != "descendants"}
    if isinstance(value, Episode):
        fields["turns"] = _stored_turns(value.turns)
        if not value.judgement:
            del fields["judgement"]
    return fields


def turn_fields(turn: Turn) -> dict[str, Any]:
    """Return a turn's fields without its experts, which take hundreds of bytes a token and serve only one step."""
    return {key: value for key, value in vars(turn).items() if key != "experts"}


def _stored_turns(turns: list[Turn]) -> list[dict[str, Any]]:
    """Each grammar is stored once in an episode. A later turn with the same grammar has the index of the first."""
    first_turn_with: dict[str, int] = {}
    rows = [turn_fields(turn) for turn in turns]
    for index, row in enumerate(rows):
        if not row["usage"]:
            del row["usage"]
        if not row["bad_call"]:
            del row["bad_call"]
        if not row["grammar"]:
            del row["grammar"]
        elif row["grammar"] in first_turn_with:
            row["grammar"] = first_turn_with[row["grammar"]]
        else:
            first_turn_with[row["grammar"]] = index
    return rows


def restore_episode(row: dict[str, Any], folder: str, read: Callable[[str], bytes]) -> Episode:
    """Rebuild a stored episode. `read` returns a file of the run, and is called only for an image's pixels."""

    def restore_image(reference: dict[str, Any]) -> Image:
        name = image_file(reference["hash"])
        return Image(**reference, file=partial(read, name), path=f"{folder}/{name}")

    turns: list[Turn] = []
    for stored in row["turns"]:
        turn = Turn(**stored)
        turn.versions = [(version, tokens) for version, tokens in stored["versions"]]
        if isinstance(stored.get("grammar"), int):
            turn.grammar = turns[stored["grammar"]].grammar
        turn.images = [ImageSpan(**entry | {"image": restore_image(entry["image"])}) for entry in stored["images"]]
        turns.append(turn)
    known = {key: value for key, value in row.items() if key != "extra"}  # some stored runs have this unused field
    episode = replace(Episode(**known), turns=turns)
    for block in _image_blocks(episode):
        block["image"] = restore_image(block["image"])
    return episode


def export_episode(episode: Episode) -> dict[str, Any]:
    """Return the episode as `atoll export` prints it: each turn has its whole prompt, and each image is a path."""
    turns = [_export_turn(episode, index) for index in range(len(episode.turns))]
    in_messages = [block["image"].path for block in _image_blocks(episode)]
    in_prompts = [entry.image.path for turn in episode.turns for entry in turn.images]
    paths = list(dict.fromkeys(in_messages + in_prompts))
    return {
        **json_default({}, episode),
        "turns": turns,
        "last_observations": _exported_messages(episode.last_observations),
        "images": paths,
        "image_count": len(paths),
    }


def _export_turn(episode: Episode, index: int) -> dict[str, Any]:
    turn = episode.turns[index]
    images = episode.prompt_images(index)
    return {
        "prompt_ids": episode.prompt_ids(index),
        "policy_version": turn.versions[0][0] if turn.versions else None,
        **{key: value for key, value in turn_fields(turn).items() if key not in ("parent", "shared", "new_ids")},
        "images": [{"start": entry.start, "end": entry.end, "path": entry.image.path} for entry in images],
        "messages": _exported_messages(turn.messages),
    }


def _exported_messages(messages: list[Message]) -> list[Message]:
    return [message | {"content": _with_image_paths(message.get("content"))} for message in messages]


def _image_blocks(episode: Episode) -> list[dict[str, Any]]:
    messages = [*(message for turn in episode.turns for message in turn.messages), *episode.last_observations]
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    return [block for content in contents for block in content if _is_image(block)]


def _is_image(block: Any) -> bool:
    """Return whether a block of a message holds an image, or the reference that is stored in its place."""
    image = block.get("image") if isinstance(block, dict) else None
    return isinstance(image, Image) or (isinstance(image, dict) and image.keys() == {"hash", "width", "height"})


def _with_image_paths(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [{"type": "image", "path": block["image"].path} if _is_image(block) else block for block in content]
