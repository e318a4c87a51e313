"""A run's client for a container engine's Docker API. It labels all that it makes, so that none outlives the run."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx
import psutil
from filelock import FileLock, Timeout

from atoll.core.errors import EpisodeFailure, RunError, UserError, describe
from atoll.core.processes import Child
from atoll.core.threads import in_thread
from atoll.sandbox.daemon import cache_folder, daemon, local_name
from atoll.sandbox.machine import run_to_completion

# These labels say which run, and which of its sandboxes, a container, a network or a volume belongs to.
RUN = "atoll.run"
SANDBOX = "atoll.sandbox"
BUILD_CLEANUP_SECONDS = 20


class Engine:
    def __init__(self, address: str, options: Sequence[str] = ()) -> None:
        scheme, _, where = address.partition("://")
        if scheme not in ("unix", "tcp") or not where:
            raise UserError(f"the container engine's address must start with unix:// or tcp://, unlike {address!r}")
        if scheme == "tcp":
            port = re.fullmatch(r"[\w.:\[\]-]+:(\d+)/?", where)
            if not port or not 0 < int(port[1]) < 65536:
                raise UserError(f"the container engine's address must be tcp://HOST:PORT, unlike {address!r}")
        self.address = address
        self.options = options
        self.run_id = secrets.token_hex(8)
        self.info: dict[str, Any] = {}
        self.podman = False
        # Each running command holds a connection, so there is no limit. None is kept, so none is found closed.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        transport = httpx.AsyncHTTPTransport(uds=where if scheme == "unix" else None, limits=limits)
        url = "http://engine" if scheme == "unix" else f"http://{where}"
        self.client = httpx.AsyncClient(base_url=url, transport=transport, timeout=300, trust_env=False)

    @contextlib.asynccontextmanager
    async def stream(
        self, method: str, path: str, *, allow: Sequence[int] = (), **options: Any
    ) -> AsyncIterator[httpx.Response]:
        """Send a request. No answer, or an error status that is not in `allow`, fails the episode."""
        try:
            async with self.client.stream(method, path, **options) as response:
                if response.is_error and response.status_code not in allow:
                    await response.aread()
                    raise EpisodeFailure("sandbox", f"the engine refused {path}: {response.text.strip()[:1000]}")
                yield response
        except httpx.HTTPError as error:
            raise EpisodeFailure("sandbox", f"no answer from {self.address}: {describe(error)}") from error

    async def ask(self, method: str, path: str, **options: Any) -> httpx.Response:
        async with self.stream(method, path, **options) as response:
            await response.aread()
        return response

    async def launch(self, config: dict[str, Any]) -> str:
        """Create and start a container."""
        container: str = (await run_to_completion(self.ask("POST", "/containers/create", json=config))).json()["Id"]
        await run_to_completion(self.ask("POST", f"/containers/{container}/start"))
        return container

    async def find(self, kind: str, *labels: str) -> list[str]:
        """Return the ids of the containers, networks or volumes that have all of the labels."""
        query = {"all": "1", "filters": json.dumps({"label": labels})}
        found = (await self.ask("GET", "/containers/json" if kind == "containers" else f"/{kind}", params=query)).json()
        if kind == "volumes":
            return [volume["Name"] for volume in found["Volumes"] or ()]
        return [item["Id"] for item in found]

    async def sweep(self, label: str, kinds: Sequence[str] = ("containers", "networks", "volumes")) -> list[str]:
        """Remove everything with the label, and return what the engine still lists."""
        left = []
        for kind in kinds:
            found = await self.find(kind, label)
            for _ in range(3):  # one container may have to wait for another, whose network it shares
                if not found:
                    break
                for name in found:
                    query = {"force": "1", "v": "1"} if kind == "containers" else {}
                    await self.ask("DELETE", f"/{kind}/{name}", params=query, allow=range(400, 600))
                found = await self.find(kind, label)
            left += [f"{kind}/{name}" for name in found]
        return left


@contextlib.asynccontextmanager
async def connect(choice: str | None) -> AsyncIterator[Engine]:
    """Remove what killed runs left, yield the engine, and at the end prove that this run has left nothing.

    A run holds a lock for as long as it lives, beside a file named after its label. Only a label found that way, with
    its lock free, is ever removed: so never another user's, and never a live run's.
    """
    async with contextlib.AsyncExitStack() as stack:
        found = await stack.enter_async_context(daemon(choice))
        engine = Engine(found.address, found.options)
        stack.push_async_callback(engine.client.aclose)
        records = cache_folder("runs", local_name(engine.address))
        try:
            engine.podman = "Podman" in (await engine.ask("GET", "/version", timeout=60)).text
            engine.info = (await engine.ask("GET", "/info")).json()
            for record in records.glob("*.run"):
                with contextlib.suppress(Timeout), FileLock(record.with_suffix(".lock"), timeout=0):
                    await _clear(engine, record)
        except (EpisodeFailure, ValueError) as error:
            raise UserError(f"the container engine does not work: {getattr(error, 'detail', error)}") from error
        record = records / f"{engine.run_id}.run"
        with FileLock(record.with_suffix(".lock")):
            record.touch()
            try:
                yield engine
            finally:
                try:
                    left = await run_to_completion(_clear(engine, record))
                except EpisodeFailure as error:
                    raise RunError(f"cannot prove that the run left no container: {error.detail}") from error
                if left:
                    raise RunError(f"the engine would not remove {', '.join(left)}; the next run will try again")


async def _clear(engine: Engine, record: Path) -> list[str]:
    """Remove what the run of `record` made, and return what could not be removed."""
    left = await engine.sweep(f"{RUN}={record.stem}")
    if not left:
        record.unlink(missing_ok=True)
        record.with_suffix(".lock").unlink(missing_ok=True)
    return left


async def call(
    what: str,
    command: Sequence[str],
    env: Mapping[str, str],
    timeout: float,
    *,
    text: str = "",
    folder: Path | None = None,
) -> str:
    """Run one of the engine's programs with `text` as its input, and return its output."""
    pipe = subprocess.PIPE
    # A guard would kill a build without its current step, which would then run on in a container that nobody removes.
    child = Child(command, guard=None, env=env, cwd=folder, stdin=pipe, stdout=pipe, stderr=pipe)
    try:
        async with asyncio.timeout(timeout):
            output, errors = await asyncio.wrap_future(in_thread(child.process.communicate, text.encode()))
    except TimeoutError:
        raise EpisodeFailure("sandbox", f"{what} took more than {timeout:g} s") from None
    finally:
        if child.status is None:
            await run_to_completion(_abort(child))
    if child.status:
        ending = (output[-1000:] + errors[-1000:]).decode(errors="replace").strip()
        raise EpisodeFailure("sandbox", f"{what} failed: {ending}")
    return output.decode(errors="replace")


async def _abort(child: Child) -> None:
    """A build's step has a session of its own. With that killed first, the build fails, and removes its container."""
    killed_step = False
    for descendant in child.descendants():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(descendant.pid) != child.pid:
                descendant.kill()
                killed_step = True
    if killed_step:
        await child.wait(BUILD_CLEANUP_SECONDS)
    if child.status is None:
        await child.stop()
