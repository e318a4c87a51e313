"""The base class for the HTTP APIs of vLLM and SGLang. It makes the calls, and each subclass knows the routes."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import httpx
import numpy as np

from atoll.core.errors import Lost, RunError, UserError, describe
from atoll.core.images import Image
from atoll.core.sampling import Request
from atoll.core.vision import Layout
from atoll.model.settings import experts_per_token
from atoll.model.weight_probe import PROBE
from atoll.sample.external.timeouts import QUICK_SECONDS
from atoll.sample.external.transfer import BroadcastReceiver, Endpoint, IpcReceiver
from atoll.sample.server import ReplicaSpec

DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


class Refused(RunError):
    """The server is alive, but did not do what it was asked."""


class Generated(NamedTuple):
    ids: list[int]
    logprobs: list[float]
    experts: np.ndarray | None = None  # as in `Completion`


class EngineApi(ABC):
    """The API of one server. Once the server is lost, every call raises `Lost`, including those that are under way.

    `variables` are the environment variables from which its API keys are read. With `socket`, the server listens on
    that Unix socket, and not at the host of `url`.
    """

    title: ClassVar[str]
    environment: ClassVar[dict[str, str]]  # extra variables for a server that the run starts
    admin_key: ClassVar[str]  # the name of the variable that has the key for changing weights
    refusal_advice: ClassVar[str]  # what the server probably lacks, if it refuses a route when we connect
    health_route: ClassVar[str]  # a route that never runs the model
    # These routes begin and end an update that does not come from files.
    begin_route: ClassVar[str]
    end_route: ClassVar[str]
    broadcast_class: ClassVar[type[BroadcastReceiver]]
    ipc_class: ClassVar[type[IpcReceiver]]
    # The variable that lets the server unpickle anything, if it needs that to take handles of tensors.
    unpickling_variable: ClassVar[str | None] = None

    def __init__(self, replica: ReplicaSpec, url: str, variables: Mapping[str, str], socket: str | None = None) -> None:
        self.replica = replica
        self.url = url
        self.socket = socket
        self._variables = variables
        self.dtype = DTYPES[replica.hardware.precision]
        self.context = max(replica.context, len(PROBE) + 1)
        self.broadcasts = replica.transfer == "collective"
        self.experts_per_token = 0 if replica.routing_replay is False else experts_per_token(replica.model)
        self.wants_experts = self.experts_per_token > 0
        if replica.routing_replay and not self.wants_experts:
            raise UserError(f"sampling.routing_replay with {self.title} needs num_experts_per_tok in config.json")
        # `unmet_requirements` sets these three from the server's configuration.
        self.gives_experts = False
        self.ranks = 1  # the number of the server's processes that receive a broadcast
        self.grammar_needs: str | None = None  # the flags that it lacks to follow a grammar
        # No connection is used twice, because one that the server was just closing would look like its death.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        transport = httpx.AsyncHTTPTransport(uds=socket, limits=limits, trust_env=False)
        self._http = httpx.AsyncClient(base_url=url, transport=transport, timeout=None, trust_env=False)
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # its result is the cause

    def __str__(self) -> str:
        return f"{self.title} at {self.socket or self.url}"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    @abstractmethod
    def flags(self) -> list[str]:
        """Return the command-line arguments with which the run starts a server."""

    @abstractmethod
    async def unmet_requirements(self) -> list[str]:
        """Check the server's configuration. Return the flags and variables that it would have to be restarted with."""

    @abstractmethod
    async def generate(self, request_id: str, request: Request, adapter: str | None) -> Generated:
        """Return the reply, with its experts if they are wanted. If the request is aborted, return the reply so far."""

    @abstractmethod
    async def score(self, ids: list[int], adapter: str | None) -> list[float]:
        """Return the log-probability of each id but the first, at temperature 1."""

    @abstractmethod
    async def abort(self, request_id: str | None) -> None:
        """Abort one request, or with None all of them."""

    @abstractmethod
    async def flush_cache(self) -> None:
        """Drop the prefix cache."""

    @abstractmethod
    async def sleep(self) -> None:
        """Free the GPU, and keep the weights in the host's memory."""

    @abstractmethod
    async def wake(self, has_weights: bool) -> None:
        """Take the GPU back. With `has_weights`, the calls of `ipc_calls` have already brought the weights back."""

    @abstractmethod
    def ipc_calls(self, asleep: bool) -> list[tuple[str, dict[str, Any]]]:
        """Return the calls that come before an update in the GPU's memory. They wake the weights, and not the cache."""

    @abstractmethod
    async def load(self, folder: Path) -> None:
        """Replace the model's weights with those in `folder`."""

    @abstractmethod
    async def load_adapter(self, name: str, folder: Path, fused: bool) -> None:
        """Load a LoRA adapter. `fused` is True if it adapts a mixture's experts, which are stacked in one tensor."""

    @abstractmethod
    async def unload_adapter(self, name: str) -> None: ...

    @abstractmethod
    async def label(self) -> str:
        """Return the name that the server has for its current weights."""

    async def set_label(self, label: str) -> None:
        await self.post("/update_weight_version", new_version=label)

    def broadcast_receiver(self, group: str) -> BroadcastReceiver:
        return self.broadcast_class(self._endpoint(), self.begin_route, group, self.ranks, self.replica.hardware.device)

    def ipc_receiver(self, asleep: bool) -> IpcReceiver:
        calls = [*self.ipc_calls(asleep), (self.begin_route, {})]
        return self.ipc_class(self._endpoint(), calls, self.replica.hardware.device)

    def _endpoint(self) -> Endpoint:
        return Endpoint(self.url, self.socket, self.health_route, self.headers(self.begin_route))

    async def prompt(self, request: Request) -> tuple[list[int], list[str]]:
        """Return the prompt as both engines take it: ids with one placeholder for each image, and the images' URIs."""
        ids = request.prompt_ids
        if not request.images:
            return ids, []
        layout = self.replica.layout
        assert layout
        for shown in reversed(request.images):
            ids = ids[: shown.start + 1] + ids[shown.end :]
        if ids.count(layout.placeholder) > len(request.images):
            raise Refused(f"the model has sampled an image's placeholder, which {self} would take for an image")
        return ids, [await asyncio.to_thread(_scaled_uri, shown.image, layout) for shown in request.images]

    def check_length(self, request: Request, length: int) -> None:
        """Check that the engine, which expands the placeholders itself, got a prompt as long as ours."""
        if length != len(request.prompt_ids):
            raise Refused(f"{self} made {length} tokens of a prompt with images, and not {len(request.prompt_ids)}")

    def key_variable(self, route: str) -> str:
        """Return the name of the environment variable that has the API key for this route."""
        return self.admin_key

    def headers(self, route: str) -> dict[str, str]:
        key = self._variables.get(self.key_variable(route), "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError(f"{self.key_variable(route)} has characters that a header cannot hold")
        return {"Authorization": f"Bearer {key}"} if key else {}

    async def is_up(self) -> bool:
        try:
            return (await self._http.get(self.health_route, timeout=10)).status_code < 500
        except httpx.HTTPError:
            return False

    async def get(self, route: str) -> Any:
        return await self._call("GET", route, None, QUICK_SECONDS)

    async def post(self, route: str, /, **body: Any) -> Any:
        return await self._call("POST", route, body, QUICK_SECONDS)

    async def post_with_timeout(self, route: str, seconds: float | None, /, **body: Any) -> Any:
        """Make a call that may be slow. With `seconds` None, it may take any time."""
        return await self._call("POST", route, body, seconds)

    def raise_lost(self, cause: str) -> NoReturn:
        """Mark the server as lost, and raise `Lost`. If it was lost already, the first cause is kept."""
        if not self.lost.done():
            see_log = "" if self.replica.url else f"; see {self.replica.log}"
            self.lost.set_result(f"{self} {cause}{see_log}")
        raise Lost("sampler", self.lost.result())

    def raise_if_lost(self) -> None:
        if self.lost.done():
            raise Lost("sampler", self.lost.result())

    async def _call(self, method: str, route: str, body: Any, seconds: float | None) -> Any:
        response = await self._send(method, route, body, seconds)
        if response.status_code >= 500:
            if route == self.health_route:
                self.raise_lost("says that its engine is dead")
            await self.get(self.health_route)  # raises `Lost` if the error came from a dead engine
        if response.status_code == 401:
            raise UserError(f"{self} wants a key for {route}: set {self.key_variable(route)} to it")
        if not response.is_success:
            raise Refused(f"{self} answered {route} with {response.status_code}: {response.text[:500]}")
        try:
            return response.json()
        except ValueError:
            return response.text

    async def _send(self, method: str, route: str, body: Any, seconds: float | None) -> httpx.Response:
        """Wait for the response, but stop waiting as soon as any other call finds the server lost."""
        self.raise_if_lost()
        call = asyncio.create_task(self._http.request(method, route, json=body, headers=self.headers(route)))
        try:
            either: list[asyncio.Future[Any]] = [call, self.lost]
            await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                self.raise_lost(f"did not answer {route} in time")
            return call.result()
        except httpx.HTTPError as error:
            self.raise_lost(f"is gone ({describe(error)})")
        finally:
            call.cancel()


@lru_cache(256)
def _scaled_uri(image: Image, layout: Layout) -> str:
    """Scale an image to its final size here, so that the engine's own size limits and filter do not change it."""
    from PIL.Image import Resampling

    rows, columns = layout.grid(image.width, image.height)
    return Image.of(image.pixels().resize((columns * layout.cell, rows * layout.cell), Resampling.BICUBIC)).uri
