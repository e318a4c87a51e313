"""An episode and its descendants for reading: what each turn was told and said, token by token."""

import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atoll.core import evidence
from atoll.core.errors import UserError
from atoll.core.records import Episode, Turn
from atoll.store.episodes import image_file
from atoll.viewer.episodes import load, locate
from atoll.viewer.runs import Json, Run

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER = "tokenizer.json"
KEPT = ("text", "finish", "kind", "used", "reward", "logprobs", "values", "advantages", "messages", "reply", "follows")


def transcript(run: Run, at: str) -> Json:
    tree, tokenizer = load(run, row := locate(run, at)), _tokenizer(run)
    signature = _signature(run, tree[0])
    for node in tree:
        node["turns"] = [_turn(turn, node["turns"], tokenizer) for turn in node["turns"]]
    return {"at": at, "outcomes": row.outcomes, "tree": tree, "signature": signature}


def image(run: Run, name: str) -> bytes:
    if not re.fullmatch(r"[0-9a-f]{32}", name):
        raise UserError("that is not the hash of an image")
    return run.read(image_file(name))


def images(value: Any) -> set[str]:
    """The hashes of those anywhere in a transcript."""
    if isinstance(value, dict) and value.get("type") == "image" and isinstance(value.get("image"), dict):
        return {str(value["image"].get("hash"))}
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {name for item in inside if isinstance(item, dict | list) for name in images(item)}


def _turn(turn: Json, turns: list[Json], tokenizer: "Tokenizer | None") -> Json:
    pieces = _pieces(turn["completion_ids"], turn["text"], tokenizer) if tokenizer else None
    parent = None if turn["parent"] is None else turns[turn["parent"]]
    before = parent["shared"] + len(parent["new_ids"]) + len(parent["completion_ids"]) if parent else 0
    shown = {key: turn.get(key) for key in KEPT} | {
        "pieces": pieces,
        "tools": [tool.get("function", {}).get("name") for tool in turn.get("tools") or ()],
        "read": turn["shared"] + len(turn["new_ids"]),
        "sampled": len(turn["completion_ids"]),
        "versions": [version for version, _ in turn["versions"]],
        "extends": bool(parent) and turn["shared"] == before,
    }
    if not turn.get("reply") and tokenizer and pieces:  # no messages were recorded, but their ids were
        shown["prompt"] = tokenizer.decode(turn["new_ids"], skip_special_tokens=False)
    return shown


def _pieces(ids: list[int], text: str, tokenizer: "Tokenizer") -> list[str] | None:
    """The text of each id: empty if a later one completes its character. None if another tokenizer made `text`."""
    from tokenizers.decoders import DecodeStream

    if not ids or not (whole := tokenizer.decode(ids, skip_special_tokens=False)).startswith(text.rstrip("\ufffd")):
        return None
    stream = DecodeStream(skip_special_tokens=False)
    try:
        pieces = [stream.step(tokenizer, id) or "" for id in ids]
    except Exception:  # how tokenizers says that an id changed the text before it
        return None
    pieces[-1] += whole[sum(map(len, pieces)) :]
    return pieces


def _tokenizer(run: Run) -> "Tokenizer | None":
    """From the run's own model, the folder that it started from, or the hub's cache. Nothing is downloaded."""
    name = run.start.get("identity", {}).get("model", {}).get("name", "")
    places = [run.folder.path / "model" / TOKENIZER, *[Path(name, TOKENIZER)] * os.path.isabs(name)]
    with suppress(Exception):  # tokenizers raises plain Exception, and the transcript is of use without it
        if not (path := next((place for place in places if place.is_file()), None)):
            from huggingface_hub import try_to_load_from_cache

            path = Path(str(try_to_load_from_cache(name, TOKENIZER)))
        return _load(path, path.stat().st_mtime_ns)
    return None


@lru_cache(4)
def _load(path: Path, changed: int) -> "Tokenizer":
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(path))


def _signature(run: Run, root: Json) -> Json | None:
    """Whether the evidence of a verifier that signs is good. `ok` is None if there is no key to tell by."""
    if root["env"] not in run.start.get("signed_envs", ()) or root["status"] != "ok" or root.get("crash"):
        return None
    if run.folder.log.locked:
        return {"ok": None, "detail": "not checked without ATOLL_SECRET"}
    turns = [Turn(t["parent"], t["shared"], t["new_ids"], t["completion_ids"], [], [], "") for t in root["turns"]]
    fields = {key: root[key] for key in ("id", "task_id", "group", "reward", "info")}
    try:
        evidence.verify(Episode(**fields, turns=turns), run.folder.key())
    except ValueError as error:
        return {"ok": False, "detail": str(error)}
    return {"ok": True, "detail": "signed for this episode and reward"}
