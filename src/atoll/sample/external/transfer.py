"""The two ways that weights reach a server. Both are receivers, so both run where the learner's first rank does."""

import json
import socket
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import httpx
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from atoll.core.errors import RunError, describe
from atoll.core.threads import in_thread
from atoll.model.weights import Part
from atoll.sample.external.dialect import QUICK_SECONDS, EngineApi


class Link(NamedTuple):
    """The learner's end of a group."""

    send: Callable[[list[Tensor]], object]
    abort: Callable[[], object]  # or a broadcast that nobody takes would hold the learner's GPU for good


# The groups that this process has joined, which outlast the receiver of one publication. None if the server died.
GROUPS: dict[str, Link | None] = {}


def leave(group: str) -> None:
    if link := GROUPS.pop(group, None):
        link.abort()


@dataclass
class Files:
    folder: Path
    as_saved: bool = True

    def __call__(self, part: Part) -> None:
        self._save(part, f"model-{uuid.uuid4().hex}")

    def make_adapter(self, config: dict[str, Any]) -> None:
        """The engines read an adapter from one file."""
        parts = list(self.folder.glob("*.safetensors"))
        self._save({name: tensor for file in parts for name, tensor in load_file(file).items()}, "adapter_model")
        (self.folder / "adapter_config.json").write_text(json.dumps(config))
        for file in parts:
            file.unlink()

    def _save(self, part: Part, name: str) -> None:
        file = self.folder / f"{name}.safetensors"
        copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in part.items()}
        try:
            save_file(copies, file, {"format": "pt"})
            file.chmod(0o644)
        except (OSError, SafetensorError) as error:
            # The folder goes when its replica dies, and the learner's other receivers must go on.
            if self.folder.exists() and not isinstance(error, FileNotFoundError):
                raise RunError(f"the sampler's weights cannot be written to {self.folder}: {error}") from error


class Broadcast(ABC):
    """Tells the server what is coming over HTTP, and sends it over the engine's group."""

    as_saved = True
    # The routes that begin and end an update, and the one that ends the group.
    opens: ClassVar[str]
    closes: ClassVar[str]
    leaves: ClassVar[str]

    def __init__(self, engine: EngineApi, group: str) -> None:
        self.url, self.health, self.headers = engine.url, engine.health, engine.headers(self.opens)
        self.group, self.ranks, self.device = group, engine.ranks, engine.replica.hardware.device
        self._opened = False

    @abstractmethod
    def join(self, address: str) -> Link:
        """Be rank 0 of a new group, at this address."""

    @abstractmethod
    def announce(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> tuple[str, dict[str, Any]]: ...

    def __call__(self, part: Part) -> None:
        try:
            self._send(part)
        except (httpx.HTTPError, OSError, RuntimeError) as error:
            leave(self.group)
            GROUPS[self.group] = None
            # A dead server is found by `commit`, and replaced. The learner's other receivers must go on.
            with suppress(httpx.HTTPError):
                if httpx.get(self.url + self.health, timeout=QUICK_SECONDS, trust_env=False).status_code < 500:
                    raise RunError(f"the broadcast to {self.url} failed: {describe(error)}") from error

    def _send(self, part: Part) -> None:
        if self.group not in GROUPS:
            url = httpx.URL(self.url)
            with socket.create_connection((url.host, url.port or socket.getservbyname(url.scheme)), 60) as connection:
                address = connection.getsockname()[0]
            GROUPS[self.group] = self.join(address)
        if not (link := GROUPS[self.group]):
            return
        if not self._opened:
            self._post(self.opens, {})
            self._opened = True
        tensors = [tensor.detach().to(self.device).contiguous() for tensor in part.values()]
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
        route, body = self.announce(list(part), dtypes, [list(tensor.shape) for tensor in tensors])
        self.together(route, body, lambda: link.send(tensors))

    def together(self, route: str, body: dict[str, Any], ours: Callable[[], Any]) -> Any:
        """Each side waits for the other, and would wait on if the other failed. So neither gets this thread."""
        gpu = torch.cuda.current_device() if self.device == "cuda" else None

        def run(work: Callable[[], Any]) -> Any:
            with nullcontext() if gpu is None else torch.cuda.device(gpu):
                return work()

        futures = [in_thread(run, work) for work in (ours, lambda: self._post(route, body))]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
        return futures[0].result()

    def _post(self, route: str, body: dict[str, Any]) -> None:
        response = httpx.post(self.url + route, json=body, headers=self.headers, timeout=QUICK_SECONDS, trust_env=False)
        if not response.is_success:
            raise RuntimeError(f"{route} gave {response.status_code}: {response.text[:500]}")
