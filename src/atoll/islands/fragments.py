"""An island's side of one fragment of a model. A fragment is some whole tensors, laid end to end in one vector."""

import math
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from atoll.core.errors import RunError
from atoll.islands import codec
from atoll.islands.codec import Arrays
from atoll.islands.disk import DiskVector
from atoll.islands.settings import Transport
from atoll.islands.wire import Json
from atoll.learn.protocol import LearnerProtocol
from atoll.model.weights import Part

Shapes = Mapping[str, tuple[int, ...]]
BATCH_VALUES = 2**23  # tensors are read from the model and written to it in batches of up to this size, or alone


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
    """Its vectors are kept on disk in `folder`, and it never holds a copy of all its weights in memory."""

    def __init__(
        self, name: str, model: LearnerProtocol, shapes: Shapes, phase: int, transport: Transport, folder: Path | None
    ) -> None:
        self.name = name
        self.model = model
        self.shapes = shapes
        self.phase = phase  # it is sent at the steps where step % interval == phase
        self.transport = transport
        self.starts: dict[str, int] = {}  # where each tensor is in the vectors
        length = 0
        for tensor, shape in shapes.items():
            self.starts[tensor] = length
            length += math.prod(shape)
        self.size = math.ceil(length / codec.BLOCK) * codec.BLOCK
        # The global weights as of `round` are Θ = initial − offset.
        self.initial = DiskVector(self.size, folder)
        self.offset = DiskVector(self.size, folder)
        self.round = 0
        self.unsent = DiskVector(self.size, folder)  # a contribution until it is encoded, and then its rounding error
        self.has_error = False  # whether `unsent` has an error that the next contribution must make up for
        self.sent_step = 0  # the step of the last contribution
        self.tokens = 0  # the tokens trained on since then
        self.exchange: Exchange | None = None
        for names in self._batches():
            for span, own in self._pieces_of(model.read(names)):
                self.initial[span] = own

    def restart_from(self, step: int, tokens: int = 0) -> None:
        """Make the next contribution cover the steps after `step`, and forget any rounding error."""
        self.sent_step = step
        self.tokens = tokens
        self.has_error = False

    def measure(self) -> None:
        """Store the contribution Δ = Θ − θ, plus the rounding error of the last one. θ is the island's own weights."""
        had_error, self.has_error = self.has_error, False
        for names in self._batches():
            for span, own in self._pieces_of(self.model.read(names)):
                delta = self._global(span)
                delta -= own
                if had_error:
                    delta += self.unsent[span]
                self.unsent[span] = delta

    def encode(self) -> Arrays:
        """Return the stored contribution as a message. This does not use the model, so training may go on."""
        message = codec.empty(self.transport, self.size)
        for span in codec.pieces(self.size):
            delta = self.unsent[span]
            if not codec.is_finite(delta):
                raise RunError(f"the weights of {self.name} are not finite, so they are not sent to the other islands")
            encoded = codec.encode(delta, self.transport)
            for name, array in codec.view(message, self.size, span).items():
                array[:] = encoded[name]
            self.unsent[span] = delta
        self.has_error = self.transport != "fp32"
        return message

    def receive(self, reply: Json, arrays: Arrays) -> None:
        """Bring Θ up to the syncer's round."""
        if reply["round"] == self.round:
            return
        try:
            if "offset" in arrays:
                codec.check({"values": arrays["offset"]}, "fp32", self.size)
                self.offset[:] = arrays["offset"]
            else:
                parts = codec.layout(self.transport, self.size)
                for number in range(self.round + 1, reply["round"] + 1):
                    self._add_to_offset({name: arrays[f"{number}/{name}"] for name in parts})
            if self.offset.digest() != reply["hash"]:
                raise ValueError("it does not lead to the syncer's hash")
        except (KeyError, ValueError) as error:
            raise RunError(f"round {reply['round']} of {self.name} cannot be used: {error}") from None
        self.round = reply["round"]

    def _add_to_offset(self, update: Arrays) -> None:
        codec.check(update, self.transport, self.size)
        for span in codec.pieces(self.size):
            offset = self.offset[span]
            codec.add(offset, codec.view(update, self.size, span))
            self.offset[span] = offset

    def mix(self, alpha: float) -> None:
        """Set θ = α · θ + (1 − α) · Θ. It is computed in a form that changes no bit where θ = Θ."""
        for names in self._batches():
            part = self.model.read(names) if alpha else {name: torch.empty(self.shapes[name]) for name in names}
            part = {name: tensor.contiguous() for name, tensor in part.items()}
            for span, own in self._pieces_of(part):
                weights = self._global(span)
                own[:] = weights - (weights - own) * alpha if alpha else weights
            self.model.write(part)

    def _global(self, span: slice) -> np.ndarray:
        return self.initial[span] - self.offset[span]

    def _batches(self) -> Iterator[list[str]]:
        batch: list[str] = []
        for name, shape in self.shapes.items():
            if batch and self.starts[name] + math.prod(shape) - self.starts[batch[0]] > BATCH_VALUES:
                yield batch
                batch = []
            batch.append(name)
        yield batch

    def _pieces_of(self, part: Part) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield views of pieces of these tensors, each with its place in the vectors."""
        for name, tensor in part.items():
            values = tensor.detach().reshape(-1).numpy()
            start = self.starts[name]
            for piece in codec.pieces(len(values)):
                yield slice(start + piece.start, start + piece.stop), values[piece]
