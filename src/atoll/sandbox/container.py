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
    INTERNAL_TIMEOUT,
    OUTPUT_LIMIT,
    ROOT,
    Machine,
    MachineSpec,
    Sharing,
    kill_script,
    run_to_completion,
)
from atoll.sandbox.netns import Relay
from atoll.sandbox.pipes import STDOUT, Pipe, frames, serve_command

# The engine cannot kill a command. So the shell first prints its session id on stderr, and then joins that to stdout.
_SHELL = 'echo $$ >&2; exec 2>&1; cd -- "$1"; exec bash -c "$2"'
# This prints the CPU ticks of all other processes, and how many of their threads can run. It uses only builtins.
_LOAD_SCRIPT = """for file in /proc/[0-9]*/stat /proc/[0-9]*/task/*/stat; do
  [[ $file != /proc/$$/* ]] && read -r stat <$file && set -- ${stat##*) } || continue
  if [[ $file != */task/* ]]; then ((ticks += ${12} + ${13} + ${14} + ${15})); elif [[ $1 == R ]]; then ((++runs)); fi
done 2>/dev/null; echo $((ticks)) $((runs))"""


# A process may enter another's files through /proc only if it has all of the other's capabilities. So a twin has one
# more than the original, and this is one that it has no other use for.
EXTRA_CAPABILITY = "LEASE"


