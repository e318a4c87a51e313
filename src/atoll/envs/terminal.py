"""The base class for sessions in which the agent runs commands in a sandbox. A subclass adds `grade`."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, cast

from atoll.core.delegation import ACTING_CHILD
from atoll.core.environment import Observation, Session
from atoll.core.records import Message
from atoll.core.sandbox import Result, Sandbox
from atoll.envs.actions import Action, tool, tool_names, unquoted
from atoll.envs.console import NEW_SHELL, Console
from atoll.envs.fences import SHELL_LABELS, CodeBlock, fences
from atoll.sandbox.terminal.device import HasTerminal
from atoll.sandbox.terminal.shell import LoginShell

# These are the system prompts for tasks that get a whole machine, such as Harbor's.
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
_ARGUMENT_OF = {"bash": "command", "type": "text", "press": "keys"}
_TERMINAL_ACTION = re.compile(r"\s*(wait|type|press)\[(.*)\]\s*", re.IGNORECASE | re.ASCII)
_BARE_KEY = re.compile(r"(?:ctrl[-+]|c-|\^)[a-z]", re.IGNORECASE)


def has_terminal(sandbox: object) -> bool:
    """Return True if a sandbox offers a terminal. The user's own never does, since it comes wrapped in a proxy."""
    return hasattr(type(sandbox), "terminal")


class TerminalSession(Session):
    """Runs the commands that come as calls of the `bash` tool, in code fences, or as the bare reply.

    How a command runs depends on what the sandbox offers:

    - With a terminal, one shell lasts for the episode. A slow command goes on running, and the agent can wait for it,
      type into it and press keys.
    - In the virtual sandbox, one shell lasts too, but each command runs to its end.
    - Otherwise each command starts in a new shell.

    Each child episode has a lasting shell of its own.
    """

    sandbox: Sandbox
    keeps_shell: ClassVar[bool] = True  # If False, each command starts in a new shell, whatever the sandbox offers.

    def __init__(self, sandbox: Sandbox, messages: list[Message], *, command_timeout: float) -> None:
        self.sandbox = sandbox
        self.messages = messages
        self.command_timeout = command_timeout
        self._has_terminal = self.keeps_shell and has_terminal(sandbox)
        self.tools = (BASH, WAIT, TYPE, PRESS) if self._has_terminal else (BASH,)
        self._uses_tools = False  # Once the agent has called a tool, a reply of plain text is its final answer.
        # The keys of these two are the child episodes that act, and None for the root.
        self._consoles: dict[object, Console] = {}
        self._virtual_shells: dict[object, Any] = {}

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        self._uses_tools = True
        is_terminal_tool = self._has_terminal and name in ("wait", "type", "press")
        if name != "bash" and not is_terminal_tool:
            return self._no_such_tool(name)
        if name == "wait":
            seconds = arguments.get("seconds")
            return Observation(await self._use_terminal(name, "" if seconds is None else str(seconds)))
        value = arguments.get(_ARGUMENT_OF[name])
        if not isinstance(value, str):
            return Observation(f"error: {name!r} takes one argument, {_ARGUMENT_OF[name]!r}, which is a string")
        if name == "bash":
            return await self._run_command(value)
        return Observation(await self._use_terminal(name, value))

    async def act(self, reply: str) -> Observation | None:
        blocks = fences(reply)
        command = reply
        if blocks:
            command = "\n".join(_commands_in(block) for block in blocks if block.label in SHELL_LABELS)
        if self._has_terminal:
            actions = _terminal_actions(command, self._console().shell.pending)
            if actions:
                results = [await self._use_terminal(action.name, action.argument) for action in actions]
                return Observation("\n".join(results))

        command = command.strip()
        if blocks and not command:
            return None if self._uses_tools else Observation("error: the reply holds no shell command")
        is_final_answer = command in ("", "exit") or (self._uses_tools and not blocks)
        if is_final_answer:
            return None
        return await self._run_command(command)

    def _no_such_tool(self, name: str) -> Observation:
        names = [repr(known) for known in tool_names(self.tools)]
        choices = f"the only tool is {names[0]}" if len(names) == 1 else f"the tools are {', '.join(names)}"
        return Observation(f"error: there is no tool named {name!r}; {choices}")

    async def _run_command(self, command: str) -> Observation:
        if self._has_terminal:
            return Observation(await self._console().command(command, self.command_timeout))
        if self.keeps_shell and hasattr(type(self.sandbox), "persistent_shell"):
            return await self._run_in_virtual_shell(command)
        return await self._run_in_new_shell(command)

    async def _run_in_virtual_shell(self, command: str) -> Observation:
        child = ACTING_CHILD.get()
        if child not in self._virtual_shells:
            self._virtual_shells[child] = cast(Any, self.sandbox).persistent_shell()
        shell = self._virtual_shells[child]
        text = self._describe(await shell.run(command, timeout=self.command_timeout))
        if shell.ended:
            text += f"\n(the shell ended too; {NEW_SHELL})"
        return Observation(text)

    async def _run_in_new_shell(self, command: str) -> Observation:
        result = await self.sandbox.run(command, timeout=self.command_timeout)
        return Observation(self._describe(result))

    async def _use_terminal(self, action: str, argument: str) -> str:
        """Do a `type`, `press` or `wait`, and return the text of the observation."""
        console = self._console()
        if action == "type":
            return await console.type(argument, self.command_timeout)
        if action == "press":
            return await console.press(unquoted(argument), self.command_timeout)
        seconds = _parse_seconds(argument)
        if argument.strip() and seconds is None:
            return "error: 'wait' takes a number of seconds, or nothing"
        return await console.wait(seconds, self.command_timeout)

    def _console(self) -> Console:
        """Return the console of the episode that is acting, which is made on first use."""
        child = ACTING_CHILD.get()
        if child not in self._consoles:
            self._consoles[child] = Console(LoginShell(cast(HasTerminal, self.sandbox)))
        self._consoles[child].uses_tools = self._uses_tools
        return self._consoles[child]

    def _describe(self, result: Result) -> str:
        lines = [result.output.rstrip()]
        if result.truncated:
            lines.append("(output cut)")
        if result.timed_out:
            lines.append(f"(stopped after {self.command_timeout:g} s)")
        elif result.exit_code:
            lines.append(f"(exit code {result.exit_code})")
        return "\n".join(line for line in lines if line) or "(no output)"


def _commands_in(block: CodeBlock) -> str:
    """Return a block's commands. In a transcript, only lines after a `$ ` prompt count: the rest is imagined output."""
    is_transcript = block.label == "console" or block.code.startswith("$ ")
    if not is_transcript:
        return block.code
    commands = [line.removeprefix("$ ") for line in block.code.split("\n") if line.startswith("$ ")]
    return "\n".join(commands) or block.code


def _terminal_actions(text: str, command_is_running: bool) -> list[Action]:
    """Return the action of each line such as `press[ctrl-c]`.

    Such a line may be part of a script. So unless a command is running, it counts only if all lines are actions.
    """
    if command_is_running and text.strip() == "wait":
        return [Action("wait", "")]
    if command_is_running and _BARE_KEY.fullmatch(text.strip()):
        return [Action("press", text.strip())]
    matches = [_TERMINAL_ACTION.fullmatch(line) for line in text.split("\n") if line.strip()]
    if not command_is_running and not all(matches):
        return []
    return [Action(match[1].lower(), match[2]) for match in matches if match]


def _parse_seconds(text: str) -> float | None:
    with suppress(ValueError):
        seconds = float(text.strip().removesuffix("s"))
        if 0 <= seconds < math.inf:
            return seconds
    return None
