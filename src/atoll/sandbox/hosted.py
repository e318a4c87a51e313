"""A sandbox from a hosted provider (Daytona, Modal and others), through Harbor's own environment classes."""

import asyncio
import contextlib
import errno
import os
import secrets
import shlex
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from atoll.core.errors import EpisodeFailure, UserError, describe
from atoll.core.sandbox import Result
from atoll.sandbox.changes import Changes, Kind, is_bytecode
from atoll.sandbox.limits import FILE_LIMIT, KILLED
from atoll.sandbox.machine import (
    COMMAND_LIMIT,
    INTERNAL_TIMEOUT,
    OUTPUT_LIMIT,
    ROOT,
    Machine,
    MachineSpec,
    Sharing,
    run_to_completion,
)

_CUT_NOTICE = "\n... (cut by the sandbox) ...\n"
# Providers return output whole, and do not all end a command on time. So this script enforces both limits inside the
# sandbox. Its last line of output has the exit code and the seconds taken.
_SHELL = """log=/tmp/.{name}; cd -- {workdir}
{{ timeout -s KILL {timeout} bash -c {command} >$log 2>&1 </dev/null; }} 2>/dev/null; code=$?
if (($(wc -c <$log) > 2 * {half})); then head -c {half} $log; printf %s {cut}; tail -c {half} $log; else cat $log; fi
rm -f $log; echo; echo {name} $code $SECONDS"""
# A provider does not say what has changed. So the files are listed at the start, and again when the changes are read.
_STATE_FOLDER = "/.atoll"
_FIND = f"find / -xdev -mindepth 1 '(' -path {_STATE_FOLDER} -o -path '/tmp/.????????????????' ')' -prune -o"
_LIST_FILES = f"mkdir -p {_STATE_FOLDER} && {_FIND} -print0 | sort -z >{_STATE_FOLDER}/before"
_PACK_CHANGES = f"""cd {_STATE_FOLDER} && {_FIND} -print0 | sort -z >after && comm -z -23 before after >deleted &&
comm -z -13 before after >added && {{ {_FIND} -cnewer before -print0; cat added; find /logs/*/ -print0; }} | sort -zu |
tar --create --no-recursion --null --files-from=- --file=files.tar; [ -s files.tar ]"""


class Provider:
    """One run's sandboxes at one provider."""

    def __init__(self, name: str) -> None:
        os.environ["HARBOR_TELEMETRY"] = "0"
        try:
            from harbor.environments.factory import EnvironmentFactory
            from harbor.models.environment_type import EnvironmentType
        except ImportError:
            raise UserError('`provider` needs Harbor, on Python 3.12 or later: pip install ".[harbor]"') from None
        names = [member.value for member in EnvironmentType]
        if name not in names:
            raise UserError(f"Harbor has no provider {name!r}; it has {', '.join(names)}")
        self.type = EnvironmentType(name)
        self.factory = EnvironmentFactory
        self.live: set[HostedMachine] = set()
        try:
            EnvironmentFactory.run_preflight(self.type)
        except (Exception, SystemExit) as error:  # its own package, or its credentials, are missing
            raise UserError(f"the provider {name!r} is not ready: {describe(error)}") from error


