"""A sandbox that is a container, or the `main` service of a compose project."""

import asyncio
import contextlib
import errno
import io
import posixpath
import secrets
import tarfile
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from atoll.core.clock import limit_by
from atoll.core.errors import EpisodeFailure
from atoll.core.load import TICKS_A_SECOND, CoreShare, Load
from atoll.core.sandbox import Result
from atoll.sandbox import compose
from atoll.sandbox.changes import Changes, parents
from atoll.sandbox.container_changes import IS_FOLDER, ChangeReader, file_status
from atoll.sandbox.container_terminal import ContainerTerminal, open_terminal
from atoll.sandbox.engine import RUN, SANDBOX
from atoll.sandbox.images import Images
from atoll.sandbox.limits import FILE_LIMIT, FLOOD, KILLED, Capture
from atoll.sandbox.listener import listen_inside
from atoll.sandbox.machine import (
    CHORE_SECONDS,
    OUTPUT_LIMIT,
    ROOT,
    Blueprint,
    Machine,
    Sharing,
    finish,
    kill_script,
)
from atoll.sandbox.netns import Relay
from atoll.sandbox.pipes import Pipe, frames, serve_command

# The engine cannot end a command, so the shell first tells us its session, on a stream that it then gives up.
_SHELL = 'echo $$ >&2; exec 2>&1; cd -- "$1"; exec bash -c "$2"'
# Prints the CPU ticks of all other processes, and how many of their threads can run. It uses only bash's builtins.
_STATS = """for file in /proc/[0-9]*/stat /proc/[0-9]*/task/*/stat; do
  [[ $file != /proc/$$/* ]] && read -r stat <$file && set -- ${stat##*) } || continue
  if [[ $file != */task/* ]]; then ((ticks += ${12} + ${13} + ${14} + ${15})); elif [[ $1 == R ]]; then ((++runs)); fi
done 2>/dev/null; echo $((ticks)) $((runs))"""


# A process may enter another's files through /proc only if it has all of the other's capabilities. So a twin has one
# more than the original, and this one is of no other use to it.
EXTRA_CAPABILITY = "LEASE"


