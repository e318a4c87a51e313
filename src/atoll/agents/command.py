"""An agent that is a program, which finds the gateway and its task through environment variables."""

import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from atoll.agents import reward
from atoll.agents.outside import Assignment, OwnAgentSettings, relayed, require_success, run_inside
from atoll.core.agent import Agent, Policy
from atoll.core.environment import Session
from atoll.core.errors import EpisodeFailure, UserError, describe
from atoll.core.processes import Child, Guard, search_path
from atoll.core.sandbox import Needs, Result
from atoll.core.settings import Free, LocalPath, NotCopied, ProgramFiles, Unscored
from atoll.envs.harness import scorecard_of

MOUNT = "/agent"
CLEAN_UP_SECONDS = 15  # a harness has this long between SIGTERM and SIGKILL, to remove its sandbox
# A program starts for every episode, so a kill of the run may well come just then. This shell runs the program only
# once we write a line, which we do after its guard has started.
_START_WHEN_GUARDED = ("/bin/sh", "-c", 'read _ && exec "$@" </dev/null', "sh")


class CommandSettings(OwnAgentSettings):
    kind: Literal["command"] = "command"
    """Your own program, started once for each episode."""
    command: list[str] = Field(min_length=1)
    """The program and its arguments. No shell reads them."""
    in_sandbox: bool = False
    """Run the program inside the episode's sandbox, and not on the host."""
    folder: Free[Unscored[NotCopied[LocalPath | None]]] = None
    """The program's working folder on the host, by default the recipe's. With `in_sandbox`, it is mounted at /agent."""

    @model_validator(mode="before")
    @classmethod
    def _default_folder(cls, table: Any) -> Any:
        # A sandbox gets no folder by default, since the recipe's usually has the tasks, with their checks.
        return {"folder": ".", **table} if isinstance(table, dict) and not table.get("in_sandbox") else table

    @field_validator("command", mode="before")
    @classmethod
    def _is_list_of_words(cls, command: Any) -> Any:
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
        mounts = {MOUNT: Path(self.folder)} if self.in_sandbox and self.folder else {}
        return Needs(processes=self.in_sandbox, mounts=mounts)

    def _check(self) -> None:
        if self.folder and not os.path.isdir(self.folder):
            raise UserError(f"agent.folder: {self.folder} is not a folder")
        if self.in_sandbox:
            return
        if os.name != "posix":
            raise UserError('a command agent needs Linux or macOS; elsewhere use kind = "function"')
        program = self.command[0]
        folder = self.folder or "."
        if not shutil.which(os.path.join(folder, program) if "/" in program else program, path=search_path()):
            raise UserError(f"agent.command: {program!r} is not a program that can be run from {folder}")
        script = self.command[1] if len(self.command) > 1 else ""
        if script.endswith((".py", ".js", ".sh")) and " " not in script and not Path(folder, script).exists():
            raise UserError(f"agent.command: there is no {script} in {folder}")

    def build(self) -> Agent:
        self._check()
        return self._run_in_sandbox if self.in_sandbox else self._run_on_host

    async def _run_in_sandbox(self, policy: Policy, session: Session) -> None:
        task_file = "/tmp/atoll-task.json"
        async with relayed(policy, session) as (sandbox, assignment):
            await sandbox.write({task_file: assignment.file()})
            result = await run_inside(sandbox, f"exec {shlex.join(self.command)}", assignment.variables(task_file))
        require_success(self.command[0], result, inside=True)

    async def _run_on_host(self, policy: Policy, session: Session) -> None:
        scorecard = scorecard_of(session)
        async with policy.serve(session) as endpoint:
            assignment = Assignment.of(session, endpoint, policy.budget)
            with tempfile.TemporaryDirectory(prefix="atoll-task-", ignore_cleanup_errors=True) as scratch:
                task_file = Path(scratch, "task.json")
                task_file.touch(0o600)
                task_file.write_bytes(assignment.file())
                env = _host_environment(assignment.variables(str(task_file)), endpoint.host)
                if not scorecard:
                    await self._run_program(env, scratch, 0)
                    return
                reward_file = Path(scratch, "reward.json")
                try:
                    await self._run_program(env | {"ATOLL_REWARD": str(reward_file)}, scratch, CLEAN_UP_SECONDS)
                finally:
                    scorecard.report = reward.from_file(reward_file)

    async def _run_program(self, env: dict[str, str], scratch: str, grace_seconds: int) -> None:
        try:
            child = Child(
                [*_START_WHEN_GUARDED, *self.command],
                guard=Guard(grace_seconds, clean_up=["rm", "-rf", scratch]),
                keep_output=True,
                stdin=subprocess.PIPE,
                cwd=self.folder,
                env=env,
            )
        except OSError as error:
            raise EpisodeFailure("agent", f"{self.command[0]} could not start: {describe(error)}") from error
        try:
            assert child.process.stdin
            with suppress(BrokenPipeError), child.process.stdin as pipe:
                pipe.write(b"\n")
            status = await child.wait()
        finally:
            await child.stop(grace_seconds)
        assert status is not None
        require_success(self.command[0], Result(status, child.output_tail()), inside=False)


def _host_environment(variables: dict[str, str], gateway_host: str) -> dict[str, str]:
    """Return the run's environment variables with the episode's, less those that the program must not have."""
    env = {**os.environ, **variables, "PATH": search_path()}
    env.pop("ANTHROPIC_AUTH_TOKEN", None)  # a client would send it in place of the episode's key
    env.pop("ATOLL_SECRET", None)  # it signs the run's event log
    env.pop("ATOLL_REWARD", None)
    no_proxy = env.get("no_proxy") or env.get("NO_PROXY")
    env["no_proxy"] = env["NO_PROXY"] = f"{no_proxy},{gateway_host}" if no_proxy else gateway_host
    return env
