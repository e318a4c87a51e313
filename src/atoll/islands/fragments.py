"""An island's view of one fragment of a model: whole tensors, laid end to end in one vector."""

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
from atoll.learn.protocol import Learning

Shapes = Mapping[str, tuple[int, ...]]


def split(shapes: Shapes, count: int) -> list[Shapes]:
    """At most `count` fragments of like size."""
    fragments: list[dict[str, tuple[int, ...]]] = [{} for _ in range(min(count, len(shapes)))]
    sizes = [0] * len(fragments)
    for name in sorted(shapes, key=lambda name: (-math.prod(shapes[name]), name)):
        smallest = sizes.index(min(sizes))
        fragments[smallest][name] = shapes[name]
        sizes[smallest] += math.prod(shapes[name])
    return list(fragments)


@dataclass
class Flight:
    """A contribution on its way, and the round that will come back."""

    due: int  # the step after which the round is mixed in
    round: int | None  # that it was made from; None if the island's weights are not to be kept
    tokens: int = 0
    outcome: Future[str] | None = None  # None if it was counted in an earlier life
    encoded: threading.Event = field(default_factory=threading.Event)
    arrived: bool = False  # at the syncer


class Fragment:
    def __init__(self, name: str, model: Learning, shapes: Shapes, phase: int, transport: Transport) -> None:
        self.name, self.model, self.shapes, self.phase, self.transport = name, model, shapes, phase, transport
        self.lengths = [math.prod(shape) for shape in shapes.values()]
        self.size = math.ceil(sum(self.lengths) / codec.BLOCK) * codec.BLOCK
        self.initial = self.read()
        self.offset, self.round = np.zeros_like(self.initial), 0  # Θ = initial − offset, as of that round
        self.error: np.ndarray | None = None  # what rounding has left unsent
        self.sent = self.tokens = 0  # the step of the last contribution, and the tokens since
        self.flight: Flight | None = None

    def read(self) -> np.ndarray:
        part = self.model.read(list(self.shapes))
        padding = np.zeros(self.size - sum(self.lengths), np.float32)
        return np.concatenate([*(part[name].detach().reshape(-1).numpy() for name in self.shapes), padding])

    def encode(self, weights: np.ndarray) -> Arrays:
        """Δ = Θ − θ, and the error of the last one."""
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
        """θ = α · θ + (1 − α) · Θ, in a form that leaves every bit alone where θ = Θ."""
        weights = self.initial - self.offset
        if alpha:
            own = self.read()
            weights -= np.multiply(np.subtract(weights, own, out=own), alpha, out=own)
        pieces = torch.from_numpy(weights[: sum(self.lengths)]).split(self.lengths)
        self.model.write({name: each.view(self.shapes[name]) for name, each in zip(self.shapes, pieces, strict=True)})
