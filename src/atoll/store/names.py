"""The names of a run's weights, which mean the same wherever a model is named.

RUN                      its latest weights
RUN/checkpoints/step-N   a checkpoint. N may lack its leading zeros
RUN/checkpoints/best     the checkpoint that did best on held-out tasks
RUN/model, RUN/merged    the folders that it saved
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from atoll.core.errors import UserError
from atoll.core.settings import is_url
from atoll.store.checkpoints import Checkpoint, folder_name, read
from atoll.store.download import local
from atoll.store.events import last_event
from atoll.store.folder import RunFolder
from atoll.store.objects import StorageError
from atoll.store.places import is_run, open_run

BEST = "checkpoints/best"
_PART_OF_RUN = re.compile(r"(?P<run>.*)/(?P<part>model|merged|checkpoints/(best|step-\d+))/?")


@dataclass(frozen=True)
class RunWeights:
    """Weights in a run. `part` is what follows the run in their name, and is empty for the run's latest."""

    run: RunFolder
    part: str

    @property
    def export(self) -> str | None:
        """The path or URL of the saved model that has these weights, or None if only a checkpoint has them."""
        if self.part in ("model", "merged"):
            return f"{self.run.name.rstrip('/')}/{self.part}"
        return None if self.part else self.run.model

    @property
    def frozen_share(self) -> float | None:
        """The run's `model.frozen_share`. Its checkpoints have only the weights that this left to train."""
        identity = (self.run.last("start") or {}).get("identity", {})
        return identity.get("model", {}).get("frozen_share")

    @property
    def step(self) -> int:
        """The number of steps that these weights were trained for."""
        if self.export:
            return (self.run.last("model") or {}).get("step", self.run.step)
        if not self.part:
            return self.checkpoint.step
        if self.part != BEST:
            return int(self.part.rpartition("-")[2])
        best = last_event(self.run.log.live(), "best")
        if not best:
            raise UserError(f"{self.run.name} has no best checkpoint: a run keeps one if it has eval.every")
        return best["step"]

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint that has these weights. If it is gone or damaged, this raises `UserError`."""
        run = self.run
        if not self.part:
            return run.latest_checkpoint()
        name = folder_name(self.step)
        kept = run.kept_checkpoints()
        if name not in kept:
            keeps = ", ".join(kept) or "none"
            raise UserError(f"{run.name} has no checkpoint {name}; it keeps {keeps} (checkpoint.keep)")
        place = f"{run.name.rstrip('/')}/checkpoints/{name}"
        checkpoint = read(local(place))
        if not checkpoint:
            raise UserError(f"{place} is damaged")
        return checkpoint


def _split_name(name: str) -> tuple[str, str] | None:
    """Return the run and the part of it that a path or a URL names, or None if it names no weights of a run."""
    match = _PART_OF_RUN.fullmatch(name)
    with suppress(StorageError):  # a user may be allowed to read a model's files, and nothing beside them
        if match and is_run(match["run"]):
            return match["run"], match["part"]
        if is_run(name):
            return name, ""
    return None


def find_weights(name: str) -> RunWeights | None:
    """Return the weights of a run that a model's name refers to, or None if it is not from a run."""
    parts = _split_name(name) if os.path.isabs(name) or is_url(name) else None
    return RunWeights(open_run(parts[0]), parts[1]) if parts else None


def open_weights(place: str | os.PathLike[str]) -> RunWeights:
    """Return the weights of a run that a path or a URL names. Raise `UserError` if it is not in a run."""
    place = os.fspath(place)
    match = _PART_OF_RUN.fullmatch(place if is_url(place) else os.path.abspath(place))
    if match and not is_run(place):
        return RunWeights(open_run(match["run"]), match["part"])
    return RunWeights(open_run(place), "")
