"""An island's side of one fragment of a model. A fragment is some whole tensors, laid end to end in one vector."""

import math
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch

from atoll.core.errors import RunError
from atoll.islands import codec
from atoll.islands.codec import Arrays
from atoll.islands.settings import Transport
from atoll.islands.wire import Json
from atoll.learn.protocol import LearnerProtocol

Shapes = Mapping[str, tuple[int, ...]]


def split(shapes: Shapes, count: int) -> list[Shapes]:
    """Divide a model's tensors among at most `count` fragments of similar size."""
    fragments: list[dict[str, tuple[int, ...]]] = [{} for _ in range(min(count, len(shapes)))]
    sizes = [0] * len(fragments)
    for name in sorted(shapes, key=lambda name: (-math.prod(shapes[name]), name)):
        smallest = sizes.index(min(sizes))
        fragments[smallest][name] = shapes[name]
        sizes[smallest] += math.prod(shapes[name])
    return list(fragments)


@dataclass
class Exchange:
    """A contribution that has been sent, and whose round has not been mixed into the island's weights yet."""

    due: int  # the step after which the round is mixed in
    round: int | None  # the round that it was computed from, or None if the island's weights are to be discarded
    tokens: int = 0
    outcome: Future[str] | None = None  # None after a resume, if the syncer had already counted it
    encoded: threading.Event = field(default_factory=threading.Event)
    arrived: bool = False  # the syncer has received it


class Fragment:
    def __init__(self, name: str, model: LearnerProtocol, shapes: Shapes, phase: int, transport: Transport) -> None:
        self.name = name
        self.model = model
        self.shapes = shapes
        self.phase = phase  # it is sent at the steps where step % interval == phase
        self.transport = transport
        self.lengths = [math.prod(shape) for shape in shapes.values()]
        self.size = math.ceil(sum(self.lengths) / codec.BLOCK) * codec.BLOCK
        # The global weights as of `round` are Θ = initial − offset.
        self.initial = self.read()
        self.offset = np.zeros_like(self.initial)
        self.round = 0
        self.error: np.ndarray | None = None  # what rounding has left unsent
        self.sent_step = 0  # the step of the last contribution
        self.tokens = 0  # the tokens trained on since then
        self.exchange: Exchange | None = None

    def restart_from(self, step: int, tokens: int = 0) -> None:
        """Make the next contribution cover the steps after `step`, and forget any rounding error."""
        self.sent_step = step
        self.tokens = tokens
        self.error = None

    def read(self) -> np.ndarray:
        """Return the island's own weights θ."""
        part = self.model.read(list(self.shapes))
        padding = np.zeros(self.size - sum(self.lengths), np.float32)
        return np.concatenate([*(part[name].detach().reshape(-1).numpy() for name in self.shapes), padding])

    def encode(self, weights: np.ndarray) -> Arrays:
        """Encode the contribution Δ = Θ − θ, plus the rounding error of the last one."""
        delta = self.initial - self.offset
        delta -= weights
        if not codec.is_finite(delta):
            raise RunError(f"the weights of {self.name} are not finite, so they are not sent to the other islands")
        if self.error is not None:
            delta += self.error
        message = codec.encode(delta, self.transport)
        self.error = None if self.transport == "fp32" else delta
        return message

    def receive(self, reply: Json, arrays: Arrays) -> None:
        """Bring Θ up to the syncer's round."""
        if reply["round"] == self.round:
            return
        try:
            if "offset" in arrays:
                codec.check({"values": arrays["offset"]}, "fp32", self.size)
                self.offset = arrays["offset"].copy()
            else:
                for number in range(self.round + 1, reply["round"] + 1):
                    update = {name: arrays[f"{number}/{name}"] for name in codec.layout(self.transport, self.size)}
                    codec.check(update, self.transport, self.size)
                    codec.add(self.offset, update)
            if codec.digest(self.offset) != reply["hash"]:
                raise ValueError("it does not lead to the syncer's hash")
        except (KeyError, ValueError) as error:
            raise RunError(f"round {reply['round']} of {self.name} cannot be used: {error}") from None
        self.round = reply["round"]

    def mix(self, alpha: float) -> None:
        """Set θ = α · θ + (1 − α) · Θ. It is computed in a form that changes no bit where θ = Θ."""
        weights = self.initial - self.offset
        if alpha:
            own = self.read()
            weights -= np.multiply(np.subtract(weights, own, out=own), alpha, out=own)
        pieces = torch.from_numpy(weights[: sum(self.lengths)]).split(self.lengths)
        self.model.write({name: piece.view(self.shapes[name]) for name, piece in zip(self.shapes, pieces, strict=True)})
