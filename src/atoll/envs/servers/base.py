"""The settings that OpenEnv and MCP servers share. `settings.py` adds each protocol's own."""

import os
import re
import shutil
from typing import Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from atoll.core import extras
from atoll.core.credentials import redact_variables
from atoll.core.errors import EpisodeFailure, UserError
from atoll.core.origins import LOOPBACK
from atoll.core.processes import search_path
from atoll.core.records import Check, Episode, Task
from atoll.core.settings import Free, LocalPath, NotCopied, ProgramFiles, Unscored, Variable, refuse_credentials
from atoll.core.threads import run_async
from atoll.envs.base import Context, Surroundings
from atoll.envs.prompted import PromptedSettings
from atoll.tasks.columns import find
from atoll.tasks.formats import json_cell

PORT = "{port}"


class ServerSettings(PromptedSettings):
    limits_its_time: ClassVar[bool] = True
    library: ClassVar[str]  # the module that the protocol needs
    idle_tasks: ClassVar[int] = 2

    command: list[str] | None = Field(default=None, min_length=1)
    """The program that atoll starts, and its arguments. `{port}` stands for the port on which it must listen."""
    folder: Free[Unscored[NotCopied[LocalPath | None]]] = None
    """The working folder of `command`. By default, the recipe's folder."""
    secrets: Free[Unscored[list[Variable] | None]] = None
    """Names of environment variables to give `command`, which sees few others. Their values are never stored."""
    url: Free[str | None] = None
    """The address of a server that is already running, in place of `command`."""
    key_variable: Free[Unscored[Variable | None]] = None
    """The name of the environment variable that holds the key for `url`."""
    sessions: Free[Unscored[int | None]] = Field(default=None, ge=1)
    """Episodes on the server at once. By default, as many as OpenEnv accepts; for MCP, 8 over stdio and 1 over HTTP."""
    verifier: str | None = None
    """The tool that scores an episode when it ends. The policy cannot see or call it."""
    hide: list[str] | None = None
    """Other tools that the policy cannot see or call."""
    start_timeout: Free[Unscored[float]] = Field(default=120.0, gt=0, le=86_400)
    """Seconds that one try at starting the server and setting up an episode may take."""
    call_timeout: Free[float] = Field(default=60.0, gt=0, le=86_400)
    """Seconds that the server may take to answer one call."""
    output_limit: int = Field(default=8000, ge=16, le=1 << 20)
    """The most bytes of an observation's text that the agent is shown. A longer one keeps its start and its end."""

    @model_validator(mode="before")
    @classmethod
    def _default_folder(cls, table: Any) -> Any:
        return {"folder": ".", **table} if isinstance(table, dict) and table.get("command") else table

    @field_validator("url")
    @classmethod
    def _http(cls, url: str | None) -> str | None:
        parts = urlsplit(refuse_credentials(url or ""))
        if url is not None and (parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0):
            raise ValueError("it should start with http:// or https://, and name a host")
        return url

    @model_validator(mode="after")
    def _one_way_to_the_server(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("set either `command`, to start a server, or `url`, to use one that is running")
        for key, needed in (("folder", "command"), ("secrets", "command"), ("key_variable", "url")):
            if getattr(self, key) and not getattr(self, needed):
                raise ValueError(f"{key} has no effect without {needed}")
        if self.key_variable and not self.local and urlsplit(self.url or "").scheme == "http":
            raise ValueError("the key would cross the network in the clear: use an https:// URL")
        return self

    @property
    def local(self) -> bool:
        return not self.url or urlsplit(self.url).hostname in LOOPBACK

    @property
    def listens(self) -> bool:
        """True if `command` starts a server that listens on a port."""
        return any(PORT in word for word in self.command or ())

    @property
    def program(self) -> ProgramFiles | None:
        if not (self.command and self.folder):
            return None
        paths = [os.path.abspath(f"{self.folder}/{word}") for word in self.command if not os.path.isabs(word)]
        return ProgramFiles(self.folder, [path for path in paths if os.path.isfile(path)])

    @property
    def hidden_tools(self) -> set[str]:
        names = set(self.hide or ())
        if self.verifier:
            names.add(self.verifier)
        return names

    @property
    def extras(self) -> list[str]:
        return [self.kind]

    def check_recipe(self, surroundings: Surroundings) -> None:
        if surroundings.repeatable:
            raise ValueError("repeatable cannot hold with a tool server, where episodes wait their turn for a session")

    def headers(self) -> dict[str, str]:
        if not self.key_variable:
            return {}
        key = os.environ.get(self.key_variable, "").strip()
        if not re.fullmatch(r"[!-~]+", key):
            raise UserError("key_variable names a variable that is not set, or that holds more than a key")
        return {"Authorization": f"Bearer {key}"}

    def redacted(self, text: str) -> str:
        return redact_variables(text, self.variables)

    def grader_of(self, task: Task) -> str:
        verifier = self.verifier_of(task)
        return f"the server's tool {verifier}" if verifier else "the server's rewards"

    def verifier_of(self, task: Task) -> Any:
        return find(task.data, "verifier") or self.verifier

    def check_task(self, task: Task) -> None:
        row_arguments(task, "reset")
        verifier = self.verifier_of(task)
        # If it were not hidden, the policy could call it in the episodes of other tasks.
        if verifier and (not isinstance(verifier, str) or verifier not in self.hidden_tools):
            raise ValueError(f"the row's `verifier`, {verifier!r:.60}, must be listed under `hide` in the recipe")
        if row_arguments(task, "verify") and not verifier:
            raise ValueError("`verify` has no effect without a `verifier`")

    def check(self) -> None:
        """Check all that can be checked without the server. Raises `UserError`."""
        extras.require(self.library, self.kind, f'kind = "{self.kind}"')
        self.headers()
        if unset := [name for name in self.secrets or () if name not in os.environ]:
            raise UserError(f"secrets names {unset[0]}, which is not in the environment")
        if self.command and self.folder:
            program = os.path.join(self.folder, self.command[0]) if "/" in self.command[0] else self.command[0]
            if not os.path.isdir(self.folder) or not shutil.which(program, path=search_path()):
                raise UserError(f"{self.command[0]!r} is not a program that can be run from {self.folder}")

    def _doctor_line(self, ok: bool, detail: str) -> Check:
        return Check(f"{self.name or self.kind} server", ok, detail)

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        try:
            self.check()
        except UserError as error:
            return [self._doctor_line(False, str(error))]
        return []

    def trial(self, tasks: list[Task]) -> list[Check]:
        async def grade_empty_episode() -> Check:
            try:
                async with self.start(Context(1)) as environment, environment.open(tasks[0]) as session:
                    grade: Any = await session.grade("", Episode("doctor", tasks[0].id, "doctor"))
            except EpisodeFailure as failure:
                return self._doctor_line(False, failure.detail)
            names = ", ".join(tool["function"]["name"] for tool in session.tools) or "no tools"
            detail = f"offers {names:.300}; an idle agent scores {grade.reward:g} on task {tasks[0].id}"
            return self._doctor_line(grade.reward < self.threshold, detail)

        if not tasks or self.doctor(Context(1), tasks):
            return []
        return [run_async(grade_empty_episode())]


def row_arguments(task: Task, key: str) -> dict[str, Any]:
    """Return the arguments in a row's `reset` or `verify` column. A table's cell has them as JSON text."""
    value = find(task.data, key)
    if value is None:
        return {}
    if isinstance(value, str):
        value = json_cell(value.strip() or "{}", key)
    if not isinstance(value, dict):
        raise ValueError(f'`{key}` must be an object of arguments, such as {{"seed": 1}}')
    return value