class Container(Machine):
    can_share = True

    def __init__(self, images: Images, blueprint: Blueprint, mounts: Mapping[str, Path]) -> None:
        # Docker refuses a share of more cores than there are.
        super().__init__(replace(blueprint, cpus=blueprint.cpus and min(blueprint.cpus, images.engine.info["NCPU"])))
        self.images, self.engine, self.mounts = images, images.engine, mounts
        self.labels = {RUN: self.engine.run_id, SANDBOX: secrets.token_hex(8)}
        self.id = ""
        self.default_user = ""  # of a command that names none. Empty is the container's own
        self.tasks: set[asyncio.Task[Any]] = set()
        self._relays: list[Relay] = []
        self._terminals: list[ContainerTerminal] = []
        self._holder = ""  # the container whose network is switched
        self._online = any(blueprint.online)

    async def start(self) -> None:
        plan = self.blueprint
        if plan.compose_file:
            await self._start_project()
            return
        if plan.image:
            image = await self.images.pull_or_build(plan.image, plan.folder, plan.build_timeout)
        else:
            image = await self.images.build(plan.folder, plan.build_timeout)
        binds = [{"Type": "bind", "Source": str(s), "Target": t, "ReadOnly": True} for t, s in self.mounts.items()]
        env = [f"{name}={value}" for name, value in plan.env.items()]
        host = {"Mounts": binds, "IpcMode": "shareable"}
        self.id = await self._hold({"Image": image, "Cmd": compose.IDLE, "Env": env}, host)

    async def _hold(self, config: dict[str, Any], host: dict[str, Any]) -> str:
        """Start the container that owns the sandbox's network."""
        self._holder = await self._launch(config, host | {"NetworkMode": "bridge" if self._online else "none"})
        await self.connect(self.blueprint.online[0])
        return self._holder

    async def _launch(self, config: dict[str, Any], host: dict[str, Any]) -> str:
        host = host | {"PidsLimit": compose.PROCESS_LIMIT, "LogConfig": {"Type": "none"}}
        if cpus := self.blueprint.cpus:
            host |= {"CpuPeriod": 100_000, "CpuQuota": round(cpus * 100_000)}
        if megabytes := self.blueprint.memory_mb:
            host |= {"Memory": megabytes << 20, "MemorySwap": megabytes << 20}
        return await self.engine.launch({**config, "Labels": self.labels, "HostConfig": host})

    async def _start_project(self) -> None:
        plan, network = self.blueprint, None
        project = await compose.read_project(self.engine, plan)
        services = project["services"]
        for service in services.values():
            service["image"] = await compose.image_of(self.images, service, plan)
        main = services["main"]
        if not all(plan.online):
            # Even an internal network leads to the host. One shared loopback, with every service's name, does not.
            hosts = {"ExtraHosts": [f"{name}:127.0.0.1" for name in services]}
            network = "container:" + await self._hold({"Image": main["image"], "Entrypoint": compose.IDLE}, hosts)
        main["volumes"] += [{"type": "bind", "source": str(s), "target": t} for t, s in self.mounts.items()]
        main.setdefault("environment", {}).update({key: value.replace("$", "$$") for key, value in plan.env.items()})
        compose.confine(project, plan, self.labels, network)
        name = f"atoll-{self.labels[SANDBOX]}"
        await compose.up(self.engine, name, project, plan)
        labels = (f"com.docker.compose.project={name}", "com.docker.compose.service=main")
        (self.id,) = await self.engine.find("containers", *labels)

    async def connect(self, online: bool) -> None:
        if online != self._online:
            path = f"/networks/{'podman' if self.engine.podman else 'bridge'}/{'connect' if online else 'disconnect'}"
            await self.engine.ask("POST", path, json={"Container": self._holder})
            self._online = online

    async def execute(
        self,
        command: str,
        *,
        user: str | None,
        timeout: float = CHORE_SECONDS,
        env: Mapping[str, str] | None = None,
        output_limit: int = OUTPUT_LIMIT,
    ) -> Result:
        process = _Command(self, command, user, env, output_limit)
        try:
            async with limit_by(timeout, self.core_share()):
                return await process.wait()
        except TimeoutError:
            await process.kill()
            return replace(await process.wait(), timed_out=True)
        except asyncio.CancelledError:
            await finish(process.kill())
            raise

    def core_share(self) -> CoreShare:
        return CoreShare(self._load, self.blueprint.cpus or self.engine.info["NCPU"])

    async def _load(self) -> Load:
        """Read from inside, since the engine may run on another machine."""
        ticks, runnable = map(int, (await _Command(self, _STATS, ROOT, None).wait()).output.split())
        return Load(ticks / TICKS_A_SECOND, runnable)

    async def spawn(self, command: str, *, env: Mapping[str, str] | None = None) -> "_Command":
        return _Command(self, command, self.blueprint.user, env)

    async def terminal(self) -> ContainerTerminal:
        self._terminals.append(
            await open_terminal(self.engine, self.id, user=self.blueprint.user, workdir=self.workdir)
        )
        return self._terminals[-1]

    async def relay(self, port: int) -> int:
        self._relays.append(relay := Relay(port))
        return await relay.serve(await listen_inside(self.images, self._holder or self.id, self.labels))

    async def unpack(self, archive: Iterable[bytes]) -> None:
        async def pieces() -> AsyncIterator[bytes]:
            for piece in filter(None, archive):
                yield piece

        # Podman would give every file to the container's user. Docker keeps the owners unless this is set.
        query = {"path": "/", "copyUIDGID": "false"}
        await self.engine.ask("PUT", f"/containers/{self.id}/archive", params=query, content=pieces())

    async def read_changes(self, changes: Changes, wanted: Callable[[str], bool]) -> None:
        mounts = {mount["Destination"] for mount in (await self.inspect())["Mounts"]}
        reader = ChangeReader(self.engine, self.id, mounts, changes, wanted)
        async with self.paused():
            await reader.read()
        await reader.ask_inside(partial(self.execute, user=ROOT, output_limit=FLOOD))

    def twin(self, sharing: Sharing | None) -> "Twin":
        return Twin(self, sharing)

    def pipe(self, command: Sequence[str]) -> contextlib.AbstractAsyncContextManager[Pipe]:
        """Serve a Unix socket on the host. Each connection is joined to a new run of `command`."""
        config = {"Cmd": command, "User": self.blueprint.user or "", "WorkingDir": self.workdir}
        return serve_command(self.engine, self.id, config)

    async def inspect(self) -> Any:
        return (await self.engine.ask("GET", f"/containers/{self.id}/json")).json()

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[bool]:
        """Freeze every process in the container. Yields False if the engine cannot, as a rootless one may not."""
        path, errors = f"/containers/{self.id}", range(400, 600)
        try:
            yield (await finish(self.engine.ask("POST", f"{path}/pause", allow=errors))).is_success
        finally:
            await finish(self.engine.ask("POST", f"{path}/unpause", allow=errors))

    async def read(self, path: str) -> bytes:
        path = self.locate(path)
        for _ in range(8):  # links, and tries
            data, url = bytearray(), f"/containers/{self.id}/archive"
            async with self.engine.stream("GET", url, params={"path": path}, allow=[400, 404, 500]) as response:
                async for chunk in response.aiter_bytes():
                    data += chunk
                    if len(data) > FILE_LIMIT:
                        raise OSError(errno.EFBIG, f"more than {FILE_LIMIT} bytes", path)
            if response.is_error or not any(data[:512]):
                break
            try:
                with tarfile.open(fileobj=io.BytesIO(data)) as archive:
                    entry = archive.getmembers()[0]
                    if entry.isfile() and (file := archive.extractfile(entry)):
                        return file.read()
            except tarfile.ReadError:  # the engine cuts the archive short if the file shrinks meanwhile
                continue
            if not entry.issym():
                break
            path = posixpath.join(posixpath.dirname(path), entry.linkname)
        raise FileNotFoundError(errno.ENOENT, "no such file", path)

    async def close(self) -> None:
        await finish(self._close())

    async def _close(self) -> None:
        for relay in self._relays:
            relay.close()
        for terminal in self._terminals:
            await terminal.close()
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)
        kinds = ("containers", "networks", "volumes") if self.blueprint.compose_file else ("containers",)
        with contextlib.suppress(EpisodeFailure):  # the run's cleanup gate tries again, and reports
            await self.engine.sweep(f"{SANDBOX}={self.labels[SANDBOX]}", kinds)


