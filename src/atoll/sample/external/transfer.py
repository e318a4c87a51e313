"""The three ways in which weights reach vLLM or SGLang: in files, by a broadcast, or in a shared GPU's memory.

Each is a `Receiver`, so it may run in the process of one of the learner's ranks.
"""

import json
import socket
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import httpx
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from atoll.core.errors import RunError, describe
from atoll.core.threads import in_thread
from atoll.model.weights import Part, SharedGpuReceiver
from atoll.sample.external.timeouts import QUICK_SECONDS


@dataclass
class FileReceiver:
    """Writes each part to a file in `folder`, from which the server then loads the weights."""

    folder: Path
    as_saved: bool = True

    def __call__(self, part: Part) -> None:
        self._save(part, f"model-{uuid.uuid4().hex}")

    def make_adapter(self, config: dict[str, Any]) -> None:
        """Join the parts into a peft adapter, since the engines read an adapter from a single file."""
        files = list(self.folder.glob("*.safetensors"))
        self._save({name: tensor for file in files for name, tensor in load_file(file).items()}, "adapter_model")
        (self.folder / "adapter_config.json").write_text(json.dumps(config))
        for file in files:
            file.unlink()

    def _save(self, part: Part, name: str) -> None:
        file = self.folder / f"{name}.safetensors"
        copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in part.items()}
        try:
            save_file(copies, file, {"format": "pt"})
            file.chmod(0o644)
        except (OSError, SafetensorError) as error:
            # The folder is deleted when its replica dies. That is no error here, since the other replicas must go on.
            if self.folder.exists() and not isinstance(error, FileNotFoundError):
                raise RunError(f"the sampler's weights cannot be written to {self.folder}: {error}") from error


@dataclass(frozen=True)
class Endpoint:
    """A server's address, for the blocking calls of a receiver."""

    url: str
    socket: str | None  # the path of its Unix socket, if it has no port
    health_route: str
    headers: dict[str, str] = field(repr=False)  # they hold the API key

    def post(self, route: str, body: dict[str, Any]) -> None:
        with self._client() as client:
            response = client.post(self.url + route, json=body, headers=self.headers)
        if not response.is_success:
            raise RuntimeError(f"{route} gave {response.status_code}: {response.text[:500]}")

    def is_alive(self) -> bool:
        try:
            with self._client() as client:
                return client.get(self.url + self.health_route).status_code < 500
        except httpx.HTTPError:
            return False

    def _client(self) -> httpx.Client:
        # Loading certificates takes longer than the call, and plain HTTP has no use for them.
        transport = httpx.HTTPTransport(uds=self.socket, verify=self.url.startswith("https"), trust_env=False)
        return httpx.Client(transport=transport, timeout=QUICK_SECONDS, trust_env=False)


class Communicator(NamedTuple):
    """The learner's end of the process group that it shares with one server."""

    send: Callable[[list[Tensor]], object]
    abort: Callable[[], object]  # without this, a broadcast that nobody receives would block the learner's GPU for good


# This process has joined these groups. A group outlasts the receiver of one update. It is None once it has failed.
_communicators: dict[str, Communicator | None] = {}


def leave_group(group: str) -> None:
    if communicator := _communicators.pop(group, None):
        communicator.abort()


