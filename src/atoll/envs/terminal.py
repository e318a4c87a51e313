"""An episode in which the agent types commands into a sandbox."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, cast

from atoll.core.delegation import ACTING_CHILD
from atoll.core.environment import Observation, Session
from atoll.core.records import Message
from atoll.core.sandbox import Result, Sandbox
from atoll.envs.actions import tool, unquoted
from atoll.envs.console import NEW_SHELL, Console
from atoll.sandbox.terminal.device import HasTerminal
from atoll.sandbox.terminal.shell import LoginShell

# The system prompts for tasks on a whole machine, where its sandbox has a terminal and where it has none.
SYSTEM_WITH_TERMINAL = (
    "You work in a Linux terminal. Run a command with the bash tool, or by writing it in a ```bash block. One shell"
    " lasts for the whole task, and a slow command goes on running. While one runs, use the wait, type and press tools,"
    " or reply wait[seconds], type[a line of input] or press[ctrl-c]. When the task is done, reply: exit"
)
SYSTEM_WITHOUT_TERMINAL = (
    "You work in a Linux terminal. Run a command with the bash tool, or by writing it in a ```bash block. Each command"
    " starts in a new shell; send the output of a background process to a file. When the task is done, reply: exit"
)

BASH = tool("bash", "Run a shell command and return its output.", command="string")
WAIT = tool("wait", "Wait for the running command, and return its new output.", ["seconds"], seconds="number")
TYPE = tool("type", "Type a line of input, and Enter, into the running command.", text="string")
PRESS = tool(
    "press",
    "Press keys in the running command, such as 'ctrl-c', 'q', 'down down enter' or 'escape :wq enter'. "
    "'kill' ends a command that ignores keys.",
    keys="string",
)
_ARGUMENTS = {"bash": "command", "type": "text", "press": "keys"}
_ACTION = re.compile(r"\s*(wait|type|press)\[(.*)\]\s*", re.IGNORECASE | re.ASCII)
_BARE_KEY = re.compile(r"(?:ctrl[-+]|c-|\^)[a-z]", re.IGNORECASE)
_LABELS = {"", "sh", "bash", "shell", "console"}
# A fence opens at the start of a line or after a sentence, and may close on the same line.
_OPENING = re.compile(r"(?:^|(?<=[:.!]))(?P<indent>[ \t]*)(?P<ticks>`{3,})(?P<rest>.*)")


def has_terminal(sandbox: object) -> bool:
    """Whether a sandbox offers a terminal. The user's own never does, since it comes wrapped in a proxy."""
    return hasattr(type(sandbox), "terminal")


class TerminalSession(Session):
    """Commands come as calls of the `bash` tool, in code fences, or as the bare reply.

    Where the sandbox allows it, they run in one shell that lasts, and each delegated child has a shell of its own.
    """

    sandbox: Sandbox
    keeps_shell: ClassVar[bool] = True  # if not, each command starts in a new shell in every sandbox

    def __init__(self, sandbox: Sandbox, messages: list[Message], *, command_timeout: float) -> None:
        self.sandbox = sandbox
        self.messages = messages
        self.command_timeout = command_timeout
        self._has_terminal = self.keeps_shell and has_terminal(sandbox)
        self.tools = (BASH, WAIT, TYPE, PRESS) if self._has_terminal else (BASH,)
        self._uses_tools = False
        self._consoles: dict[object, Console] = {}  # by the child that acts, which is None for the root
        self._virtual_shells: dict[object, Any] = {}

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        self._uses_tools = True
        if name != "bash" and not (self._has_terminal and name in ("wait", "type", "press")):
            names = [repr(each["function"]["name"]) for each in self.tools]
            known = f"the only tool is {names[0]}" if len(names) == 1 else f"the tools are {', '.join(names)}"
            return Observation(f"error: there is no tool named {name!r}; {known}")
        if name == "wait":
            seconds = arguments.get("seconds")
            return Observation(await self._at_terminal(name, "" if seconds is None else str(seconds)))
        value = arguments.get(_ARGUMENTS[name])
        if not isinstance(value, str):
            return Observation(f"error: {name!r} takes one argument, {_ARGUMENTS[name]!r}, which is a string")
        return await self._command(value) if name == "bash" else Observation(await self._at_terminal(name, value))

    async def act(self, reply: str) -> Observation | None:
        blocks = fences(reply)
        command = "\n".join(_typed(label, code) for label, code in blocks if label in _LABELS) if blocks else reply
        if self._has_terminal and (actions := _actions(command, self._console().shell.pending)):
            return Observation("\n".join([await self._at_terminal(name, value) for name, value in actions]))
        command = command.strip()
        if blocks and not command:
            return None if self._uses_tools else Observation("error: the reply holds no shell command")
        if command in ("", "exit") or (self._uses_tools and not blocks):
            return None
        return await self._command(command)

    async def _command(self, command: str) -> Observation:
        if self._has_terminal:
            return Observation(await self._console().command(command, self.command_timeout))
        if not (self.keeps_shell and hasattr(type(self.sandbox), "lasting_shell")):
            return await self._run(command)
        child = ACTING_CHILD.get()
        if child not in self._virtual_shells:
            self._virtual_shells[child] = cast(Any, self.sandbox).lasting_shell()
        shell = self._virtual_shells[child]
        shown = self._show(await shell.run(command, timeout=self.command_timeout))
        return Observation(f"{shown}\n(the shell ended too; {NEW_SHELL})" if shell.ended else shown)

    async def _at_terminal(self, action: str, value: str) -> str:
        console = self._console()
        if action == "type":
            return await console.type(value, self.command_timeout)
        if action == "press":
            return await console.press(unquoted(value), self.command_timeout)
        seconds = _seconds(value)
        if value.strip() and seconds is None:
            return "error: 'wait' takes a number of seconds, or nothing"
        return await console.wait(seconds, self.command_timeout)

    def _console(self) -> Console:
        child = ACTING_CHILD.get()
        if child not in self._consoles:
            self._consoles[child] = Console(LoginShell(cast(HasTerminal, self.sandbox)))
        self._consoles[child].uses_tools = self._uses_tools
        return self._consoles[child]

    async def _run(self, command: str) -> Observation:
        """Run a command in a new shell."""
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


def _actions(text: str, running: bool) -> list[tuple[str, str]]:
    """The name and argument of each line such as `press[ctrl-c]`.

    Such a line may be part of a script, so other lines may stand beside it only while a command is `running`.
    """
    if running and text.strip() == "wait":
        return [("wait", "")]
    if running and _BARE_KEY.fullmatch(text.strip()):
        return [("press", text.strip())]
    matches = [_ACTION.fullmatch(line) for line in text.split("\n") if line.strip()]
    if not running and not all(matches):
        return []
    return [(match[1].lower(), match[2]) for match in matches if match]


def _seconds(text: str) -> float | None:
    with suppress(ValueError):
        seconds = float(text.strip().removesuffix("s"))
        if 0 <= seconds < math.inf:
            return seconds
    return None
