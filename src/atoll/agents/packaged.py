"""What Codex and Claude Code share: each is one Linux binary from npm, which is mounted into the task's sandbox."""

import shutil
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from atoll.agents.base import AgentSettings
from atoll.agents.outside import Assignment, relayed, require_success, run_inside, text
from atoll.core.agent import Agent, Policy
from atoll.core.environment import Session
from atoll.core.errors import UserError
from atoll.core.records import Message
from atoll.core.sandbox import Needs
from atoll.envs.harbor.config import McpServer

INSTRUCTIONS = "You are a coding agent in a Linux shell. Use your tools to do the task, then say what you did."
_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Package:
    """A program that npm installs. What it puts on PATH may be a Node.js script, and a sandbox may have no Node.js."""

    title: str
    command: str
    npm_name: str
    binaries: tuple[str, ...]  # patterns for where the Linux binary lies, from the folder that holds the package
    truncation_message: str  # what it prints when it gives up on a reply that the token limit cut off

    @property
    def sandbox_path(self) -> str:
        """The path at which a sandbox has the binary."""
        return f"/atoll-{self.command}/{self.command}"

    def find(self) -> Path:
        """Find the Linux binary behind the command on PATH. Raises `UserError`."""
        install = f"install it with `npm install -g {self.npm_name}`"
        found = shutil.which(self.command)
        if not found:
            raise UserError(f"there is no `{self.command}` on PATH: {install}")
        for candidate in self._candidates(Path(found).resolve()):
            with candidate.open("rb") as file:
                if file.read(4) == b"\x7fELF":
                    return candidate
        raise UserError(f"{found} is not {self.title} for Linux, and has no such binary beside it: on Linux, {install}")

    def _candidates(self, path: Path) -> Iterator[Path]:
        yield path
        if len(path.parents) > 2:  # the path is SCOPE/PACKAGE/bin/NAME
            for pattern in self.binaries:
                yield from sorted(path.parents[2].glob(pattern))


@dataclass(frozen=True)
class Launch:
    """How to start the program for one episode."""

    files: dict[str, str]  # by their paths in the sandbox
    arguments: str  # a shell reads them
    variables: dict[str, str]


class PackagedSettings(AgentSettings):
    package: ClassVar[Package]

    @property
    def needs_tools(self) -> bool:
        return True

    def check_delegation(self) -> None:
        raise ValueError(f"agent.delegation has no effect: {self.package.title} opens no children")

    @abstractmethod
    def launch(self, assignment: Assignment, servers: Sequence[McpServer]) -> Launch: ...

    def needs(self) -> Needs:
        try:
            return Needs(processes=True, mounts={self.package.sandbox_path: self.package.find()})
        except UserError:  # `build` reports it
            return Needs(processes=True)

    def build(self) -> Agent:
        self.package.find()
        return self._run

    async def _run(self, policy: Policy, session: Session) -> None:
        async with relayed(policy, session) as (sandbox, assignment):
            launch = self.launch(assignment, getattr(session, "mcp_servers", ()))
            await sandbox.write({path: content.encode() for path, content in launch.files.items()})
            command = f"exec {self.package.sandbox_path} {launch.arguments}"
            result = await run_inside(sandbox, command, launch.variables)
        if self.package.truncation_message not in result.output:
            require_success(self.package.command, result, inside=True)


def system_text(messages: Iterable[Message]) -> str:
    return "\n\n".join(text(message) for message in messages if message["role"] in _SYSTEM_ROLES)


def one_prompt(messages: Iterable[Message]) -> str:
    """Write a conversation out as one prompt, which is all that these programs take."""
    conversation = [message for message in messages if message["role"] not in _SYSTEM_ROLES]
    if len(conversation) == 1:
        return text(conversation[0])
    return "\n\n".join(f"{message['role']}: {text(message)}" for message in conversation)
