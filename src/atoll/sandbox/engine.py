"""One run's use of a container engine, over the Docker API: what it makes is labelled, and none of it outlives it."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import signal
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx
import psutil
from filelock import FileLock, Timeout

from atoll.core.errors import EpisodeFailure, RunError, UserError, describe
from atoll.sandbox.daemon import cache_folder, daemon, local_name
from atoll.sandbox.machine import finish

RUN, SANDBOX = "atoll.run", "atoll.sandbox"


class Engine:
    def __init__(self, address: str, options: Sequence[str] = ()) -> None:
        scheme, _, where = address.partition("://")
        if scheme not in ("unix", "tcp") or not where:
            raise UserError(f"the container engine's address must start with unix:// or tcp://, unlike {address!r}")
        if scheme == "tcp" and not (
            (port := re.fullmatch(r"[\w.:\[\]-]+:(\d+)/?", where)) and 0 < int(port[1]) < 65536
        ):
            raise UserError(f"the container engine's address must be tcp://HOST:PORT, unlike {address!r}")
        self.address, self.options = address, options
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
        """An error status that is not in `allow` is the sandbox's fault, and so is no answer."""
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
        container: str = (await finish(self.ask("POST", "/containers/create", json=config))).json()["Id"]
        await finish(self.ask("POST", f"/containers/{container}/start"))
        return container

    async def find(self, kind: str, *labels: str) -> list[str]:
        """The ids of the containers, networks or volumes that have all of the labels."""
        query = {"all": "1", "filters": json.dumps({"label": labels})}
        found = (await self.ask("GET", "/containers/json" if kind == "containers" else f"/{kind}", params=query)).json()
        if kind == "volumes":
            return [volume["Name"] for volume in found["Volumes"] or ()]
        return [each["Id"] for each in found]

    async def sweep(self, label: str, kinds: Sequence[str] = ("containers", "networks", "volumes")) -> list[str]:
        """Remove everything with the label. Returns what is still there, as the engine lists it."""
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
    """Reap what killed runs left, serve this run, then prove that nothing of its own is left.

    A run holds a lock for as long as it lives, beside a file named after its label. Only a label found that way, with
    its lock free, is ever reaped: so never another user's, and never a live run's.
    """
    async with daemon(choice) as found, contextlib.aclosing((engine := Engine(*found)).client):
        ledger = cache_folder("runs", local_name(engine.address))
        try:
            engine.podman = "Podman" in (await engine.ask("GET", "/version", timeout=60)).text
            engine.info = (await engine.ask("GET", "/info")).json()
            for record in ledger.glob("*.run"):
                with contextlib.suppress(Timeout), FileLock(record.with_suffix(".lock"), timeout=0):
                    await _clear(engine, record)
        except (EpisodeFailure, ValueError) as error:
            raise UserError(f"the container engine does not work: {getattr(error, 'detail', error)}") from error
        record = ledger / f"{engine.run_id}.run"
        with FileLock(record.with_suffix(".lock")):
            record.touch()
            try:
                yield engine
            finally:
                try:
                    left = await finish(_clear(engine, record))
                except EpisodeFailure as error:
                    raise RunError(f"cannot prove that the run left no container: {error.detail}") from error
                if left:
                    raise RunError(f"the engine would not remove {', '.join(left)}; the next run will try again")


async def _clear(engine: Engine, record: Path) -> list[str]:
    if not (left := await engine.sweep(f"{RUN}={record.stem}")):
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
    """The output of one of the engine's programs, given `text` as its input."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, env=env, cwd=folder, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
    )
    try:
        output, errors = await asyncio.wait_for(process.communicate(text.encode()), timeout)
    except TimeoutError:
        raise EpisodeFailure("sandbox", f"{what} took more than {timeout:g} s") from None
    finally:
        if process.returncode is None:
            await finish(_end(process))
    if process.returncode:
        ending = (output[-1000:] + errors[-1000:]).decode(errors="replace").strip()
        raise EpisodeFailure("sandbox", f"{what} failed: {ending}")
    return output.decode(errors="replace")


async def _end(process: asyncio.subprocess.Process) -> None:
    """A build's step has a session of its own. With that killed first, the build fails, and removes its container."""
    apart = False
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(child.pid) != process.pid:
                    child.kill()
                    apart = True
    if apart:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), 20)
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
