"""`atoll export`."""

import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from atoll.cli.shared import read_run
from atoll.core.errors import UserError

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
        format: atoll's own, with token ids; chat messages, for fine-tuning; or Harbor's trajectories.
        split: Only the episodes of training, or of evaluation.
        solved: Only successes, with their children.
    """
    from atoll.report.traces import chats, trajectories
    from atoll.store.episodes import exported

    folder = read_run(run)

    def chosen() -> Iterator["Episode"]:
        wanted = False
        for episode in folder.episodes():
            wanted = wanted if episode.parent else split in (None, episode.split) and (episode.success or not solved)
            if wanted and format != "atoll" and any(turn.logprobs and not turn.reply for turn in episode.turns):
                raise UserError(
                    f"the episodes of step {episode.step} hold token ids but no messages: leave out --format"
                )
            if wanted:
                yield episode

    def conversations() -> Iterator[dict[str, object]]:
        left_out = 0
        for episode in chosen():
            left_out += not (rows := [*chats(episode)])
            yield from rows
        if left_out:
            why = "they were read from a file, or ended before any reply"
            print(f"atoll: warning: {left_out} episodes have no conversation to export: {why}", file=sys.stderr)

    start = folder.last("start") or {}
    model = start.get("identity", {}).get("model", {}).get("name")
    agent = {"name": "atoll", "version": start.get("atoll", ""), "model_name": model}
    rows = {
        "atoll": map(exported, chosen()),
        "chat": conversations(),
        "atif": trajectories(chosen(), agent),
    }
    for row in rows[format]:
        print(json.dumps(row))
