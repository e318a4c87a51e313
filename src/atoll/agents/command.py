"""An agent that is a program: it finds the gateway and its task in its environment."""

import asyncio
import os
import shlex
import shutil
import signal
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from atoll.agents import reward
from atoll.agents.outside import Assignment, OwnAgentSettings, relayed, require_success, run_inside
from atoll.core.agent import Agent, Policy
from atoll.core.environment import Session
from atoll.core.errors import EpisodeFailure, UserError, describe
from atoll.core.processes import search_path
from atoll.core.sandbox import Needs
from atoll.core.settings import Free, LocalPath, NotCopied, ProgramFiles, Unscored
from atoll.envs.harness import scorecard_of
from atoll.sandbox.limits import Capture

MOUNT = "/agent"
CLEAN_UP_SECONDS = 15  # that a harness has between SIGTERM and SIGKILL, to remove its sandbox
# A guard in the agent's process group waits on a pipe that only the run holds, so it outlives not even `kill -9`.
# The arguments are the episode's folder, the seconds to clean up, and the command.
_GUARDED = """
exec 3<&0
( (
  trap '' TERM
  read _ <&3
  if [ "$2" -gt 0 ]; then kill -TERM 0; sleep "$2"; fi
  rm -f "$1/task.json" "$1/reward.json"; rmdir "$1"; kill -9 0
) >/dev/null 2>&1 & )
shift 2
exec "$@" </dev/null 3<&-
"""


class CommandSettings(OwnAgentSettings):
    kind: Literal["command"] = "command"
    """Your own program, started once for each episode."""
    command: list[str] = Field(min_length=1)
    """The program and its arguments. No shell reads them."""
    in_sandbox: bool = False
    """Run the program inside the episode's sandbox, and not on the host."""
    folder: Free[Unscored[NotCopied[LocalPath | None]]] = None
    """On the host, where the program starts: by default the recipe's folder. In the sandbox, shown at /agent."""

    @model_validator(mode="before")
    @classmethod
    def _default_folder(cls, table: Any) -> Any:
        # Not in the sandbox: the recipe's folder usually holds the tasks, with their checks.
        return {"folder": ".", **table} if isinstance(table, dict) and not table.get("in_sandbox") else table

    @field_validator("command", mode="before")
    @classmethod
    def _words(cls, command: Any) -> Any:
        if isinstance(command, str):
            raise ValueError('write the command as a list of words, such as ["python", "agent.py"]')
        if isinstance(command, list) and any("\0" in str(word) for word in command):
            raise ValueError("the command holds a NUL character")
        return command

    @property
    def program(self) -> ProgramFiles | None:
        if not self.folder:
            return None
        paths = [os.path.abspath(Path(self.folder, word)) for word in self.command]
        return ProgramFiles(self.folder, [path for path in paths if os.path.isfile(path)], self.in_sandbox)

    def needs(self) -> Needs:
        return Needs(self.in_sandbox, {MOUNT: Path(self.folder)} if self.in_sandbox and self.folder else {})

    def _check(self) -> None:
        if self.folder and not os.path.isdir(self.folder):
            raise UserError(f"agent.folder: {self.folder} is not a folder")
        if self.in_sandbox:
            return
        if os.name != "posix":
            raise UserError('a command agent needs Linux or macOS; elsewhere use kind = "function"')
        program, folder = self.command[0], self.folder or "."
        if not shutil.which(os.path.join(folder, program) if "/" in program else program, path=search_path()):
            raise UserError(f"agent.command: {program!r} is not a program that can be run from {folder}")
        script = "".join(self.command[1:2])
        if script.endswith((".py", ".js", ".sh")) and " " not in script and not Path(folder, script).exists():
            raise UserError(f"agent.command: there is no {script} in {folder}")

    def build(self) -> Agent:
        self._check()
        return self._inside if self.in_sandbox else self._on_host

    async def _inside(self, policy: Policy, session: Session) -> None:
        task_file = "/tmp/atoll-task.json"
        async with relayed(policy, session) as (sandbox, assignment):
            await sandbox.write({task_file: assignment.file()})
            result = await run_inside(sandbox, f"exec {shlex.join(self.command)}", assignment.variables(task_file))
        require_success(self.command[0], result, inside=True)

    async def _on_host(self, policy: Policy, session: Session) -> None:
        scorecard = scorecard_of(session)
        async with policy.serve(session) as endpoint:
            assignment = Assignment.of(session, endpoint, policy.budget)
            with tempfile.TemporaryDirectory(prefix="atoll-task-", ignore_cleanup_errors=True) as private:
                task_file, reward_file = Path(private, "task.json"), Path(private, "reward.json")
                task_file.touch(0o600)
                task_file.write_bytes(assignment.file())
                env = {**os.environ, **assignment.variables(str(task_file)), "PATH": search_path()}
                env.pop("ANTHROPIC_AUTH_TOKEN", None)  # a client would send it in place of the episode's key
                env.pop("ATOLL_SECRET", None)  # it signs the run's tape
                env.pop("ATOLL_REWARD", None)
                direct = [env.get("no_proxy") or env.get("NO_PROXY"), endpoint.host]
                env["no_proxy"] = env["NO_PROXY"] = ",".join(filter(None, direct))
                if not scorecard:
                    await self._run(env, private, 0)
                    return
                try:
                    await self._run(env | {"ATOLL_REWARD": str(reward_file)}, private, CLEAN_UP_SECONDS)
                finally:
                    scorecard.report = reward.written(reward_file)

    async def _run(self, env: dict[str, str], private: str, clean_up_seconds: int) -> None:
        loop, capture = asyncio.get_running_loop(), Capture(4000)
        with ExitStack() as stack:
            (guard, _), (output, printed) = pipes = os.pipe(), os.pipe()
            for fd in (*pipes[0], *pipes[1]):
                stack.callback(os.close, fd)
            os.set_blocking(output, False)

            def collect() -> None:
                with suppress(BlockingIOError):
                    capture.add(os.read(output, 1 << 20))

            try:
                process = await asyncio.create_subprocess_exec(
                    *("/bin/sh", "-c", _GUARDED, "sh", private, str(clean_up_seconds), *self.command),
                    stdin=guard,
                    stdout=printed,
                    stderr=printed,
                    cwd=self.folder,
                    env=env,
                    start_new_session=True,
                )
            except OSError as error:
                raise EpisodeFailure("agent", f"{self.command[0]} could not start: {describe(error)}") from error
            loop.add_reader(output, collect)
            try:
                code = await process.wait()
            finally:
                try:
                    await _end(process, clean_up_seconds)
                finally:
                    loop.remove_reader(output)
            collect()
        require_success(self.command[0], capture.result(code), inside=False)


async def _end(process: asyncio.subprocess.Process, clean_up_seconds: int) -> None:
    """End the program's process group. With `clean_up_seconds`, a program that is still running is asked first."""
    try:
        if clean_up_seconds and process.returncode is None:
            with suppress(ProcessLookupError, PermissionError, TimeoutError):
                os.killpg(process.pid, signal.SIGTERM)
                await asyncio.wait_for(process.wait(), clean_up_seconds)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
