"""Episodes as JSON: as a run folder stores them, and as `atoll export` prints them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from atoll.core.credentials import redact_error
from atoll.core.images import Image, Shown
from atoll.core.records import Episode, Turn


def image_file(hash: str) -> str:
    return f"images/{hash}.png"


def plain(images: dict[str, Image], value: Any) -> Any:
    """For `json.dumps`. An image is only named, and added to `images`."""
    if isinstance(value, Image):
        images[value.hash] = value
        return {"hash": value.hash, "width": value.width, "height": value.height}
    # A grader's `info` may hold anything, and must not cost the run its episodes.
    if not isinstance(value, Episode | Turn | Shown):
        return redact_error(repr(value))
    fields = {key: item for key, item in vars(value).items() if key != "descendants"}
    return fields | {"turns": _stored_turns(value.turns)} if isinstance(value, Episode) else fields


def _stored_turns(turns: list[Turn]) -> list[dict[str, Any]]:
    """A grammar is written once an episode. A later turn with the same one gives the number of the first."""
    first: dict[str, int] = {}
    rows = [dict(vars(turn)) for turn in turns]
    for index, row in enumerate(rows):
        if not row["bad_call"]:
            del row["bad_call"]
        if not row["grammar"]:
            del row["grammar"]
        elif first.setdefault(row["grammar"], index) != index:
            row["grammar"] = first[row["grammar"]]
    return rows


def restored(row: dict[str, Any], folder: str, read: Callable[[str], bytes]) -> Episode:
    """`read` gives a file of the run, and is called only when an image's pixels are needed."""

    def image(stored: dict[str, Any]) -> Image:
        name = image_file(stored["hash"])
        return Image(**stored, file=partial(read, name), path=f"{folder}/{name}")

    turns = [Turn(**turn | {"versions": [*map(tuple, turn["versions"])]}) for turn in row["turns"]]
    for turn, stored in zip(turns, row["turns"], strict=True):
        if isinstance(stored.get("grammar"), int):
            turn.grammar = turns[stored["grammar"]].grammar
        turn.images = [Shown(**each | {"image": image(each["image"])}) for each in stored.get("images", ())]
        for block in _image_blocks(turn):
            block["image"] = image(block["image"])
    return replace(Episode(**row), turns=turns)


def exported(episode: Episode) -> dict[str, Any]:
    """Each turn has its whole prompt, and each image its path."""
    turns = [
        {
            "prompt_ids": episode.prompt_ids(index),
            "policy_version": turn.versions[0][0] if turn.versions else None,
            **{key: value for key, value in vars(turn).items() if key not in ("parent", "shared", "new_ids")},
            "images": [{"start": s.start, "end": s.end, "path": s.image.path} for s in episode.prompt_images(index)],
            "messages": [message | {"content": _by_path(message.get("content"))} for message in turn.messages],
        }
        for index, turn in enumerate(episode.turns)
    ]
    paths = [*dict.fromkeys(block["image"].path for turn in episode.turns for block in _image_blocks(turn))]
    paths = [*dict.fromkeys([*paths, *(shown.image.path for turn in episode.turns for shown in turn.images)])]
    return {**plain({}, episode), "turns": turns, "images": paths, "image_count": len(paths)}


def _image_blocks(turn: Turn) -> list[dict[str, Any]]:
    lists = (message["content"] for message in turn.messages if isinstance(message.get("content"), list))
    return [block for each in lists for block in each if _is_image(block)]


def _is_image(block: Any) -> bool:
    image = block.get("image") if isinstance(block, dict) else None
    return isinstance(image, Image) or (isinstance(image, dict) and image.keys() == {"hash", "width", "height"})


def _by_path(given: Any) -> Any:
    if not isinstance(given, list):
        return given
    return [{"type": "image", "path": block["image"].path} if _is_image(block) else block for block in given]
