"""Build and pull container images. Each is made once, however many episodes and runs ask for it at the same time."""

import asyncio
import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from atoll.core.errors import EpisodeFailure
from atoll.sandbox.daemon import cache_folder, local_name
from atoll.sandbox.engine import Engine, call
from atoll.sandbox.machine import pack

# These versions of Podman tie a build step to one of the service's threads, which any other request may end.
# See https://github.com/containers/podman/issues/17918.
_KILLS_BUILDS = re.compile(r"4\.[1-5]\.")


def content_hash(folder: Path) -> str:
    """Hash a folder's names, contents, link targets and executable bits, but not its times, owners or location."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        fields: list[object] = [path.relative_to(folder).as_posix()]
        if path.is_symlink():
            fields.append(os.readlink(path))
        elif path.is_file():
            with path.open("rb") as file:
                fields += [hashlib.file_digest(file, "sha256").hexdigest(), path.stat().st_mode & 0o100]
        digest.update(repr(fields).encode())
    return digest.hexdigest()


class Images:
    """Builds and pulls go through the engine's own program, which knows `.dockerignore` and the user's logins."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.program = "podman" if engine.podman and shutil.which("podman") else "docker"
        self._tags: dict[tuple[object, ...], str] = {}
        self._making: dict[str, asyncio.Task[str]] = {}
        self._built_instead: set[str] = set()

    async def tag(self, folder: Path, options: Sequence[str] = ()) -> str:
        """Return the name of the image that this folder builds. It depends only on the content and the options."""
        key = (folder, *options)
        if key not in self._tags:
            inputs = repr((await asyncio.to_thread(content_hash, folder), *options))
            self._tags[key] = f"localhost/atoll-task:{hashlib.sha256(inputs.encode()).hexdigest()[:24]}"
        return self._tags[key]

    async def has(self, name: str) -> bool:
        return (await self.engine.ask("GET", f"/images/{name}/json", allow=[404])).is_success

    async def build(self, folder: Path, timeout: float, options: Sequence[str] = ()) -> str:
        tag = await self.tag(folder, options)
        command = ["build", "--force-rm", f"--tag={tag}", *options, "."]
        if self.program == "podman":
            command.append("--pull=missing")  # this is Docker's default
        return await self._make_once(tag, lambda: self._build(command, timeout, folder))

    @property
    def kills_builds(self) -> bool:
        """True if this engine's service may kill a build that is running."""
        return self.engine.podman and bool(_KILLS_BUILDS.match(self.engine.info["ServerVersion"]))

    async def direct_build_command(self) -> list[str] | None:
        """Return a command that builds in the engine's store without its service, if that is needed and possible."""
        if not self.kills_builds or self.program != "podman":
            return None
        command = ["podman", "--remote=false", *self.engine.options]
        find_store = [*command, "info", "--format={{.Host.Hostname}} {{.Store.GraphRoot}}"]
        info = self.engine.info
        with contextlib.suppress(EpisodeFailure):
            store = await call("finding the store", find_store, os.environ, 60)
            if store == f"{info['Name']} {info['DockerRootDir']}\n":
                return command
        return None

    async def pull(self, name: str, timeout: float) -> str:
        # Docker assumes its own registry for a short name, and Podman does not.
        first, slash, _ = name.partition("/")
        names_registry = bool(slash) and ("." in first or ":" in first or first == "localhost")
        full = name if names_registry else f"docker.io/{name}"
        return await self._make_once(name, lambda: self._run_program(f"pulling {name}", ["pull", "--", full], timeout))

    async def pull_or_build(self, name: str, folder: Path, timeout: float, options: Sequence[str] = ()) -> str:
        """Pull the named image. If that fails, build the folder's Dockerfile instead.

        The pull is not tried again, so that all episodes of a run have the same image.
        """
        if name not in self._built_instead:
            try:
                return await self.pull(name, timeout)
            except EpisodeFailure:
                if not (folder / "Dockerfile").is_file():
                    raise
                self._built_instead.add(name)
        return await self.build(folder, timeout, options)

    async def empty(self) -> str:
        """Return the name of an image that holds no programs."""
        query = {"fromSrc": "-", "repo": "localhost/atoll-empty:1"}
        layer = b"".join(pack({"/empty": b""}, 0o644))
        return await self._make_once(
            query["repo"], lambda: self.engine.ask("POST", "/images/create", params=query, content=layer)
        )

    async def aclose(self) -> None:
        for task in self._making.values():
            task.cancel()
        await asyncio.gather(*self._making.values(), return_exceptions=True)

    async def _make_once(self, name: str, make: Callable[[], Awaitable[object]]) -> str:
        """Concurrent callers share one attempt, which a cancelled episode does not stop. A failure is retried."""
        task = self._making.get(name)
        if task is None or (task.done() and task.exception()):
            task = self._making[name] = asyncio.create_task(self._make(name, make))
        return await asyncio.shield(task)

    async def _make(self, name: str, make: Callable[[], Awaitable[object]]) -> str:
        lock = FileLock(cache_folder("builds") / local_name(f"{self.engine.address} {name}"), timeout=0)
        while True:
            try:
                with lock:
                    if not await self.has(name):
                        await make()
                    return name
            except Timeout:  # another run is making it
                await asyncio.sleep(0.2)

    async def _build(self, arguments: list[str], timeout: float, folder: Path) -> None:
        if direct := await self.direct_build_command():
            await call(f"building {folder}", [*direct, *arguments], os.environ, timeout, folder=folder)
        else:
            await self._run_program(f"building {folder}", arguments, timeout, folder)

    async def _run_program(self, what: str, arguments: list[str], timeout: float, folder: Path | None = None) -> None:
        if not shutil.which(self.program):
            raise EpisodeFailure("sandbox", f"{what} needs the {self.program} command")
        flag = "--url" if self.program == "podman" else "--host"
        env = {**os.environ, "DOCKER_BUILDKIT": "0"} if self.engine.podman else os.environ
        await call(what, [self.program, f"{flag}={self.engine.address}", *arguments], env, timeout, folder=folder)