class Twin(Container):
    """A new container of another's image, with its network and volumes. The image's entrypoint does not run."""

    def __init__(self, original: Container, sharing: Sharing | None) -> None:
        super().__init__(original.images, original.blueprint, {})
        self.workdir = original.workdir
        self._original, self._sharing, self.sees_original = original, sharing, sharing is not None

    async def start(self) -> None:
        original, found = self._original, await self._original.inspect()
        config = {"Image": found["Image"], "Entrypoint": compose.IDLE, "Healthcheck": {"Test": ["NONE"]}}
        # Its idle process runs as root, since another user's would not have the extra capability.
        config |= {"Env": found["Config"]["Env"], "User": ROOT}
        self.default_user = found["Config"].get("User") or ""
        host: dict[str, Any] = {
            "NetworkMode": f"container:{original._holder or original.id}",
            "VolumesFrom": [original.id],
            "CapAdd": [*(found["HostConfig"].get("CapAdd") or ()), EXTRA_CAPABILITY],
        }
        if not self._sharing:
            self.id = await self._launch(config, host)
            return
        host |= {"PidMode": f"container:{original.id}", "GroupAdd": [*map(str, self._sharing.groups)]}
        if found["HostConfig"].get("IpcMode") == "shareable":
            host["IpcMode"] = f"container:{original.id}"
        root = ((found.get("GraphDriver") or {}).get("Data") or {}).get("MergedDir")
        # The engine follows a link in a mount's source on its own machine. So each part of a source is checked,
        # and the original stays paused until it is mounted.
        async with original.paused() as frozen:
            if root and frozen:
                self.shared = [folder for folder in self._sharing.folders if await self._has_no_link(folder)]
            host["Mounts"] = [{"Type": "bind", "Source": f"{root}{each}", "Target": each} for each in self.shared]
            self.id = await self._launch(config, host)

    async def connect(self, online: bool) -> None:
        await self._original.connect(online)

    async def _has_no_link(self, folder: str) -> bool:
        """Whether the path is a folder in the original, and so is each one above it."""
        for path in (folder, *parents(folder)):
            found = await file_status(self.engine, self._original.id, path)
            if found is None or not found["mode"] & IS_FOLDER or found["linkTarget"] not in ("", path):
                return False
        return True


