"""The syncer's state of one fragment, and the outer step (Douillard et al. 2025, Streaming DiLoCo).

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

# Rounds that may close between the Θ that a contribution was made from and the round that it joins.
MAX_STALENESS = 2
# Updates that are kept for islands to catch up with. One that is further behind gets the whole offset.
KEPT = MAX_STALENESS + 1


@dataclass(frozen=True)
class Contribution:
    step: int  # the island's. With the island and the fragment, it names the contribution
    weight: float
    delta: Arrays  # Θ − θ
    since: float  # when it arrived


@dataclass(frozen=True)
class Ledger:
    round: int = 0  # how many have closed
    hash: str = ""  # of the offset
    steps: dict[str, int] = field(default_factory=dict)  # each island's last contribution that was counted


class Rounds:
    """One file holds it all, so replacing the file commits a round. Between rounds, no tensor is in memory."""

    def __init__(self, path: Path, size: int, settings: IslandSettings) -> None:
        self.path, self.size, self.settings = path, size, settings
        self.ledger = Ledger()
        if path.exists():
            with safe_open(path, "np") as file:
                self.ledger = Ledger(**json.loads(file.metadata()["ledger"]))

    def counted(self, island: int) -> int:
        return self.ledger.steps.get(str(island), 0)

    def commit(self, contributions: Mapping[int, Contribution]) -> None:
        """Δ = weighted mean of (Θ − θ);  buffer = μ · buffer + Δ;  Θ −= lr · (Δ + μ · buffer)."""
        settings, number, state = self.settings, self.ledger.round + 1, self._state()

        def vector(name: str) -> np.ndarray:
            if name not in state:
                state[name] = np.zeros(self.size, np.float32)
            return state[name]

        update, total = np.zeros(self.size, np.float32), sum(each.weight for each in contributions.values())
        for _, each in sorted(contributions.items()):
            codec.add(update, each.delta, each.weight / total if total else 1 / len(contributions))
        if momentum := settings.outer_momentum:
            state["buffer"] = momentum * vector("buffer") + update
            update += momentum * state["buffer"]
        update *= settings.outer_lr
        if settings.transport != "fp32":
            update += vector("error")
            state["error"] = update
        message = codec.encode(update, settings.transport)
        codec.add(vector("offset"), message)

        state |= {f"{number}/{name}": array for name, array in message.items()}
        state = {name: array for name, array in state.items() if not name.startswith(f"{number - KEPT}/")}
        steps = self.ledger.steps | {str(island): each.step for island, each in contributions.items()}
        ledger, draft = Ledger(number, codec.digest(state["offset"]), steps), self.path.with_suffix(".partial")
        save_file(state, draft, {"ledger": json.dumps(asdict(ledger))})
        replace(draft, self.path)
        self.ledger = ledger

    def since(self, have: int) -> Message:
        """What takes an island from round `have` to the latest."""
        if have >= self.ledger.round:
            return {"round": have}, {}
        with safe_open(self.path, "np") as file:
            ledger = Ledger(**json.loads(file.metadata()["ledger"]))
            parts = codec.layout(self.settings.transport, self.size)
            names = [f"{number}/{name}" for number in range(have + 1, ledger.round + 1) for name in parts]
            if ledger.round - have > (1 if self.settings.transport == "fp32" else KEPT):
                names = ["offset"]
            return {"round": ledger.round, "hash": ledger.hash}, {name: file.get_tensor(name) for name in names}

    def _state(self) -> Arrays:
        if not self.ledger.round:
            return {}
        with safe_open(self.path, "np") as file:
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
        if codec.digest(state["offset"]) != self.ledger.hash:
            raise OSError(f"{self.path} is damaged")
        return state