class HostedMachine(Machine):
    def __init__(self, provider: Provider, spec: MachineSpec) -> None:
        super().__init__(spec)
        self.provider = provider
        self.name = f"atoll-{secrets.token_hex(8)}"
        self._scratch = tempfile.TemporaryDirectory(prefix="atoll-")
        self._remote: Any = None

    async def start(self) -> None:
        from harbor.models.task.config import EnvironmentConfig
        from harbor.models.trial.paths import TrialPaths

        spec = self.spec
        paths = TrialPaths(Path(self._scratch.name))
        paths.mkdir()
        limits = {"cpus": spec.cpus, "memory_mb": spec.memory_mb, "storage_mb": spec.storage_mb}
        with self._as_sandbox_failure("start"):
            self._remote = self.provider.factory.create_environment(
                self.provider.type,
                environment_dir=spec.folder,
                environment_name=spec.folder.parent.name,
                session_id=self.name,
                trial_paths=paths,
                task_env_config=EnvironmentConfig(
                    docker_image=spec.image, build_timeout_sec=spec.build_timeout, **limits
                ),
                persistent_env=dict(spec.env),
                network_policy=_network_policy(spec.online[0]),
                phase_network_policies=[_network_policy(online) for online in spec.online[1:]],
                enable_environment_dir_upload=False,
            )
            self.provider.live.add(self)
            await asyncio.wait_for(self._remote.start(force_build=False), spec.build_timeout)
        await self.execute(_LIST_FILES, user=ROOT)

    async def execute(
        self,
        command: str,
        *,
        user: str | None,
        timeout: float = INTERNAL_TIMEOUT,
        env: Mapping[str, str] | None = None,
        output_limit: int = OUTPUT_LIMIT,
    ) -> Result:
        name = secrets.token_hex(8)
        script = _SHELL.format(
            name=name,
            timeout=f"{timeout:f}",
            half=output_limit // 2,
            workdir=shlex.quote(self.workdir),
            command=shlex.quote(command),
            cut=shlex.quote(_CUT_NOTICE),
        )
        if len(script.encode()) > COMMAND_LIMIT + 10_000:  # quoting can make it five times as long
            return Result(126, "the command is too long")
        with self._as_sandbox_failure("run a command"):
            done = await self._remote.exec(
                script,
                cwd=None if self.workdir == "." else "/",
                env=dict(env or {}),
                user="root" if user == ROOT else user,
                timeout_sec=int(timeout) + INTERNAL_TIMEOUT,
            )
        output, ended, last = (done.stdout or "").rpartition(f"\n{name} ")
        if not ended:
            return Result(done.return_code or 126, (last + (done.stderr or ""))[-OUTPUT_LIMIT:])
        code, seconds = map(int, last.split()[:2])
        timed_out = code == KILLED and seconds >= int(timeout)
        return Result(code, output, timed_out=timed_out, truncated=_CUT_NOTICE in output)

    async def unpack(self, archive: Iterable[bytes]) -> None:
        local = Path(self._scratch.name, f"{secrets.token_hex(8)}.tar")
        with local.open("wb") as file:
            file.writelines(archive)
        with self._as_sandbox_failure("receive files"):
            await self._remote.upload_file(local, f"/{local.name}")
        local.unlink()
        # If the agent has removed tar, what follows finds no files, and that is the agent's doing.
        await self.execute(f"tar -xpf /{local.name} -C /; rm -f /{local.name}", user=ROOT)

    async def read_changes(self, changes: Changes, wanted: Callable[[str], bool]) -> None:
        """The sandbox's own programs report the changes. If they hide one, the twin simply does not get it."""
        result = await self.execute(f"ulimit -f {changes.limit // 1024}; {_PACK_CHANGES}", user=ROOT, timeout=1800)
        if result.exit_code:
            raise EpisodeFailure("sandbox", f"its changed files could not be packed: {result.output.strip()[-500:]}")
        added = set(os.fsdecode(await self.read(f"{_STATE_FOLDER}/added")).split("\0"))
        deleted = os.fsdecode(await self.read(f"{_STATE_FOLDER}/deleted")).split("\0")
        for path in deleted:
            if path and wanted(path):
                changes.add(path, "deleted")

        def kind_of(path: str) -> Kind | None:
            if is_bytecode(path) or not wanted(path):
                return None
            return "added" if path in added else "changed"

        local = Path(self._scratch.name, secrets.token_hex(8))
        with self._as_sandbox_failure("send its changed files"):
            await self._remote.download_file(f"{_STATE_FOLDER}/files.tar", local)
        with open(os.open(local, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
            local.unlink()
            await run_to_completion(asyncio.to_thread(changes.read_archive, file, "/", kind_of))

    def twin(self, sharing: Sharing | None) -> "HostedMachine":
        twin = HostedMachine(self.provider, self.spec)
        twin.workdir = self.workdir
        return twin

    async def read(self, path: str) -> bytes:
        path = self.locate(path)
        local = Path(self._scratch.name, secrets.token_hex(8))
        copy = f"cat {shlex.quote(path)} >{_STATE_FOLDER}/copy"  # providers treat links differently
        check = f"[ -f {shlex.quote(path)} ] && (ulimit -f {FILE_LIMIT // 1024}; {copy})"
        if (await self.execute(check, user=ROOT)).exit_code:
            raise FileNotFoundError(errno.ENOENT, f"no such file of at most {FILE_LIMIT} bytes", path)
        with self._as_sandbox_failure("send a file"):
            await self._remote.download_file(f"{_STATE_FOLDER}/copy", local)
        if local.is_symlink():
            raise FileNotFoundError(errno.ENOENT, "no such file", path)
        return local.read_bytes()

    async def connect(self, online: bool) -> None:
        with self._as_sandbox_failure("switch its network"):
            await self._remote.set_network_policy(_network_policy(online))

    async def spawn(self, command: str, *, env: Mapping[str, str] | None = None) -> NoReturn:
        raise EpisodeFailure("sandbox", "a hosted sandbox offers commands and files only")

    async def relay(self, port: int) -> NoReturn:
        raise EpisodeFailure("sandbox", "a hosted sandbox has no way to the gateway")

    async def close(self) -> None:
        if self in self.provider.live:
            with contextlib.suppress(Exception):  # it stays in `live`, where the run's final cleanup finds it
                await run_to_completion(self._remote.stop(delete=True))
                self.provider.live.discard(self)
        self._scratch.cleanup()

    @contextlib.contextmanager
    def _as_sandbox_failure(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            detail = f"the {self.provider.type.value} sandbox could not {action}: {describe(error)}"
            raise EpisodeFailure("sandbox", detail[:2000]) from error


def _network_policy(online: bool) -> Any:
    from harbor.models.task.config import NetworkPolicy

    return NetworkPolicy(network_mode="public" if online else "no-network")
