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
from atoll.sandbox.machine import CHORE_SECONDS, COMMAND_LIMIT, OUTPUT_LIMIT, ROOT, Blueprint, Machine, Sharing, finish

_CUT = "\n... (cut by the sandbox) ...\n"
# Providers return output whole and do not all end a command on time, so both limits are kept inside. The last line
# is the exit code and the seconds taken.
_SHELL = """log=/tmp/.{name}; cd -- {workdir}
{{ timeout -s KILL {timeout} bash -c {command} >$log 2>&1 </dev/null; }} 2>/dev/null; code=$?
if (($(wc -c <$log) > 2 * {half})); then head -c {half} $log; printf %s {cut}; tail -c {half} $log; else cat $log; fi
rm -f $log; echo; echo {name} $code $SECONDS"""
# A provider does not say what has changed. So the files are listed at the start, and again when the changes are read.
_NOTES = "/.atoll"
_FIND = f"find / -xdev -mindepth 1 '(' -path {_NOTES} -o -path '/tmp/.????????????????' ')' -prune -o"
_BEFORE = f"mkdir -p {_NOTES} && {_FIND} -print0 | sort -z >{_NOTES}/before"
_AFTER = f"""cd {_NOTES} && {_FIND} -print0 | sort -z >after && comm -z -23 before after >deleted &&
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
        if name not in (names := [each.value for each in EnvironmentType]):
            raise UserError(f"Harbor has no provider {name!r}; it has {', '.join(names)}")
        self.type, self.factory = EnvironmentType(name), EnvironmentFactory
        self.live: set[Hosted] = set()
        try:
            EnvironmentFactory.run_preflight(self.type)
        except (Exception, SystemExit) as error:  # its own package, or its credentials, are missing
            raise UserError(f"the provider {name!r} is not ready: {describe(error)}") from error


class Hosted(Machine):
    def __init__(self, provider: Provider, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.provider = provider
        self.name = f"atoll-{secrets.token_hex(8)}"
        self._scratch = tempfile.TemporaryDirectory(prefix="atoll-")
        self._remote: Any = None

    async def start(self) -> None:
        from harbor.models.task.config import EnvironmentConfig
        from harbor.models.trial.paths import TrialPaths

        plan, paths = self.blueprint, TrialPaths(Path(self._scratch.name))
        paths.mkdir()
        limits = {"cpus": plan.cpus, "memory_mb": plan.memory_mb, "storage_mb": plan.storage_mb}
        with self._blame("start"):
            self._remote = self.provider.factory.create_environment(
                self.provider.type,
                environment_dir=plan.folder,
                environment_name=plan.folder.parent.name,
                session_id=self.name,
                trial_paths=paths,
                task_env_config=EnvironmentConfig(
                    docker_image=plan.image, build_timeout_sec=plan.build_timeout, **limits
                ),
                persistent_env=dict(plan.env),
                network_policy=_policy(plan.online[0]),
                phase_network_policies=[_policy(online) for online in plan.online[1:]],
                enable_environment_dir_upload=False,
            )
            self.provider.live.add(self)
            await asyncio.wait_for(self._remote.start(force_build=False), plan.build_timeout)
        await self.execute(_BEFORE, user=ROOT)

    async def execute(
        self,
        command: str,
        *,
        user: str | None,
        timeout: float = CHORE_SECONDS,
        env: Mapping[str, str] | None = None,
        output_limit: int = OUTPUT_LIMIT,
    ) -> Result:
        name = secrets.token_hex(8)
        words = {"workdir": shlex.quote(self.workdir), "command": shlex.quote(command), "cut": shlex.quote(_CUT)}
        script = _SHELL.format(name=name, timeout=f"{timeout:f}", half=output_limit // 2, **words)
        if len(script.encode()) > COMMAND_LIMIT + 10_000:  # quoting can make it five times as long
            return Result(126, "the command is too long")
        with self._blame("run a command"):
            done = await self._remote.exec(
                script,
                cwd=None if self.workdir == "." else "/",
                env=dict(env or {}),
                user="root" if user == ROOT else user,
                timeout_sec=int(timeout) + CHORE_SECONDS,
            )
        output, ended, last = (done.stdout or "").rpartition(f"\n{name} ")
        if not ended:
            return Result(done.return_code or 126, (last + (done.stderr or ""))[-OUTPUT_LIMIT:])
        code, seconds = map(int, last.split()[:2])
        return Result(code, output, timed_out=code == KILLED and seconds >= int(timeout), truncated=_CUT in output)

    async def unpack(self, archive: Iterable[bytes]) -> None:
        local = Path(self._scratch.name, f"{secrets.token_hex(8)}.tar")
        with local.open("wb") as file:
            file.writelines(archive)
        with self._blame("take files"):
            await self._remote.upload_file(local, f"/{local.name}")
        local.unlink()
        # If the agent has removed tar, what follows finds no files, and that is the agent's doing.
        await self.execute(f"tar -xpf /{local.name} -C /; rm -f /{local.name}", user=ROOT)

    async def read_changes(self, changes: Changes, wanted: Callable[[str], bool]) -> None:
        """The sandbox's own programs report them. A change that they hide is one that a twin is not given."""
        result = await self.execute(f"ulimit -f {changes.limit // 1024}; {_AFTER}", user=ROOT, timeout=1800)
        if result.exit_code:
            raise EpisodeFailure("sandbox", f"its changed files could not be packed: {result.output.strip()[-500:]}")
        added = set(os.fsdecode(await self.read(f"{_NOTES}/added")).split("\0"))
        for path in filter(None, os.fsdecode(await self.read(f"{_NOTES}/deleted")).split("\0")):
            if wanted(path):
                changes.add(path, "deleted")

        def kind_of(path: str) -> Kind | None:
            if is_bytecode(path) or not wanted(path):
                return None
            return "added" if path in added else "changed"

        local = Path(self._scratch.name, secrets.token_hex(8))
        with self._blame("give its changed files"):
            await self._remote.download_file(f"{_NOTES}/files.tar", local)
        with open(os.open(local, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
            local.unlink()
            await finish(asyncio.to_thread(changes.read_archive, file, "/", kind_of))

    def twin(self, sharing: Sharing | None) -> "Hosted":
        twin = Hosted(self.provider, self.blueprint)
        twin.workdir = self.workdir
        return twin

    async def read(self, path: str) -> bytes:
        path, local = self.locate(path), Path(self._scratch.name, secrets.token_hex(8))
        copy = f"cat {shlex.quote(path)} >{_NOTES}/copy"  # providers differ over links
        check = f"[ -f {shlex.quote(path)} ] && (ulimit -f {FILE_LIMIT // 1024}; {copy})"
        if (await self.execute(check, user=ROOT)).exit_code:
            raise FileNotFoundError(errno.ENOENT, f"no such file of at most {FILE_LIMIT} bytes", path)
        with self._blame("give a file"):
            await self._remote.download_file(f"{_NOTES}/copy", local)
        if local.is_symlink():
            raise FileNotFoundError(errno.ENOENT, "no such file", path)
        return local.read_bytes()

    async def connect(self, online: bool) -> None:
        with self._blame("switch its network"):
            await self._remote.set_network_policy(_policy(online))

    async def spawn(self, command: str, *, env: Mapping[str, str] | None = None) -> NoReturn:
        raise EpisodeFailure("sandbox", "a hosted sandbox offers commands and files only")

    async def relay(self, port: int) -> NoReturn:
        raise EpisodeFailure("sandbox", "a hosted sandbox has no way to the gateway")

    async def close(self) -> None:
        if self in self.provider.live:
            with contextlib.suppress(Exception):  # it stays in `live`, where the run's cleanup gate finds it
                await finish(self._remote.stop(delete=True))
                self.provider.live.discard(self)
        self._scratch.cleanup()

    @contextlib.contextmanager
    def _blame(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            detail = f"the {self.provider.type.value} sandbox could not {action}: {describe(error)}"
            raise EpisodeFailure("sandbox", detail[:2000]) from error


def _policy(online: bool) -> Any:
    from harbor.models.task.config import NetworkPolicy

    return NetworkPolicy(network_mode="public" if online else "no-network")
