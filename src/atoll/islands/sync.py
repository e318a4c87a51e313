"""`Sync`, the base class for ways to synchronise islands. Its methods are called round the optimizer's step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atoll.islands.settings import IslandSettings

if TYPE_CHECKING:
    from atoll.learn.protocol import LearnerProtocol


@dataclass(eq=False)
class Sync:
    """Keeps one island's weights in sync with the others'. This base class does nothing: override what you need.

    Methods are called one at a time on the learner's thread, and may block. Weights that `start`, `after_step` and
    `finish` write are published to the samplers, and the dicts that the last two return go into the event log.
    """

    settings: IslandSettings  # its `index` is this island's
    models: Mapping[str, "LearnerProtocol"]  # "actor", and "critic" if there is one: use `shapes`, `read` and `write`
    identity: dict[str, Any]  # values that must be equal on all islands
    steps: int  # how many steps the run is to take
    check: Callable[[], None]  # call it while you wait: it raises when the run is ending
    say: Callable[[str], None]  # shows a message to the user

    def join(self) -> None:
        """Called before the first evaluation. The models have their initial weights, even on a resume."""

    def start(self, step: int, saved: Path | None) -> None:
        """Called before the first step. On a resume, the models are loaded, and `saved` is the folder from `save`."""

    def after_step(self, step: int, tokens: int) -> dict[str, Any]:
        """Called when the optimizers have reached `step`, by training on this many sampled tokens."""
        return {}

    def should_stop(self, step: int) -> bool:
        """Return True to go to `finish` before all the steps are done."""
        return False

    def finish(self, step: int) -> dict[str, Any]:
        """Leave the models with the same weights as every other island's."""
        return {}

    def save(self, folder: Path) -> None:
        """Add your state to a checkpoint. The folder does not exist yet."""

    def close(self) -> None:
        """Called at the end, however the run ends."""
