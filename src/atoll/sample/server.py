"""The interface between a run and one replica of a sampler, whichever engine that is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn, Protocol

from atoll.core.sampling import Sampler
from atoll.core.vision import Layout
from atoll.model.hardware import Hardware
from atoll.model.settings import LoraSettings
from atoll.model.weights import Receiver, Weights
from atoll.sample.settings import SamplerSettings

IPC_DEVICES = ("cuda",)  # on these, one process can read another's tensors


class Server(Sampler, Protocol):
    """A sampler whose weights can be updated. Once it has died, every method raises `Lost`.

    A weight update is a call to `begin`, then calls to the receiver, and then `commit`. Requests that are in flight
    continue afterwards, and each token records the policy version that sampled it.
    """

    async def begin(self) -> Receiver:
        """Start a weight update, and return the receiver to which the learner must send the weights."""

    async def commit(self, weights: Weights) -> str:
        """Wake up, drop the prefix cache, and serve the weights that were received. Return their hash.

        A server that cannot compute a hash is checked with the probe instead. It returns `weights.hash` if it passes,
        and raises `RunError` if it does not.
        """

    async def forget(self) -> None:
        """Drop the prefix cache."""

    async def sleep(self) -> None:
        """Free the GPU for the learner, until the next `commit`."""

    async def run(self) -> NoReturn:
        """Run until cancelled. The other methods need this. Raise `Lost` or `RunError` if the server fails."""


@dataclass(frozen=True)
class ReplicaSpec:
    """All that is needed to start one replica of vLLM or SGLang, or to connect to one that is running."""

    settings: SamplerSettings
    model: Path
    hardware: Hardware
    lora: LoraSettings | None
    context: int  # the most tokens in a prompt and its reply together
    log: Path  # gets the output of a server that the run starts
    url: str | None = None  # is set for a server that is already running
    devices: tuple[int, ...] | None = None  # its indices among the visible GPUs; by default it gets all
    host: str = "127.0.0.1"  # where a started server listens; for a collective transfer, the learner must reach it
    layout: Layout | None = None  # is set for a vision-language model
    routing_replay: bool | None = False  # whether it must give a mixture's experts; with None, it does if it can

    @property
    def transfer(self) -> Literal["disk", "collective", "ipc"]:
        """How weights reach it. With `ipc`, it reads them from the learner's memory, on the GPUs that they share."""
        settings = self.settings
        if self.lora:
            return "disk"  # the engines read an adapter only from a file
        if settings.transfer:
            return settings.transfer
        return "ipc" if settings.shares_gpu and not settings.folder and self.hardware.device in IPC_DEVICES else "disk"
