"""Find a container engine's socket, or start a private daemon for the length of a run."""

import asyncio
import contextlib
import hashlib
import itertools
import os
import shutil
import socket
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

import psutil
from filelock import FileLock, Timeout

from atoll.core.errors import UserError
from atoll.core.processes import Child, file_tail
from atoll.sandbox.machine import run_to_completion
from atoll.store.objects import cache_home

PRIVATE = ("podman", "dockerd")
_DOCKER = "/var/run/docker.sock"
START_SECONDS = 60
POLL_SECONDS = 0.05


class Daemon(NamedTuple):
    address: str
    options: tuple[str, ...] = ()  # the flags that tell a private daemon where its store is


def cache_folder(*parts: str) -> Path:
    folder = cache_home().joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def local_name(text: str) -> str:
    """Return a short name for `text` that is unique to this machine, since machines may share a home folder."""
    return hashlib.sha256(f"{socket.gethostname()} {text}".encode()).hexdigest()[:10]


@contextlib.asynccontextmanager
async def daemon(engine: str | None) -> AsyncIterator[Daemon]:
    """Yield the engine that a recipe's `engine` key means, starting a private daemon if it names one."""
    if engine not in PRIVATE:
        yield Daemon(engine or os.environ.get("DOCKER_HOST") or _find())
        return
    if not shutil.which(engine):
        raise UserError(f"engine = {engine!r} starts a private daemon, but {engine} is not installed")
    if engine == "dockerd" and _listens(_DOCKER):
        raise UserError("a Docker daemon is running, and a second would undo its firewall rules: leave `engine` out")
    with contextlib.ExitStack() as stack:
        # A store serves one daemon at a time, and outlives it so that images stay cached.
        for slot in itertools.count():
            store = cache_folder(f"{engine}-{local_name('')}-{slot}")
            try:
                stack.enter_context(FileLock(store / "lock", timeout=0))
                break
            except Timeout:
                if engine == "dockerd":
                    raise UserError('another run has the private dockerd: wait, or use engine = "podman"') from None
        # Sockets need short paths.
        runtime = Path(os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir(), f"atoll-{local_name(str(store))}")
        runtime.mkdir(mode=0o700, exist_ok=True)
        if runtime.lstat().st_uid != os.getuid():
            raise UserError(f"{runtime} belongs to another user")
        path = runtime / "api.sock"
        await asyncio.to_thread(_stop, engine, runtime)  # the daemon of a run that was killed
        path.unlink(missing_ok=True)
        address = f"unix://{path}"
        options = _options(engine, store, runtime)
        serve = [f"--host={address}"] if engine == "dockerd" else ["system", "service", "--time=0", address]
        log = store / "daemon.log"
        log.write_bytes(b"")
        # It has no guard, since a daemon that is killed leaves its containers running. The next run stops it properly.
        # Podman's monitor leaves a file named `oom` in its working folder when a container runs out of memory.
        child = Child([engine, *options, *serve], guard=None, log=log, cwd=runtime)
        try:
            waited = 0.0
            while not _listens(str(path)):
                if child.status is not None or waited > START_SECONDS:
                    raise UserError(f"{engine} did not start: {file_tail(log, 1000).strip()}")
                await asyncio.sleep(POLL_SECONDS)
                waited += POLL_SECONDS
            yield Daemon(address, options)
        finally:
            await run_to_completion(asyncio.to_thread(_stop, engine, runtime))
            child.process.poll()  # this reaps it


def _options(engine: str, store: Path, runtime: Path) -> tuple[str, ...]:
    if engine == "dockerd":
        return f"--data-root={store}/data", f"--exec-root={runtime}/run", f"--pidfile={runtime}/pid"
    folders = [f"--root={store}/data", f"--runroot={runtime}/run", f"--tmpdir={runtime}/tmp"]
    return *folders, f"--network-config-dir={store}/networks", "--storage-driver=overlay"


def _stop(engine: str, runtime: Path) -> None:
    """End the daemon that uses `runtime`, and the monitors that Podman keeps for minutes after each command.

    They are found by their command lines, since they may be those of a run that was killed.
    """
    daemons = []
    for process in psutil.process_iter(["name", "cmdline"]):
        if not any(f"{runtime}/" in word for word in process.info["cmdline"] or ()):
            continue
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.info["name"] == "conmon":
                process.kill()
            elif process.info["name"] == engine:
                process.terminate()
                daemons.append(process)
    _, still_running = psutil.wait_procs(daemons, timeout=30)
    for process in still_running:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _find() -> str:
    runtime = os.environ.get("XDG_RUNTIME_DIR", "/run")
    own = (f"{Path.home()}/.docker/run/docker.sock", f"{runtime}/docker.sock", f"{runtime}/podman/podman.sock")
    for path in (_DOCKER, *own):
        if _listens(path):
            return f"unix://{path}"
    raise UserError(
        "no container engine that this user may reach is running: start Docker or Podman's service, set DOCKER_HOST,"
        ' or set engine = "podman" or "dockerd" for a private daemon'
    )


def _listens(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        return probe.connect_ex(path) == 0
    return False