class _Command:
    """A running command, and the two ends of its output."""

    def __init__(
        self, box: Container, command: str, user: str | None, env: Mapping[str, str] | None, limit: int = OUTPUT_LIMIT
    ) -> None:
        self._box = box
        self._output, self._notes = Capture(limit), b""
        self._started = asyncio.Event()
        config = {
            "Cmd": ["bash", "-c", _SHELL, "bash", box.workdir, command],
            "User": user or box.default_user,
            "Env": [f"{name}={value}" for name, value in (env or {}).items()],
            "WorkingDir": "" if box.workdir == "." else "/",  # the agent may delete its working folder
            "AttachStdout": True,
            "AttachStderr": True,
        }
        self._task = asyncio.create_task(self._follow(config))
        self._task.add_done_callback(box.tasks.discard)
        self._task.add_done_callback(lambda _: self._started.set())
        box.tasks.add(self._task)

    async def wait(self) -> Result:
        await asyncio.wait([self._task])
        if not self._output.size:  # the engine's word on why the shell did not start, if it did not
            self._output.add(self._notes.lstrip(b"0123456789\n"))
        return self._output.result(KILLED if self._task.cancelled() else self._task.result())

    async def kill(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._started.wait(), 10)
        if not self._task.done():
            self._task.cancel()
            await self._end_session()

    async def _end_session(self) -> None:
        if (session := self._notes.split(b"\n")[0]).isdigit():
            killer = _Command(self._box, kill_script(f"$4 == {int(session)}"), ROOT, None)
            await asyncio.wait([killer._task], timeout=20)

    async def _follow(self, config: dict[str, Any]) -> int:
        engine, container = self._box.engine, f"/containers/{self._box.id}"
        created = await engine.ask("POST", f"{container}/exec", json=config, allow=[409, 500])
        if created.is_error:
            if (await engine.ask("GET", f"{container}/json")).json()["State"]["Running"]:
                raise EpisodeFailure("sandbox", f"the engine refused a command: {created.text.strip()}")
            self._notes = b"the container has stopped"
            return 126
        path = f"/exec/{created.json()['Id']}"
        async with engine.stream("POST", f"{path}/start", json={"Detach": False}, timeout=None) as response:
            async for stream, data in frames(response.aiter_raw()):
                self._take(stream, data)
                if self._output.size > FLOOD:
                    await self._end_session()
                    return KILLED
        while (state := (await engine.ask("GET", f"{path}/json")).json())["Running"]:
            await asyncio.sleep(0.05)
        # A shell that never spoke did not start, whatever the engine's code.
        return int(state["ExitCode"] or 0) or (0 if self._notes[:1].isdigit() else 126)

    def _take(self, stream: int, data: bytes) -> None:
        if stream == 1:
            self._output.add(data)
        else:
            self._notes = (self._notes + data)[:OUTPUT_LIMIT]
            self._started.set()