@dataclass
class BroadcastReceiver(ABC):
    """Announces each part to the server over HTTP, and broadcasts it over a process group that the two share."""

    leave_route: ClassVar[str]  # destroys the group

    server: Endpoint
    begin_route: str
    group: str  # the name of the process group
    server_ranks: int
    device: str
    as_saved: bool = True
    _has_begun: bool = False

    @abstractmethod
    def join(self, address: str) -> Communicator:
        """Create the group, with this process as rank 0 at `address`."""

    @abstractmethod
    def announcement(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> tuple[str, dict[str, Any]]:
        """Return the route and the body of the call that makes the server receive these tensors."""

    def __call__(self, part: Part) -> None:
        try:
            self._send(part)
        except (httpx.HTTPError, OSError, RuntimeError) as error:
            leave_group(self.group)
            _communicators[self.group] = None
            # A dead server is no error here, since the other replicas must go on. `commit` finds it, to be replaced.
            if self.server.is_alive():
                raise RunError(f"the broadcast to {self.server.url} failed: {describe(error)}") from error

    def _send(self, part: Part) -> None:
        if self.group not in _communicators:
            _communicators[self.group] = self.join(self._own_address())
        communicator = _communicators[self.group]
        if not communicator:
            return
        if not self._has_begun:
            self.server.post(self.begin_route, {})
            self._has_begun = True
        tensors = [tensor.detach().to(self.device).contiguous() for tensor in part.values()]
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
        route, body = self.announcement(list(part), dtypes, [list(tensor.shape) for tensor in tensors])
        self.run_collective(route, body, lambda: communicator.send(tensors))

    def run_collective(self, route: str, body: dict[str, Any], our_side: Callable[[], Any]) -> Any:
        """Start the server's side of a collective with a POST, run `our_side` at the same time, and return its result.

        Each side waits for the other, and would wait for ever if the other failed. So each gets a thread of its own.
        """
        gpu = torch.cuda.current_device() if self.device == "cuda" else None

        def on_our_gpu(work: Callable[[], Any]) -> Any:
            with nullcontext() if gpu is None else torch.cuda.device(gpu):
                return work()

        ours = in_thread(on_our_gpu, our_side)
        theirs = in_thread(on_our_gpu, lambda: self.server.post(route, body))
        for future in wait([ours, theirs], return_when=FIRST_EXCEPTION).done:
            future.result()  # raises its error, if it failed
        return ours.result()

    def _own_address(self) -> str:
        """Return this machine's address on the network through which it reaches the server."""
        url = httpx.URL(self.server.url)
        with socket.create_connection((url.host, url.port or socket.getservbyname(url.scheme)), 60) as connection:
            return connection.getsockname()[0]


class Handle(NamedTuple):
    """Lets another process read one tensor of this one, for as long as the tensor lives."""

    gpu: str  # its UUID, since each process numbers the GPUs in its own way
    arguments: tuple[Any, ...]  # those of torch's `rebuild_cuda_tensor`


def handle_of(tensor: Tensor) -> Handle:
    _, arguments = reduce_tensor(tensor)
    return Handle(str(torch.cuda.get_device_properties(tensor.device).uuid), arguments)


class SharedTensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    handle: Handle


@dataclass
class IpcReceiver(SharedGpuReceiver):
    """Passes CUDA IPC handles over HTTP, with which the server copies each part within the GPU."""

    server: Endpoint
    first_calls: list[tuple[str, dict[str, Any]]]  # the routes and bodies that make the server ready for the first part
    device: str
    _has_failed: bool = False

    @abstractmethod
    def announcement(self, by_gpu: Sequence[list[SharedTensor]]) -> tuple[str, dict[str, Any]]:
        """Return the route and the body of the call that makes the server read these tensors."""

    def share(self, part: Part) -> tuple[Part, list[SharedTensor]]:
        copies = {name: tensor.detach().to(self.device, copy=True).contiguous() for name, tensor in part.items()}
        try:
            shared = [
                SharedTensor(name, str(copy.dtype).removeprefix("torch."), list(copy.shape), handle_of(copy))
                for name, copy in copies.items()
            ]
        except RuntimeError as error:
            raise self._failure(error) from error
        if self.device == "cuda":
            torch.cuda.current_stream().synchronize()  # the server's reads are not ordered after our copies
        return copies, shared

    def load(self, handles: Sequence[list[SharedTensor]]) -> None:
        if self._has_failed:
            return
        try:
            while self.first_calls:
                self.server.post(*self.first_calls.pop(0))
            self.server.post(*self.announcement(handles))
        except (httpx.HTTPError, OSError, RuntimeError) as error:
            self._has_failed = True
            # A dead server is no error here, since the other replicas must go on. `commit` finds it, to be replaced.
            if self.server.is_alive():
                raise self._failure(error) from error

    def _failure(self, error: Exception) -> RunError:
        advice = 'sampler.transfer = "disk" does without it'
        return RunError(f"weights could not be passed in the GPU's memory ({describe(error)}): {advice}")
