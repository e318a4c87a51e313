"""`atoll export` prints a run's episodes."""

import json
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

from atoll.cli.shared import read_run

if TYPE_CHECKING:
    from atoll.core.records import Episode


def export(
    run: str,
    /,
    *,
    format: Literal["atoll", "chat", "atif"] = "atoll",
    split: Literal["train", "eval"] | None = None,
    solved: bool = False,
) -> None:
    """Print a run's episodes as JSON Lines.

    Args:
        run: A run folder, or its URL.
        format: `atoll` has token ids, `chat` has messages for fine-tuning, and `atif` is Harbor's trajectory format.
        split: Print only the training episodes, or only the held-out ones. `chat` has the former by default.
        solved: Print only the successes, with their children.
    """
    from atoll.report.traces import trajectories
    from atoll.store.episodes import export_episode

    folder = read_run(run)
    episodes = _select(folder.episodes(), split, solved)
    rows: Iterable[dict[str, Any]]
    if format == "atoll":
        rows = (export_episode(episode) for episode in episodes)
    elif format == "chat":
        rows = _chat_rows(episodes, with_held_out=split == "eval")
    else:
        start = folder.last("start") or {}
        model = start.get("identity", {}).get("model", {}).get("name")
        rows = trajectories(episodes, agent={"name": "atoll", "version": start.get("atoll", ""), "model_name": model})
    for row in rows:
        print(json.dumps(row))


def _select(episodes: Iterable["Episode"], split: str | None, solved: bool) -> Iterator["Episode"]:
    """Yield the root episodes that match, each with its children, which are stored right after it."""
    root_matches = False
    for episode in episodes:
        if not episode.parent:
            root_matches = split in (None, episode.split) and (episode.success or not solved)
        if root_matches:
            yield episode


def _chat_rows(episodes: Iterable["Episode"], with_held_out: bool) -> Iterator[dict[str, Any]]:
    """These rows are for fine-tuning, so those of held-out tasks have to be asked for."""
    from atoll.report.traces import chats

    left_out = 0
    held_out = 0
    for episode in episodes:
        if episode.split == "eval" and not with_held_out:
            held_out += 1
            continue
        rows = list(chats(episode))
        if not rows:
            left_out += 1
        yield from rows
    if held_out:
        why = "they must not be trained on. `--split eval` prints them"
        print(f"atoll: warning: {held_out} episodes of held-out tasks are left out, since {why}", file=sys.stderr)
    if left_out:
        why = "they were read from a file, or ended before any reply"
        print(f"atoll: warning: {left_out} episodes have no conversation to export: {why}", file=sys.stderr)
