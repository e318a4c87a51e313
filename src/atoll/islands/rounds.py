"""The syncer's stored state for one fragment, and DiLoCo's outer optimizer step.

The syncer never sees the weights. It keeps `offset`, and the global weights are Θ = initial − offset. An update is
added to the offset as it was encoded, so an island that adds the same message has the same bits.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from atoll.islands import codec
from atoll.islands.codec import Arrays
from atoll.islands.settings import IslandSettings
from atoll.islands.wire import Message
from atoll.store.files import replace

# A contribution is refused if more rounds than this have closed since the Θ that it was computed from.
MAX_STALENESS = 2
# This many updates are kept for islands to catch up with. An island that is further behind gets the whole offset.
KEPT_UPDATES = MAX_STALENESS + 1
_INFO_KEY = "ledger"  # in a file's metadata


@dataclass(frozen=True)
class Contribution:
    """One island's change to one fragment."""

    step: int  # the island's step, which identifies the contribution among that island's to this fragment
    weight: float  # its weight in the round's mean
    delta: Arrays  # Θ − θ, encoded
    arrived_at: float


@dataclass(frozen=True)
class RoundsInfo:
    """What is stored beside a fragment's tensors, in the file's metadata."""

    round: int = 0  # how many rounds have closed
    hash: str = ""  # the hash of the offset
    steps: dict[str, int] = field(default_factory=dict)  # the step of each island's last counted contribution


class Rounds:
    """The closed rounds of one fragment.

    One file holds everything, so replacing that file commits a round. Between rounds, no tensor is in memory.
    """

    def __init__(self, path: Path, size: int, settings: IslandSettings) -> None:
        self.path = path
        self.size = size
        self.settings = settings
        self.info = RoundsInfo()
        if path.exists():
            with safe_open(path, "np") as file:
                self.info = _read_info(file.metadata())

    def counted(self, island: int) -> int:
        """Return the step of the island's last contribution that went into a round."""
        return self.info.steps.get(str(island), 0)

    def commit(self, contributions: Mapping[int, Contribution]) -> None:
        """Close a round: take the outer step, and store the result."""
        number = self.info.round + 1
        tensors = self._load_tensors()
        update = self._outer_step(contributions, tensors)

        tensors |= {f"{number}/{name}": array for name, array in update.items()}
        expired = f"{number - KEPT_UPDATES}/"
        tensors = {name: array for name, array in tensors.items() if not name.startswith(expired)}
        steps = self.info.steps | {str(island): contribution.step for island, contribution in contributions.items()}
        info = RoundsInfo(number, codec.digest([tensors["offset"]]), steps)
        partial_file = self.path.with_suffix(".partial")
        save_file(tensors, partial_file, {_INFO_KEY: json.dumps(asdict(info))})
        replace(partial_file, self.path)
        self.info = info

    def _outer_step(self, contributions: Mapping[int, Contribution], tensors: Arrays) -> Arrays:
        """Take a step of SGD with Nesterov momentum. Update `tensors`, and return the encoded update.

        Δ = weighted mean of (Θ − θ);  buffer = μ · buffer + Δ;  Θ −= lr · (Δ + μ · buffer)
        """
        settings = self.settings

        def stored(name: str) -> np.ndarray:
            if name not in tensors:
                tensors[name] = np.zeros(self.size, np.float32)
            return tensors[name]

        update = np.zeros(self.size, np.float32)
        total_weight = sum(contribution.weight for contribution in contributions.values())
        for _, contribution in sorted(contributions.items()):
            share = contribution.weight / total_weight if total_weight else 1 / len(contributions)
            codec.add(update, contribution.delta, share)
        if momentum := settings.outer_momentum:
            tensors["buffer"] = momentum * stored("buffer") + update
            update += momentum * tensors["buffer"]
        update *= settings.outer_lr
        if settings.transport != "fp32":
            update += stored("error")
            tensors["error"] = update  # encoding leaves this round's rounding error in it
        encoded = codec.encode(update, settings.transport)
        codec.add(stored("offset"), encoded)
        return encoded

    def updates_since(self, island_round: int) -> Message:
        """Return the message that takes an island from `island_round` to the latest round."""
        if island_round >= self.info.round:
            return {"round": island_round}, {}
        with safe_open(self.path, "np") as file:
            info = _read_info(file.metadata())  # another round may have been committed meanwhile
            # In fp32, two updates are already larger than the whole offset.
            most_updates = 1 if self.settings.transport == "fp32" else KEPT_UPDATES
            if info.round - island_round > most_updates:
                names = ["offset"]
            else:
                parts = codec.layout(self.settings.transport, self.size)
                names = [f"{number}/{part}" for number in range(island_round + 1, info.round + 1) for part in parts]
            return {"round": info.round, "hash": info.hash}, {name: file.get_tensor(name) for name in names}

    def _load_tensors(self) -> Arrays:
        if not self.info.round:
            return {}
        with safe_open(self.path, "np") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
        if codec.digest([tensors["offset"]]) != self.info.hash:
            raise OSError(f"{self.path} is damaged")
        return tensors


def _read_info(metadata: Mapping[str, str]) -> RoundsInfo:
    return RoundsInfo(**json.loads(metadata[_INFO_KEY]))
