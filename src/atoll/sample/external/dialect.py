"""What differs between the engines, and the HTTP calls that they share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

import httpx

from atoll.core.errors import Lost, RunError, UserError, describe
from atoll.core.images import Image
from atoll.core.sampling import Request
from atoll.core.vision import Layout
from atoll.model.weights import PROBE
from atoll.sample.server import ReplicaSpec

if TYPE_CHECKING:
    from atoll.sample.external.transfer import Broadcast

# For an answer, and for starting or loading weights.
QUICK_SECONDS, SLOW_SECONDS = 300.0, 1800.0
DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


@lru_cache(256)
def _scaled(image: Image, layout: Layout) -> str:
    """Already on its grid, so that the engine's own limits and filter do not change it."""
    from PIL.Image import Resampling

    rows, columns = layout.grid(image.width, image.height)
    return Image.of(image.pixels().resize((columns * layout.cell, rows * layout.cell), Resampling.BICUBIC)).uri


class Refused(RunError):
    """The server is alive, and did not do what it was asked."""


class EngineApi(ABC):
    """One engine's flags and routes. Once the server is lost, every call raises `Lost`, those under way too."""

    title: ClassVar[str]
    environment: ClassVar[dict[str, str]]  # of a server that the run starts
    admin_key: ClassVar[str]  # the variable with the key for changing weights
    needs: ClassVar[str]  # the likely cure for a route that is refused
    health: ClassVar[str]  # a route that never touches the model

    def __init__(self, replica: ReplicaSpec, url: str, variables: Mapping[str, str]) -> None:
        self.replica, self.url, self._variables = replica, url, variables
        self.dtype = DTYPES[replica.hardware.precision]
        self.context = max(replica.context, len(PROBE) + 1)
        self.broadcasts = replica.settings.transfer == "collective" and not replica.lora
        self.ranks = 1  # that receive a broadcast
        self.grammar_needs: str | None = None  # what the server lacks to follow a grammar, as `faults` found
        # No connection is used twice: one that the server was just closing would look like its death.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.AsyncClient(base_url=url, limits=limits, timeout=None, trust_env=False)
        self.gone: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def __str__(self) -> str:
        return f"{self.title} at {self.url}"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    @abstractmethod
    def flags(self) -> list[str]: ...

    @abstractmethod
    async def faults(self) -> list[str]:
        """What the server would have to be started with."""

    @abstractmethod
    async def generate(self, name: str, request: Request, adapter: str | None) -> tuple[list[int], list[float]]:
        """Ids and their log-probabilities. If it is aborted, those so far."""

    @abstractmethod
    async def score(self, ids: list[int], adapter: str | None) -> list[float]:
        """Of each id but the first, at temperature 1."""

    @abstractmethod
    async def abort(self, name: str | None) -> None:
        """One request, or all."""

    @abstractmethod
    async def flush(self) -> None: ...

    @abstractmethod
    async def sleep(self) -> None:
        """The weights wait in the host's memory."""

    @abstractmethod
    async def wake(self) -> None: ...

    @abstractmethod
    async def load(self, folder: Path) -> None: ...

    @abstractmethod
    async def load_adapter(self, name: str, folder: Path, fused: bool) -> None:
        """`fused` if it adapts a mixture's experts, which are stacked in one tensor."""

    @abstractmethod
    async def unload_adapter(self, name: str) -> None: ...

    @abstractmethod
    def broadcast(self, group: str) -> "Broadcast": ...

    @abstractmethod
    async def label(self) -> str:
        """The server's own name for the version that it has."""

    async def prompt(self, request: Request) -> tuple[list[int], list[str]]:
        """As both engines take it: ids with one placeholder for each image, and the images as URIs."""
        ids, layout = request.prompt_ids, self.replica.layout
        if not request.images:
            return ids, []
        assert layout
        for shown in reversed(request.images):
            ids = ids[: shown.start + 1] + ids[shown.end :]
        if ids.count(layout.placeholder) > len(request.images):
            raise Refused(f"the model has sampled an image's placeholder, which {self} would take for an image")
        return ids, [await asyncio.to_thread(_scaled, shown.image, layout) for shown in request.images]

    def check_length(self, request: Request, length: int) -> None:
        """The engine expands the placeholders itself."""
        if length != len(request.prompt_ids):
            raise Refused(f"{self} made {length} tokens of a prompt with images, and not {len(request.prompt_ids)}")

    async def set_label(self, label: str) -> None:
        await self.post("/update_weight_version", new_version=label)

    def key_for(self, route: str) -> str:
        return self.admin_key

    def headers(self, route: str) -> dict[str, str]:
        key = self._variables.get(self.key_for(route), "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError(f"{self.key_for(route)} has characters that a header cannot hold")
        return {"Authorization": f"Bearer {key}"} if key else {}

    async def is_up(self) -> bool:
        try:
            return (await self._http.get(self.health, timeout=10)).status_code < 500
        except httpx.HTTPError:
            return False

    async def get(self, route: str) -> Any:
        return await self._call("GET", route, None, QUICK_SECONDS)

    async def post(self, route: str, seconds: float | None = 0, /, **body: Any) -> Any:
        """By default it must be quick. With None, it may take any time."""
        return await self._call("POST", route, body, QUICK_SECONDS if seconds == 0 else seconds)

    def lose(self, cause: str) -> NoReturn:
        if not self.gone.done():
            self.gone.set_result(f"{self} {cause}" + ("" if self.replica.url else f"; see {self.replica.log}"))
        raise Lost("sampler", self.gone.result())

    async def _call(self, method: str, route: str, body: Any, seconds: float | None) -> Any:
        if self.gone.done():
            self.lose("")
        call = asyncio.create_task(self._http.request(method, route, json=body, headers=self.headers(route)))
        try:
            either: list[asyncio.Future[Any]] = [call, self.gone]
            await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if not call.done():
                self.lose(f"did not answer {route} in time")
            response = call.result()
        except httpx.HTTPError as error:
            self.lose(f"is gone ({describe(error)})")
        finally:
            call.cancel()
        if response.status_code >= 500:
            if route == self.health:
                self.lose("says that its engine is dead")
            await self.get(self.health)
        if response.status_code == 401:
            raise UserError(f"{self} wants a key for {route}: set {self.key_for(route)} to it")
        if not response.is_success:
            raise Refused(f"{self} answered {route} with {response.status_code}: {response.text[:500]}")
        try:
            return response.json()
        except ValueError:
            return response.text
