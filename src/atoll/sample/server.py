"""What a run asks of one replica of a sampler, whichever engine it is."""

from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Protocol

from atoll.core.sampling import Sampler
from atoll.core.vision import Layout
from atoll.model.hardware import Hardware
from atoll.model.settings import LoraSettings
from atoll.model.weights import Receiver, Weights
from atoll.sample.settings import SamplerSettings


class Server(Sampler, Protocol):
    """A publication is `begin`, calls to its receiver, and `commit`. Requests in flight go on across it, and each
    token knows its version. Once the server is gone, every method raises `Lost`."""

    async def begin(self) -> Receiver: ...

    async def commit(self, weights: Weights) -> str:
        """Serve what was received, awake and with no prefix cached before. Returns the hash of what is served.

        A server that gives no hash is probed: it returns `weights.hash` if it passes, and raises `RunError` if not.
        """

    async def forget(self) -> None:
        """Drop the prefix cache."""

    async def sleep(self) -> None:
        """Leave the GPU to the learner until the next `commit`."""

    async def run(self) -> NoReturn:
        """Must be running for the other methods to return. Raises `Lost` or `RunError` if the server fails."""


@dataclass(frozen=True)
class ReplicaSpec:
    """What one vLLM or SGLang replica is started from, or found at."""

    settings: SamplerSettings
    model: Path
    hardware: Hardware
    lora: LoraSettings | None
    context: int
    log: Path  # for the output of a server that the run starts
    url: str | None = None
    devices: tuple[int, ...] | None = None  # its places among the visible GPUs; by default, all
    host: str = "127.0.0.1"  # where a started server listens; for a collective transfer, the learner must reach it
    layout: Layout | None = None  # of a model that sees