class Container(Machine):
    runs_outside_our_processes = True  # so an agent's time limit has to ask it about their load
    can_share = True

    def __init__(self, images: Images, spec: MachineSpec, mounts: Mapping[str, Path]) -> None:
        if spec.cpus:  # Docker refuses a share of more cores than there are
            spec = replace(spec, cpus=min(spec.cpus, images.engine.info["NCPU"]))
        super().__init__(spec)
        self.images = images
        self.engine = images.engine
        self.mounts = mounts  # read-only files of the host, by their path inside
        self.labels = {RUN: self.engine.run_id, SANDBOX: secrets.token_hex(8)}
        self.id = ""
        self.default_user = ""  # runs a command that names no user; if empty, the container's own user does
        self.tasks: set[asyncio.Task[Any]] = set()
        self._relays: list[Relay] = []
        self._terminals: list[ContainerTerminal] = []
        self._network_owner = ""  # the container whose network is turned on and off
        self._online = any(spec.online)

    async def start(self) -> None:
        spec = self.spec
        if spec.compose_file:
            await self._start_project()
            return
        if spec.image:
            image = await self.images.pull_or_build(spec.image, spec.folder, spec.build_timeout)
        else:
            image = await self.images.build(spec.folder, spec.build_timeout)
        binds = [
            {"Type": "bind", "Source": str(source), "Target": target, "ReadOnly": True}
            for target, source in self.mounts.items()
        ]
        env = [f"{name}={value}" for name, value in spec.env.items()]
        host = {"Mounts": binds, "IpcMode": "shareable"}
        self.id = await self._start_network_owner({"Image": image, "Cmd": compose.IDLE, "Env": env}, host)

    async def _start_network_owner(self, config: dict[str, Any], host: dict[str, Any]) -> str:
        """Start the container that owns the sandbox's network."""
        self._network_owner = await self._launch(config, host | {"NetworkMode": "bridge" if self._online else "none"})
        await self.connect(self.spec.online[0])
        return self._network_owner

    async def _launch(self, config: dict[str, Any], host: dict[str, Any]) -> str:
        host = host | {"PidsLimit": compose.PROCESS_LIMIT, "LogConfig": {"Type": "none"}}
        if cpus := self.spec.cpus:
            host |= {"CpuPeriod": 100_000, "CpuQuota": round(cpus * 100_000)}
        if megabytes := self.spec.memory_mb:
            host |= {"Memory": megabytes << 20, "MemorySwap": megabytes << 20}
        return await self.engine.launch({**config, "Labels": self.labels, "HostConfig": host})

    async def _start_project(self) -> None:
        spec = self.spec
        network = None
        project = await compose.read_project(self.engine, spec)
        services = project["services"]
        for service in services.values():
            service["image"] = await compose.image_of(self.images, service, spec)
        main = services["main"]
        if not all(spec.online):
            # Even an internal network leads to the host. One shared loopback, with every service's name, does not.
            hosts = {"ExtraHosts": [f"{name}:127.0.0.1" for name in services]}
            network = "container:" + await self._start_network_owner(
                {"Image": main["image"], "Entrypoint": compose.IDLE}, hosts
            )
        for target, source in self.mounts.items():
            main["volumes"].append({"type": "bind", "source": str(source), "target": target})
        main.setdefault("environment", {}).update({key: value.replace("$", "$$") for key, value in spec.env.items()})
        compose.confine(project, spec, self.labels, network)
        name = f"atoll-{self.labels[SANDBOX]}"
        await compose.up(self.engine, name, project, spec)
        labels = (f"com.docker.compose.project={name}", "com.docker.compose.service=main")
        (self.id,) = await self.engine.find("containers", *labels)

    async def connect(self, online: bool) -> None:
        if online != self._online:
            network = "podman" if self.engine.podman else "bridge"
            action = "connect" if online else "disconnect"
            await self.engine.ask("POST", f"/networks/{network}/{action}", json={"Container": self._network_owner})
            self._online = online

    async def execute(
        self,
        command: str,
        *,
        user: str | None,
        timeout: float = INTERNAL_TIMEOUT,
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
            await run_to_completion(process.kill())
            raise

    def core_share(self) -> CoreShare:
        return CoreShare(self._load, self.spec.cpus or self.engine.info["NCPU"])

    async def _load(self) -> Load:
        """Measure the load from inside the container, since the engine may run on another machine."""
        result = await _Command(self, _LOAD_SCRIPT, ROOT, None).wait()
        ticks, runnable = map(int, result.output.split())
        return Load(ticks / TICKS_A_SECOND, runnable)

    async def spawn(self, command: str, *, env: Mapping[str, str] | None = None) -> "_Command":
        return _Command(self, command, self.spec.user, env)

    async def terminal(self) -> ContainerTerminal:
        terminal = await open_terminal(self.engine, self.id, user=self.spec.user, workdir=self.workdir)
        self._terminals.append(terminal)
        return terminal

    async def relay(self, port: int) -> int:
        relay = Relay(port)
        self._relays.append(relay)
        return await relay.serve(await listen_inside(self.images, self._network_owner or self.id, self.labels))

    async def unpack(self, archive: Iterable[bytes]) -> None:
        async def pieces() -> AsyncIterator[bytes]:
            for piece in archive:
                if piece:
                    yield piece

        # Podman would give every file to the container's user. Docker keeps the owners unless this is set.
        query = {"path": "/", "copyUIDGID": "false"}
        await self.engine.ask("PUT", f"/containers/{self.id}/archive", params=query, content=pieces())

    async def read_changes(self, changes: Changes, wanted: Callable[[str], bool]) -> None:
        mounts = {mount["Destination"] for mount in (await self.inspect())["Mounts"]}
        reader = ChangeReader(self.engine, self.id, mounts, changes, wanted)
        async with self.paused():
            await reader.read()
        await reader.add_missing_metadata(partial(self.execute, user=ROOT, output_limit=FLOOD))

    def twin(self, sharing: Sharing | None) -> "Twin":
        return Twin(self, sharing)

    def pipe(self, command: Sequence[str]) -> contextlib.AbstractAsyncContextManager[Pipe]:
        """Serve a Unix socket on the host. Each connection is joined to a new run of `command`."""
        config = {"Cmd": command, "User": self.spec.user or "", "WorkingDir": self.workdir}
        return serve_command(self.engine, self.id, config)

    async def inspect(self) -> Any:
        return (await self.engine.ask("GET", f"/containers/{self.id}/json")).json()

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[bool]:
        """Freeze every process in the container. Yields False if the engine cannot, as a rootless one may not."""
        path = f"/containers/{self.id}"
        errors = range(400, 600)
        try:
            response = await run_to_completion(self.engine.ask("POST", f"{path}/pause", allow=errors))
            yield response.is_success
        finally:
            await run_to_completion(self.engine.ask("POST", f"{path}/unpause", allow=errors))

    async def read(self, path: str) -> bytes:
        path = self.locate(path)
        url = f"/containers/{self.id}/archive"
        for _ in range(8):  # each pass follows a link, or tries again
            data = bytearray()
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
                    file = archive.extractfile(entry) if entry.isfile() else None
                    if file:
                        return file.read()
            except tarfile.ReadError:  # the engine cuts the archive short if the file shrinks meanwhile
                continue
            if not entry.issym():
                break
            path = posixpath.join(posixpath.dirname(path), entry.linkname)
        raise FileNotFoundError(errno.ENOENT, "no such file", path)

    async def close(self) -> None:
        await run_to_completion(self._close())

    async def _close(self) -> None:
        for relay in self._relays:
            relay.close()
        for terminal in self._terminals:
            await terminal.close()
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)
        kinds = ("containers", "networks", "volumes") if self.spec.compose_file else ("containers",)
        with contextlib.suppress(EpisodeFailure):  # the run's final cleanup tries again, and reports a failure
            await self.engine.sweep(f"{SANDBOX}={self.labels[SANDBOX]}", kinds)


