"""Read and check one task folder."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from atoll.core.errors import UserError
from atoll.envs.harbor.config import Agent, Config, Healthcheck, StepConfig, Verifier
from atoll.sandbox.machine import Entry, MachineSpec

TEXT_LIMIT = 2**20  # the most bytes in an instruction or in task.toml
COPY_LIMIT = 2**30  # the most bytes in a folder that is copied into the sandbox

_CANARY_HEAD = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)*(?:[ \t]*\n)*", re.IGNORECASE)


@dataclass(frozen=True)
class Step:
    """An instruction and its tests. Most tasks have one step, whose name is empty."""

    name: str
    instruction: str
    agent: Agent
    verifier: Verifier
    tests: tuple[Path, ...]  # folders that are copied to /tests, in this order
    solution: Path | None  # the folder of solve.sh
    workdir: Path | None = None  # a folder that is copied to the working folder before the step
    healthcheck: Healthcheck | None = None
    min_rewards: Mapping[str, float] = field(default_factory=dict)  # Below any of these, no later step is run.

    def script(self) -> str:
        """Return the text of test.sh."""
        path = next(folder / "test.sh" for folder in reversed(self.tests) if (folder / "test.sh").is_file())
        return path.read_text(errors="replace")

    def test_files(self) -> dict[str, Entry]:
        return {path: entry for folder in self.tests for path, entry in files(folder, "/tests").items()}


@dataclass(frozen=True)
class TaskFolder:
    path: Path
    config: Config
    steps: tuple[Step, ...]
    variables: Mapping[str, str] = field(repr=False)

    def is_online(self, phase: Agent | Verifier) -> bool:
        return (phase.network_mode or self.config.environment.network_mode) == "public"

    def machine_spec(self, agent_network: bool) -> MachineSpec:
        """Describe the task's sandbox."""
        environment = self.config.environment
        # Each phase has the network or not: first the start, and then the agent and the verifier of each step.
        online = [environment.network_mode == "public"]
        for step in self.steps:
            online += [agent_network and self.is_online(step.agent), self.is_online(step.verifier)]
        return MachineSpec(
            folder=self.path / "environment",
            image=environment.docker_image,
            build_timeout=environment.build_timeout_sec,
            cpus=environment.cpus,
            memory_mb=environment.memory_mb,
            storage_mb=environment.storage_mb,
            workdir=environment.workdir,
            user=self.steps[0].agent.user,
            env=environment.env,
            online=tuple(online),
            variables=self.variables,
        )


def files(folder: Path, target: str) -> dict[str, Entry]:
    """Return what a folder holds, by the paths that it takes under `target` in the sandbox."""
    entries: dict[str, Entry] = {}
    for path in sorted(folder.rglob("*")):
        destination = f"{target.rstrip('/')}/{path.relative_to(folder).as_posix()}"
        if path.is_symlink() and path.resolve().is_relative_to(folder.resolve()):
            entries[destination] = os.path.relpath(path.resolve(), path.parent.resolve())
        else:  # A link to a file elsewhere in the task would lead nowhere, so the file is copied.
            entries[destination] = path.read_bytes() if path.is_file() else None
    return entries


def load_task(path: Path, variables: Mapping[str, str] | None = None) -> TaskFolder:
    """Read a task, or raise `UserError`. `variables` are the user's secrets, which it may read as `${NAME}`."""
    path = path.resolve()
    variables = variables or {}
    _check_links(path)
    try:
        config = Config.model_validate(read_toml(path), context=variables)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"])
        cause = first["msg"].removeprefix("Value error, ")
        raise UserError(f"{path / 'task.toml'}: {key}: {cause}") from None
    steps = tuple(_step(path, config, step) for step in config.steps) or (_only_step(path, config),)
    copied = {folder for step in steps for folder in (*step.tests, step.solution, step.workdir) if folder}
    if not any((path / "environment" / name).is_file() for name in ("Dockerfile", "docker-compose.yaml")):
        if not config.environment.docker_image:
            raise UserError(
                f"{path / 'environment'}: no Dockerfile or docker-compose.yaml, and no docker_image is named"
            )
        copied.add(path / "environment")
    for folder in sorted(copied):
        if sum(file.stat().st_size for file in folder.rglob("*")) > COPY_LIMIT:
            raise UserError(f"{folder}: more than {COPY_LIMIT} bytes")
    return TaskFolder(path, config, steps, variables)


def read_toml(task: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(task / "task.toml"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{task / 'task.toml'}: not valid TOML: {error}") from None


def _only_step(path: Path, config: Config) -> Step:
    return Step("", _instruction(path), config.agent, config.verifier, _tests(path), _solution(path))


def _step(task: Path, config: Config, step: StepConfig) -> Step:
    """Read one of several steps. Its own settings override those of the task."""
    path = task / "steps" / step.name
    agent = config.agent.model_copy(update=step.agent.model_dump(exclude_none=True))
    verifier_keys = step.verifier.model_dump(exclude_none=True) | {"env": config.verifier.env | step.verifier.env}
    min_rewards = {"reward": step.min_reward} if isinstance(step.min_reward, float) else step.min_reward or {}
    return Step(
        name=step.name,
        instruction=_instruction(path),
        agent=agent,
        verifier=config.verifier.model_copy(update=verifier_keys),
        tests=_tests(task, path),
        solution=_solution(path) or _solution(task),
        workdir=path / "workdir" if (path / "workdir").is_dir() else None,
        healthcheck=step.healthcheck,
        min_rewards=min_rewards,
    )


def _instruction(folder: Path) -> str:
    instruction = _CANARY_HEAD.sub("", _text(folder / "instruction.md"))
    if not instruction.strip():
        raise UserError(f"{folder / 'instruction.md'}: the instruction is empty")
    return instruction


def _tests(*folders: Path) -> tuple[Path, ...]:
    if not any((folder / "tests/test.sh").is_file() for folder in folders):
        raise UserError(f"{folders[-1] / 'tests/test.sh'}: no such file")
    return tuple(folder / "tests" for folder in folders)


def _solution(folder: Path) -> Path | None:
    return folder / "solution" if (folder / "solution/solve.sh").is_file() else None


def _check_links(task: Path) -> None:
    for link in filter(Path.is_symlink, task.rglob("*")):
        if not (link.exists() and link.resolve().is_relative_to(task)):
            raise UserError(f"{link}: this link leads nowhere, or out of the task's folder")
        top = link.relative_to(task).parts[0]
        if link.is_dir() and not link.resolve().is_relative_to(task / top):
            raise UserError(f"{link}: a link to a folder must stay within {top}/")


def _text(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    if path.stat().st_size > TEXT_LIMIT:
        raise UserError(f"{path}: more than {TEXT_LIMIT} bytes")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text") from None
