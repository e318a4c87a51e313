"""The schema of a task's `task.toml`. The keys and their defaults follow Harbor 0.26."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

START_SECONDS = 60  # for an MCP server to begin to answer
_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-([^}]*))?\}")
_WHOLE_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


def _value_of(match: re.Match[str], variables: Mapping[str, str]) -> str:
    name, default = match.groups()
    if name not in variables and default is None:
        raise ValueError(f"it asks for the variable {name}, which is not listed in `secrets` (or --secret)")
    return variables.get(name, default)


def _fill_value(value: str, info: ValidationInfo) -> str:
    """Fill in a value that is `${NAME}` or `${NAME:-default}`. The context has the variables that may be read."""
    match = _WHOLE_VARIABLE.fullmatch(value)
    return _value_of(match, info.context or {}) if match else value


def _fill_header(value: str, info: ValidationInfo) -> str:
    return _VARIABLE.sub(lambda match: _value_of(match, info.context or {}), value)


def _refuse(what: str) -> AfterValidator:
    def check(value: Any) -> None:
        if value:
            raise ValueError(f"{what} are not supported")

    return AfterValidator(check)


Variables = dict[str, Annotated[str, AfterValidator(_fill_value)]]
Seconds = Annotated[float, Field(gt=0)]
Network = Literal["public", "no-network"]


class _Table(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class Agent(_Table):
    timeout_sec: Seconds | None = None
    user: str | None = None
    network_mode: Network | None = None


class Verifier(_Table):
    timeout_sec: Seconds = 600
    user: str | None = None
    network_mode: Network | None = None
    env: Variables = {}
    environment_mode: Literal["shared", "separate"] = "shared"
    environment: Annotated[Any, _refuse("separate verifier containers")] = None

    @field_validator("environment_mode")
    @classmethod
    def _is_shared(cls, mode: str) -> str:
        if mode != "shared":
            raise ValueError("separate verifier containers are not supported")
        return mode


class _Solution(_Table):
    env: Variables = {}


class Healthcheck(_Table):
    command: str
    interval_sec: float = 5
    timeout_sec: Seconds = 30
    start_period_sec: float = 0
    retries: int = 3


class McpServer(_Table):
    name: str
    transport: Literal["stdio", "sse", "streamable-http", "http"] = "sse"
    url: str | None = Field(default=None, pattern=r"^https?://[\w.\[]")
    command: str | None = None
    args: list[str] = []
    headers: dict[str, Annotated[str, AfterValidator(_fill_header)]] = {}

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        key = "command" if self.transport == "stdio" else "url"
        if not getattr(self, key):
            raise ValueError(f"the transport {self.transport} needs `{key}`")
        return self


class _Environment(_Table):
    docker_image: str | None = Field(default=None, pattern=r"^\w[\w./:@-]*$")
    build_timeout_sec: Seconds = 600
    os: str = Field(default="linux", pattern="(?i)^linux$")
    cpus: float | None = Field(default=None, ge=0.01)
    memory_mb: int | None = Field(default=None, ge=6)
    storage_mb: int | None = Field(default=None, gt=0)
    gpus: Annotated[int | None, _refuse("GPUs")] = None
    tpu: Annotated[Any, _refuse("TPUs")] = None
    workdir: str | None = Field(default=None, pattern="^/")
    env: Variables = {}
    network_mode: Network = "public"
    allow_internet: bool = True
    healthcheck: Healthcheck | None = None
    mcp_servers: list[McpServer] = []

    @model_validator(mode="before")
    @classmethod
    def _older_spellings(cls, data: Any) -> Any:
        """Accept the keys of earlier versions of Harbor, which many published tasks still use."""
        if not isinstance(data, dict):
            return data
        older: dict[str, Any] = {"network_mode": "no-network"} if data.get("allow_internet") is False else {}
        for key in data.keys() & {"memory", "storage"}:
            match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([KMG])", str(data[key]).strip().upper())
            if not match:
                raise ValueError(f'{key} must be a size such as "2G" or "512M"')
            older[f"{key}_mb"] = int(float(match[1]) * {"K": 1 / 1024, "M": 1, "G": 1024}[match[2]])
        return older | data


class StepConfig(_Table):
    name: str
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    min_reward: float | dict[str, float] | None = None
    healthcheck: Healthcheck | None = None

    @field_validator("name")
    @classmethod
    def _names_a_folder(cls, name: str) -> str:
        if name in ("", ".", "..") or "/" in name or not name.isprintable():
            raise ValueError("it must be the name of a folder in steps/")
        return name


class Config(_Table):
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    solution: _Solution = _Solution()
    environment: _Environment = _Environment()
    steps: list[StepConfig] = Field(default=[], max_length=1000)
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"
