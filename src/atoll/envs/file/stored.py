"""Choose episodes of an earlier run to train on. They keep their stored token ids."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from atoll.core.errors import UserError
from atoll.core.records import Episode, Split, Task
from atoll.envs.base import RowFormat
from atoll.store.episodes import turn_fields
from atoll.store.folder import refuse_differences
from atoll.store.places import open_run


def rows_of_run(source: str, split: Split, wanted: RowFormat, threshold: float) -> list[Task]:
    """Return a row for each episode that reaches `threshold`. For pairs, it is a group's best against its worst."""
    run = open_run(source)
    made_for = (run.last("start") or {}).get("made_for", {})
    refuse_differences(source, made_for, {"tokenizer_or_template": wanted.renderer.fingerprint})

    rows = []
    for group in _usable_groups(run.episodes(), split, wanted.paired):
        best = max(group, key=_reward)
        worst = min(group, key=_reward)
        is_tied_pair = wanted.paired and best.reward == worst.reward
        if (best.verified or 0.0) >= threshold and not is_tied_pair:
            episodes = [best, worst] if wanted.paired else [best]
            answers = [_turns_without_sampling(episode) for episode in episodes]
            rows.append(Task(best.id, best.prompt, {"answers": answers, "stored": True}))
    if not rows:
        message = f"{source} has no {split} episode with a reward of {threshold:g} or more (threshold)"
        if wanted.paired:
            message += " beside a worse one of its group"
        raise UserError(message)
    return rows


def _usable_groups(episodes: Iterable[Episode], split: Split, paired: bool) -> list[list[Episode]]:
    """Group the graded episodes as the run did, for pairs. Otherwise each is a group by itself."""
    groups: dict[str, list[Episode]] = {}
    rejected_ids: set[str | None] = set()
    for episode in episodes:  # A child comes after its parent.
        # An episode that was left out only because its group's rewards were equal is still a good example.
        is_rejected = episode.rejected and not episode.rejected.startswith("equal ")
        if is_rejected or episode.parent in rejected_ids:
            rejected_ids.add(episode.id)
            continue
        if episode.split != split or (paired and episode.parent):
            continue
        if episode.reward is not None and any(turn.used for turn in episode.turns):
            groups.setdefault(episode.group if paired else episode.id, []).append(episode)
    return list(groups.values())


def _reward(episode: Episode) -> float:
    return episode.reward or 0.0


def _turns_without_sampling(episode: Episode) -> list[dict[str, Any]]:
    """Return the episode's turns as dicts, without what belonged to the earlier run's policy and rewards."""
    turns = (replace(turn, logprobs=[], versions=[], values=None, reward=0.0, grammar=None) for turn in episode.turns)
    return [turn_fields(turn) for turn in turns]
