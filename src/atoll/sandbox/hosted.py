"""A sandbox from a hosted provider (Daytona, Modal and others), through Harbor's own environment classes."""

import asyncio
import contextlib
import errno
import os
import secrets
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from atoll.core.errors import EpisodeFailure, UserError, describe
from atoll.core.sandbox import Result
from atoll.sandbox.limits import FILE_LIMIT, KILLED
from atoll.sandbox.machine import CHORE_SECONDS, COMMAND_LIMIT, OUTPUT_LIMIT, ROOT, Blueprint, Machine, finish

_CUT = "\n... (cut by the sandbox) ...\n"
# Providers return output whole and do not all end a command on time, so both limits are kept inside. The last line
# is the exit code and the seconds taken.
_SHELL = """log=/tmp/.{name}; cd -- {workdir}
{{ timeout -s KILL {timeout} bash -c {command} >$log 2>&1 </dev/null; }} 2>/dev/null; code=$?
if (($(wc -c <$log) > 2 * {half})); then head -c {half} $log; printf %s {cut}; tail -c {half} $log; else cat $log; fi
rm -f $log; echo; echo {name} $code $SECONDS"""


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

    async def execute(
        self, command: str, *, user: str | None, timeout: float = CHORE_SECONDS, env: Mapping[str, str] | None = None
    ) -> Result:
        name = secrets.token_hex(8)
        words = {"workdir": shlex.quote(self.workdir), "command": shlex.quote(command), "cut": shlex.quote(_CUT)}
        script = _SHELL.format(name=name, timeout=f"{timeout:f}", half=OUTPUT_LIMIT // 2, **words)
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

    async def unpack(self, archive: bytes) -> None:
        local = Path(self._scratch.name, f"{secrets.token_hex(8)}.tar")
        local.write_bytes(archive)
        with self._blame("take files"):
            await self._remote.upload_file(local, f"/{local.name}")
        local.unlink()
        # If the agent has removed tar, what follows finds no files, and that is the agent's doing.
        await self.execute(f"tar -xpf /{local.name} -C /; rm -f /{local.name}", user=ROOT)

    async def read(self, path: str) -> bytes:
        path, local = self.locate(path), Path(self._scratch.name, secrets.token_hex(8))
        copy = f"cat {shlex.quote(path)} >/{local.name}"  # providers differ over links
        check = f"[ -f {shlex.quote(path)} ] && (ulimit -f {FILE_LIMIT // 1024}; {copy})"
        if (await self.execute(check, user=ROOT)).exit_code:
            raise FileNotFoundError(errno.ENOENT, f"no such file of at most {FILE_LIMIT} bytes", path)
        with self._blame("give a file"):
            await self._remote.download_file(f"/{local.name}", local)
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
