"""Prepare an episode and its descendants for reading: each turn's prompt, and its reply token by token."""

import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atoll.core import evidence
from atoll.core.errors import UserError
from atoll.core.limits import cut_short
from atoll.core.records import Episode, Turn
from atoll.store.episodes import image_file
from atoll.viewer.explanation import explanation, why_turn_is_not_trained
from atoll.viewer.index import load, locate
from atoll.viewer.runs import Json, Run

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER = "tokenizer.json"
# These fields of a stored turn go to the page unchanged.
FIELDS = (
    "text",
    "finish",
    "kind",
    "used",
    "bad_call",
    "reward",
    "logprobs",
    "values",
    "advantages",
    "messages",
    "reply",
    "follows",
)


def transcript(run: Run, at: str) -> Json:
    row = locate(run, at)
    tree = load(run, row)
    tokenizer = _tokenizer(run)
    signature = _signature(run.island_of(row.file), tree[0])
    for node in tree:
        turns = node["turns"]
        node |= explanation(run, row.file, node) | {"limits": cut_short(node)}
        node["turns"] = [
            _turn(turn, turns, tokenizer) | {"not_trained": why_turn_is_not_trained(run, node, index)}
            for index, turn in enumerate(turns)
        ]
    return {"at": at, "outcomes": row.outcomes, "judged": row.judged, "tree": tree, "signature": signature}


def image(run: Run, name: str) -> bytes:
    if not re.fullmatch(r"[0-9a-f]{32}", name):
        raise UserError("that is not the hash of an image")
    return run.read_from_any_island(image_file(name))


def image_hashes(value: Json | list[Any]) -> set[str]:
    """Return the hashes of the images anywhere in a transcript."""
    if isinstance(value, dict) and value.get("type") == "image" and isinstance(value.get("image"), dict):
        return {str(value["image"].get("hash"))}
    items = value.values() if isinstance(value, dict) else value
    return {name for item in items if isinstance(item, dict | list) for name in image_hashes(item)}


def _turn(turn: Json, turns: list[Json], tokenizer: "Tokenizer | None") -> Json:
    pieces = _pieces(turn["completion_ids"], turn["text"], tokenizer) if tokenizer else None
    parent = None if turn["parent"] is None else turns[turn["parent"]]
    parent_length = parent["shared"] + len(parent["new_ids"]) + len(parent["completion_ids"]) if parent else 0
    usage = turn.get("usage", {})  # a hosted model's turn has counts, and no ids
    shown = {key: turn.get(key) for key in FIELDS} | {
        "pieces": pieces,
        "tools": [tool.get("function", {}).get("name") for tool in turn.get("tools") or ()],
        "read": usage.get("prompt_tokens", turn["shared"] + len(turn["new_ids"])),
        "sampled": usage.get("completion_tokens", len(turn["completion_ids"])),
        "versions": [version for version, _ in turn["versions"]],
        "extends": bool(parent) and turn["shared"] == parent_length,
    }
    if not turn.get("reply") and tokenizer and pieces:  # an episode read from a file has ids, but no messages
        shown["prompt"] = tokenizer.decode(turn["new_ids"], skip_special_tokens=False)
    return shown


def _pieces(ids: list[int], text: str, tokenizer: "Tokenizer") -> list[str] | None:
    """Return the text of each token, or None if `text` came from another tokenizer.

    A token's text is empty if it takes a later token to complete its character.
    """
    from tokenizers.decoders import DecodeStream

    whole = tokenizer.decode(ids, skip_special_tokens=False)
    if not ids or not whole.startswith(text.rstrip("\ufffd")):
        return None
    stream = DecodeStream(skip_special_tokens=False)
    try:
        pieces = [stream.step(tokenizer, id) or "" for id in ids]
    except Exception:  # this is how tokenizers reports that a token changed the text before it
        return None
    pieces[-1] += whole[len("".join(pieces)) :]  # the stream holds back an incomplete last character
    return pieces


def _tokenizer(run: Run) -> "Tokenizer | None":
    """Find the tokenizer in the run's own model, its base model's folder or the hub's cache. Never download it."""
    name = run.start.get("identity", {}).get("model", {}).get("name", "")
    places = [run.folder.path / "model" / TOKENIZER]
    if os.path.isabs(name):
        places.append(Path(name, TOKENIZER))
    with suppress(Exception):  # tokenizers raises plain Exception, and a transcript is useful without a tokenizer
        path = next((place for place in places if place.is_file()), None)
        if not path:
            from huggingface_hub import try_to_load_from_cache

            path = Path(str(try_to_load_from_cache(name, TOKENIZER)))
        return _load(path, path.stat().st_mtime_ns)
    return None


@lru_cache(4)
def _load(path: Path, mtime_ns: int) -> "Tokenizer":
    """`mtime_ns` is only part of the cache's key, so that a file that has changed is loaded again."""
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(path))


def _signature(run: Run, root: Json) -> Json | None:
    """Check the verifier's signature, if the episode should have one. `ok` is None if there is no key to check with."""
    if root["env"] not in run.start.get("signed_envs", ()) or root["status"] != "ok" or root.get("crash"):
        return None
    if run.folder.log.lacks_secret:
        return {"ok": None, "detail": "not checked without ATOLL_SECRET"}
    turns = [
        Turn(turn["parent"], turn["shared"], turn["new_ids"], turn["completion_ids"], [], [], "")
        for turn in root["turns"]
    ]
    fields = {key: root[key] for key in ("id", "task_id", "group", "reward", "info")}
    try:
        evidence.verify(Episode(**fields, turns=turns), run.folder.key())
    except ValueError as error:
        return {"ok": False, "detail": str(error)}
    return {"ok": True, "detail": "signed for this episode and reward"}
