"""Sign and verify a verifier's evidence. HMAC-SHA256, under a key that no sandbox sees, binds it to its episode."""

import hashlib
import hmac
import json
from typing import Any

from atoll.core.records import Episode


def sign(
    episode: Episode, key: bytes, *, reward: float, exit_code: int | None, output: str, task_hash: str
) -> dict[str, Any]:
    """Return the value for `info["evidence"]`. `exit_code` is None if the verifier did not run to its end."""
    if not key:
        raise ValueError("evidence cannot be signed with an empty key")
    payload = {
        "reward": float(reward),
        "exit_code": exit_code,
        "output": output,
        "task_hash": task_hash,
        "episode_hash": _episode_hash(episode),
    }
    return {**payload, "signature": _signature(payload, key)}


def verify(episode: Episode, key: bytes) -> None:
    """Raise `ValueError` unless the episode's reward is the one signed for it.

    An episode that is ungraded or crashed needs no evidence, since no verifier gave it a reward.
    """
    ungraded = episode.status != "ok" and episode.reward is None
    evidence = episode.info.get("evidence")
    if evidence is None and (ungraded or (episode.crash and not episode.success)):
        return
    if not isinstance(evidence, dict) or not isinstance(evidence.get("signature"), str):
        raise ValueError(f"episode {episode.id}: its evidence is missing or unsigned")
    payload = {name: value for name, value in evidence.items() if name != "signature"}
    if not key or not hmac.compare_digest(_canonical(evidence["signature"]), _canonical(_signature(payload, key))):
        raise ValueError(f"episode {episode.id}: its evidence was altered, or signed with another key")
    if payload["episode_hash"] != _episode_hash(episode):
        raise ValueError(f"episode {episode.id}: its evidence is replayed from another episode, or its turns changed")
    if not ungraded and episode.verified != payload["reward"]:
        raise ValueError(
            f"episode {episode.id}: its reward is {episode.verified}, but the evidence has {payload['reward']}"
        )


def _episode_hash(episode: Episode) -> str:
    """Hash only what is fixed at grading time. The step, status, advantage and values are set later."""
    turns = [(turn.parent, turn.shared, turn.new_ids, turn.completion_ids) for turn in episode.turns]
    images = [(span.start, span.image.hash) for turn in episode.turns for span in turn.images]
    return hashlib.sha256(_canonical([episode.id, episode.task_id, episode.group, turns, *images])).hexdigest()


def _signature(payload: dict[str, Any], key: bytes) -> str:
    # The prefix keeps these apart from anything else that the run's key signs.
    return hmac.new(key, b"atoll evidence 1\n" + _canonical(payload), hashlib.sha256).hexdigest()


def _canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
