"""Read a task folder. The keys and their defaults follow Harbor 0.26."""

import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from atoll.core.errors import UserError
from atoll.sandbox.machine import Blueprint, Entry

TEXT_LIMIT = 2**20  # of the instruction and of task.toml
COPY_LIMIT = 2**30  # of a folder that is copied into the sandbox

_CANARY = re.compile(rb"canary GUID|NEVER APPEAR IN TRAINING CORPORA", re.IGNORECASE)
_CANARY_HEAD = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)*(?:[ \t]*\n)*", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_UNSUPPORTED = {
    "steps": "tasks of several steps",
    "environment.gpus": "GPUs",
    "environment.tpu": "TPUs",
    "environment.mcp_servers": "MCP servers",
    "verifier.environment": "separate verifier containers",
}


def _without_host(value: str) -> str:
    """Harbor fills `${NAME}` from the host. No sandbox sees the user's variables, so only a default can stand."""
    if not (match := _VARIABLE.fullmatch(value)):
        return value
    if match[2] is None:
        raise ValueError(f"it asks for the host's {match[1]}, and a sandbox never sees the host's variables")
    return match[2]


Variables = dict[str, Annotated[str, AfterValidator(_without_host)]]
Seconds = Annotated[float, Field(gt=0)]
Network = Literal["public", "no-network"]


class _Table(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class _Agent(_Table):
    timeout_sec: Seconds | None = None
    user: str | None = None
    network_mode: Network | None = None


class _Verifier(_Table):
    timeout_sec: Seconds = 600
    user: str | None = None
    network_mode: Network | None = None
    env: Variables = {}
    environment_mode: Literal["shared"] = "shared"


class _Solution(_Table):
    env: Variables = {}


class Healthcheck(_Table):
    command: str
    interval_sec: float = 5
    timeout_sec: Seconds = 30
    start_period_sec: float = 0
    retries: int = 3


class _Environment(_Table):
    docker_image: str | None = Field(default=None, pattern=r"^\w[\w./:@-]*$")
    build_timeout_sec: Seconds = 600
    os: str = Field(default="linux", pattern="(?i)^linux$")
    cpus: float = Field(default=1, ge=0.01)  # Harbor sets no limit where a task names none; we always do
    memory_mb: int = Field(default=2048, ge=6)
    storage_mb: int | None = Field(default=None, gt=0)
    workdir: str | None = Field(default=None, pattern="^/")
    env: Variables = {}
    network_mode: Network = "public"
    allow_internet: bool = True
    healthcheck: Healthcheck | None = None

    @model_validator(mode="before")
    @classmethod
    def _older_spellings(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        older: dict[str, Any] = {"network_mode": "no-network"} if data.get("allow_internet") is False else {}
        for key in data.keys() & {"memory", "storage"}:
            if not (match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([KMG])", str(data[key]).strip().upper())):
                raise ValueError(f'{key} must be a size such as "2G" or "512M"')
            older[f"{key}_mb"] = int(float(match[1]) * {"K": 1 / 1024, "M": 1, "G": 1024}[match[2]])
        return older | data


class Config(_Table):
    agent: _Agent = _Agent()
    verifier: _Verifier = _Verifier()
    solution: _Solution = _Solution()
    environment: _Environment = _Environment()


@dataclass(frozen=True)
class TaskFolder:
    path: Path
    instruction: str
    config: Config

    def blueprint(self, agent_network: bool) -> Blueprint:
        """Its phases are the start, the agent's, and the verifier's."""
        place, agent, verifier = self.config.environment, self.config.agent, self.config.verifier
        start, acting, grading = ((t.network_mode or place.network_mode) == "public" for t in (place, agent, verifier))
        return Blueprint(
            folder=self.path / "environment",
            image=place.docker_image,
            build_timeout=place.build_timeout_sec,
            cpus=place.cpus,
            memory_mb=place.memory_mb,
            storage_mb=place.storage_mb,
            workdir=place.workdir,
            user=agent.user,
            env=place.env,
            online=(start, acting and agent_network, grading),
        )

    def files(self, name: str, target: str) -> dict[str, Entry]:
        """What one of its folders holds, by the paths that it takes in the sandbox."""
        folder, entries = self.path / name, dict[str, Entry]()
        for path in sorted(folder.rglob("*")):
            place = f"{target}/{path.relative_to(folder).as_posix()}"
            if path.is_symlink() and path.resolve().is_relative_to(folder.resolve()):
                entries[place] = os.path.relpath(path.resolve(), path.parent.resolve())
            else:  # a link to a file elsewhere in the task would lead nowhere, so the file is copied
                entries[place] = path.read_bytes() if path.is_file() else None
        return entries

    def has_canary(self) -> bool:
        for path in self.path.rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    if _CANARY.search(file.read(2**16)):
                        return True
        return False


def find_tasks(source: Path) -> list[Path]:
    """`source` if it is a task, and otherwise the tasks in it."""
    if not source.is_dir():
        raise UserError(f"{source}: no such folder; Harbor tasks are a task folder, or a folder of them")
    # Either file marks a task, so that one which lacks the other is reported and not passed over.
    for folders in ([source], sorted(path for path in source.iterdir() if path.is_dir())):
        if found := [path for path in folders if (path / "task.toml").exists() or (path / "instruction.md").exists()]:
            return found
    raise UserError(f"{source}: no task here; neither it nor a folder in it has a task.toml")


def load_task(path: Path) -> TaskFolder:
    path = path.resolve()
    for link in path.rglob("*"):
        if link.is_symlink() and not (link.exists() and link.resolve().is_relative_to(path)):
            raise UserError(f"{link}: this link leads nowhere, or out of the task's folder")
        if (
            link.is_symlink()
            and link.is_dir()
            and not link.resolve().is_relative_to(path / link.relative_to(path).parts[0])
        ):
            raise UserError(f"{link}: a link to a folder must stay within {link.relative_to(path).parts[0]}/")
    config = _config(path / "task.toml")
    if not (instruction := _CANARY_HEAD.sub("", _text(path / "instruction.md"))).strip():
        raise UserError(f"{path / 'instruction.md'}: the instruction is empty")
    if not (path / "tests/test.sh").is_file():
        raise UserError(f"{path / 'tests/test.sh'}: no such file")
    defined = any((path / "environment" / name).is_file() for name in ("Dockerfile", "docker-compose.yaml"))
    if not defined and not config.environment.docker_image:
        raise UserError(f"{path / 'environment'}: no Dockerfile or docker-compose.yaml, and no docker_image is named")
    for name in ("tests", "solution") if defined else ("tests", "solution", "environment"):
        if sum(each.stat().st_size for each in (path / name).rglob("*")) > COPY_LIMIT:
            raise UserError(f"{path / name}: more than {COPY_LIMIT} bytes")
    return TaskFolder(path, instruction, config)


def _config(path: Path) -> Config:
    try:
        data = tomllib.loads(_text(path))
        config = Config.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not valid TOML: {error}") from None
    for key, what in _UNSUPPORTED.items():
        table, _, name = key.rpartition(".")
        if (data.get(table, {}) if table else data).get(name):
            raise UserError(f"{path}: {key}: {what} are not supported")
    return config


def _text(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    if path.stat().st_size > TEXT_LIMIT:
        raise UserError(f"{path}: more than {TEXT_LIMIT} bytes")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path}: not UTF-8 text") from None
