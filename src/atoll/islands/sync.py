"""The protocol round the optimizer's step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atoll.islands.settings import IslandSettings

if TYPE_CHECKING:
    from atoll.learn.protocol import Learning


@dataclass(eq=False)
class Sync:
    """Keeps one island's weights together with the others'. This one does nothing: override what you need.

    Calls come one at a time on the learner's thread, and may block. What `start`, `after_step` and `finish` write is
    published to the samplers, and the dicts that they return go on the tape.
    """

    settings: IslandSettings  # with this island's `index`
    models: Mapping[str, "Learning"]  # "actor", and "critic" if there is one: use `shapes`, `read` and `write`
    identity: dict[str, Any]  # what must be equal on all islands
    steps: int  # that the run is to take
    check: Callable[[], None]  # call it while you wait: it raises when the run is ending
    say: Callable[[str], None]  # tells the user

    def join(self) -> None:
        """Before the first evaluation. The models have their initial weights, even on a resume."""

    def start(self, step: int, saved: Path | None) -> None:
        """Before the first step. On a resume the models are loaded, and `saved` is what `save` filled."""

    def after_step(self, step: int, tokens: int) -> dict[str, Any]:
        """The optimizers have just reached `step`, on this many sampled tokens."""
        return {}

    def should_stop(self, step: int) -> bool:
        """Whether to go to `finish` before the steps are done."""
        return False

    def finish(self, step: int) -> dict[str, Any]:
        """Leave the models with the same weights as every other island's."""
        return {}

    def save(self, folder: Path) -> None:
        """Add to a checkpoint. The folder does not exist yet."""

    def close(self) -> None:
        """However the run ends."""
