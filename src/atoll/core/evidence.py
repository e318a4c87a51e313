"""A verifier's evidence, bound to its episode by HMAC-SHA256 under a key that no sandbox sees."""

import hashlib
import hmac
import json
from typing import Any

from atoll.core.records import Episode


def sign(
    episode: Episode, key: bytes, *, reward: float, exit_code: int | None, output: str, task_hash: str
) -> dict[str, Any]:
    """The value for `info["evidence"]`. `exit_code` is None if the verifier did not run to its end."""
    if not key:
        raise ValueError("evidence cannot be signed with an empty key")
    facts = {
        "reward": float(reward),
        "exit_code": exit_code,
        "output": output,
        "task_hash": task_hash,
        "episode_hash": _episode_hash(episode),
    }
    return {**facts, "signature": _signature(facts, key)}


def verify(episode: Episode, key: bytes) -> None:
    """Raise `ValueError` unless the episode's reward is the one signed for it. An ungraded episode claims none.

    Nor does one that crashed, since no verifier gave it its reward.
    """
    ungraded = episode.status != "ok" and episode.reward is None
    evidence = episode.info.get("evidence")
    if evidence is None and (ungraded or (episode.crash and not episode.success)):
        return
    if not isinstance(evidence, dict) or not isinstance(evidence.get("signature"), str):
        raise ValueError(f"episode {episode.id}: its evidence is missing or unsigned")
    facts = {name: value for name, value in evidence.items() if name != "signature"}
    if not key or not hmac.compare_digest(_canonical(evidence["signature"]), _canonical(_signature(facts, key))):
        raise ValueError(f"episode {episode.id}: its evidence was altered, or signed with another key")
    if facts["episode_hash"] != _episode_hash(episode):
        raise ValueError(f"episode {episode.id}: its evidence is replayed from another episode, or its turns changed")
    if not ungraded and episode.verified != facts["reward"]:
        raise ValueError(
            f"episode {episode.id}: its reward is {episode.verified}, but the evidence has {facts['reward']}"
        )


def _episode_hash(episode: Episode) -> str:
    """Covers what is fixed at grading time: the step, status, advantage and values are set later."""
    turns = [(turn.parent, turn.shared, turn.new_ids, turn.completion_ids) for turn in episode.turns]
    images = [(shown.start, shown.image.hash) for turn in episode.turns for shown in turn.images]
    return hashlib.sha256(_canonical([episode.id, episode.task_id, episode.group, turns, *images])).hexdigest()


def _signature(facts: dict[str, Any], key: bytes) -> str:
    # The prefix keeps these apart from anything else that the run's key signs.
    return hmac.new(key, b"atoll evidence 1\n" + _canonical(facts), hashlib.sha256).hexdigest()


def _canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
