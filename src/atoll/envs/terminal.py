"""An episode in which the agent types commands into a sandbox."""

import re
from collections.abc import Mapping
from typing import Any

from atoll.core.environment import Observation, Session
from atoll.core.records import Message
from atoll.core.sandbox import Result, Sandbox
from atoll.envs.actions import tool

BASH = tool("bash", "Run a shell command and return its output.", command="string")
_LABELS = {"", "sh", "bash", "shell", "console"}
# A fence opens at the start of a line or after a sentence, and may close on the same line.
_OPENING = re.compile(r"(?:^|(?<=[:.!]))(?P<indent>[ \t]*)(?P<ticks>`{3,})(?P<rest>.*)")


class TerminalSession(Session):
    """Commands come as calls of the `bash` tool, in code fences, or as the bare reply."""

    sandbox: Sandbox
    tools = (BASH,)

    def __init__(self, sandbox: Sandbox, messages: list[Message], *, command_timeout: float) -> None:
        self.sandbox = sandbox
        self.messages = messages
        self.command_timeout = command_timeout
        self._uses_tools = False

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        self._uses_tools = True
        if name != "bash":
            return Observation(f"error: there is no tool named {name!r}; the only tool is 'bash'")
        if not isinstance(command := arguments.get("command"), str):
            return Observation("error: 'bash' takes one argument, 'command', which is a string")
        return await self._run(command)

    async def act(self, reply: str) -> Observation | None:
        if blocks := fences(reply):
            command = "\n".join(_typed(label, code) for label, code in blocks if label in _LABELS)
            if not command.strip():
                return None if self._uses_tools else Observation("error: the reply holds no shell command")
        else:
            command = "" if self._uses_tools else reply
        command = command.strip()
        return None if command in ("", "exit") else await self._run(command)

    async def _run(self, command: str) -> Observation:
        return Observation(self._show(await self.sandbox.run(command, timeout=self.command_timeout)))

    def _show(self, result: Result) -> str:
        lines = [result.output.rstrip()]
        if result.truncated:
            lines.append("(output cut)")
        if result.timed_out:
            lines.append(f"(stopped after {self.command_timeout:g} s)")
        elif result.exit_code:
            lines.append(f"(exit code {result.exit_code})")
        return "\n".join(filter(None, lines)) or "(no output)"


def fences(reply: str) -> list[tuple[str, str]]:
    """The label and the code of each fenced block. The end of the reply closes one that is still open."""
    blocks = []
    lines = iter(reply.replace("\r\n", "\n").split("\n"))
    for line in lines:
        if not (opening := _OPENING.search(line)):
            continue
        indent, ticks, rest = opening.group("indent", "ticks", "rest")
        words = rest.lower().split()
        if ticks in rest or (len(words) > 1 and reply.rstrip().endswith(line.rstrip())):
            code = rest.partition(ticks)[0].strip()
            label, _, tail = code.partition(" ")
            blocks.append((label, tail) if label in _LABELS and not tail.endswith(".sh") else ("", code))
            continue
        body, indent = [], "" if opening.start() else indent
        for inner in lines:
            if inner.rstrip().endswith(ticks):
                body.append(inner.rstrip().removesuffix(ticks).removeprefix(indent))
                break
            body.append(inner.removeprefix(indent))
        if body and not body[-1].strip("` "):  # what is left of a closing fence that was cut off, or too long
            body[-1] = body[-1].replace("`", "")
        blocks.append((words[0] if words else "", "\n".join(body).strip("\n")))
    return blocks


def _typed(label: str, code: str) -> str:
    """In a transcript, only the lines after a `$ ` prompt are commands; the rest is imagined output."""
    if label == "console" or code.startswith("$ "):
        return "\n".join(line[2:] for line in code.split("\n") if line.startswith("$ ")) or code
    return code