class Twin(Container):
    """A new container of another's image, with its network and volumes. The image's entrypoint does not run."""

    def __init__(self, original: Container, sharing: Sharing | None) -> None:
        super().__init__(original.images, original.spec, {})
        self.workdir = original.workdir
        self._original = original
        self._sharing = sharing
        self.sees_original = sharing is not None

    async def start(self) -> None:
        original = self._original
        details = await original.inspect()
        config = {"Image": details["Image"], "Entrypoint": compose.IDLE, "Healthcheck": {"Test": ["NONE"]}}
        # Its idle process runs as root, since another user's would not have the extra capability.
        config |= {"Env": details["Config"]["Env"], "User": ROOT}
        self.default_user = details["Config"].get("User") or ""
        host: dict[str, Any] = {
            "NetworkMode": f"container:{original._network_owner or original.id}",
            "VolumesFrom": [original.id],
            "CapAdd": [*(details["HostConfig"].get("CapAdd") or ()), EXTRA_CAPABILITY],
        }
        if not self._sharing:
            self.id = await self._launch(config, host)
            return
        host |= {"PidMode": f"container:{original.id}", "GroupAdd": [str(gid) for gid in self._sharing.groups]}
        if details["HostConfig"].get("IpcMode") == "shareable":
            host["IpcMode"] = f"container:{original.id}"
        root = ((details.get("GraphDriver") or {}).get("Data") or {}).get("MergedDir")
        # The engine follows a link in a mount's source on its own machine. So each part of a source is checked,
        # and the original stays paused until it is mounted.
        async with original.paused() as is_paused:
            if root and is_paused:
                self.shared = [folder for folder in self._sharing.folders if await self._has_no_link(folder)]
            host["Mounts"] = [{"Type": "bind", "Source": f"{root}{path}", "Target": path} for path in self.shared]
            self.id = await self._launch(config, host)

    async def connect(self, online: bool) -> None:
        await self._original.connect(online)

    async def _has_no_link(self, folder: str) -> bool:
        """Return whether this path and each one above it are real folders in the original."""
        for path in (folder, *parents(folder)):
            status = await file_status(self.engine, self._original.id, path)
            if status is None or not status["mode"] & IS_FOLDER or status["linkTarget"] not in ("", path):
                return False
        return True


class _Command:
    """A command that is running in a container. The start and the end of its output are kept."""

    def __init__(
        self,
        container: Container,
        command: str,
        user: str | None,
        env: Mapping[str, str] | None,
        limit: int = OUTPUT_LIMIT,
    ) -> None:
        self._container = container
        self._output = Capture(limit)
        self._stderr = b""  # the shell's session id, or the engine's error if the shell did not start
        self._started = asyncio.Event()
        config = {
            "Cmd": ["bash", "-c", _SHELL, "bash", container.workdir, command],
            "User": user or container.default_user,
            "Env": [f"{name}={value}" for name, value in (env or {}).items()],
            "WorkingDir": "" if container.workdir == "." else "/",  # the agent may delete its working folder
            "AttachStdout": True,
            "AttachStderr": True,
        }
        self._task = asyncio.create_task(self._run(config))
        self._task.add_done_callback(container.tasks.discard)
        self._task.add_done_callback(lambda _: self._started.set())
        container.tasks.add(self._task)

    async def wait(self) -> Result:
        await asyncio.wait([self._task])
        if not self._output.size:  # if the shell did not start, show the engine's reason
            self._output.add(self._stderr.lstrip(b"0123456789\n"))
        return self._output.result(KILLED if self._task.cancelled() else self._task.result())

    async def kill(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._started.wait(), 10)
        if not self._task.done():
            self._task.cancel()
            await self._end_session()

    async def _end_session(self) -> None:
        session = self._stderr.split(b"\n")[0]
        if session.isdigit():
            killer = _Command(self._container, kill_script(f"$4 == {int(session)}"), ROOT, None)
            await asyncio.wait([killer._task], timeout=20)

    async def _run(self, config: dict[str, Any]) -> int:
        """Run the command, collect its output, and return its exit code."""
        engine = self._container.engine
        container = f"/containers/{self._container.id}"
        created = await engine.ask("POST", f"{container}/exec", json=config, allow=[409, 500])
        if created.is_error:
            if (await engine.ask("GET", f"{container}/json")).json()["State"]["Running"]:
                raise EpisodeFailure("sandbox", f"the engine refused a command: {created.text.strip()}")
            self._stderr = b"the container has stopped"
            return 126
        path = f"/exec/{created.json()['Id']}"
        async with engine.stream("POST", f"{path}/start", json={"Detach": False}, timeout=None) as response:
            async for stream, data in frames(response.aiter_raw()):
                self._add_output(stream, data)
                if self._output.size > FLOOD:
                    await self._end_session()
                    return KILLED
        while True:
            state = (await engine.ask("GET", f"{path}/json")).json()
            if not state["Running"]:
                break
            await asyncio.sleep(0.05)
        exit_code = int(state["ExitCode"] or 0)
        # A shell that never printed its session id did not start, even if the engine reports success.
        if exit_code == 0 and not self._stderr[:1].isdigit():
            return 126
        return exit_code

    def _add_output(self, stream: int, data: bytes) -> None:
        if stream == STDOUT:
            self._output.add(data)
        else:
            self._stderr = (self._stderr + data)[:OUTPUT_LIMIT]
            self._started.set()
