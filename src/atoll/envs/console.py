"""Carry out an agent's actions at a terminal, and describe their results in words for the model."""

import asyncio

from atoll.sandbox.terminal.device import NoShell
from atoll.sandbox.terminal.shell import MAX_LINE, LoginShell, Report, State

KEY_SECONDS = 10.0  # the longest wait after `type` or `press`, since a key may have no effect that can be seen
NEW_SHELL = "the next command starts a new one"
# These tell the model what it can do next, in the form in which it has been acting.
_TEXT_ADVICE = {
    State.RUNNING: "reply wait[], type[text] or press[ctrl-c]",
    State.WAITING: "the next command is typed into it; or reply press[ctrl-d] or press[ctrl-c]",
}
_TOOL_ADVICE = {
    State.RUNNING: "use the wait, type or press tool",
    State.WAITING: "use the type or press tool",
}


class Console:
    """One agent's terminal. Each action returns the text of an observation, and only one runs at a time."""

    def __init__(self, shell: LoginShell) -> None:
        self.shell = shell
        self.uses_tools = False
        self._lock = asyncio.Lock()

    async def command(self, command: str, seconds: float) -> str:
        """Run a command. As at any terminal, it goes to the running program instead if that waits for input."""
        async with self._lock:
            # `busy` is read again afterwards, since the program may end during `takes_input`.
            takes_input = self.shell.busy and await self.shell.takes_input()
            if self.shell.busy and takes_input:
                return await self._type(command, seconds)
            if self.shell.busy:
                refusal = f"(not run, since the last command is still running: {self._advice(State.RUNNING)})"
                return _lines(*_output(self.shell.report()), refusal)
            earlier = self._describe_earlier(self.shell.report()) if self.shell.has_news() else ""
            try:
                if not self.shell.started and not await self.shell.start():
                    earlier = _lines(earlier, "(the login profile hung or exited, so this shell has not read it)")
            except NoShell as error:
                return _lines(earlier, str(error), "(not run, since no shell could be started)")
            report = await self.shell.run(command, seconds)
            return _lines(earlier, self._describe(report, seconds))

    async def wait(self, seconds: float | None, limit: float) -> str:
        """Wait for the running command, for at most `limit`. If none runs, collect `seconds` of background output."""
        async with self._lock:
            if seconds is None:
                seconds = limit if self.shell.pending else 0
            seconds = min(seconds, limit)
            return self._describe(await self.shell.wait(seconds), seconds)

    async def type(self, text: str, limit: float) -> str:
        async with self._lock:
            if not self.shell.busy:
                return self._nothing_to_type_into()
            return await self._type(text, min(limit, KEY_SECONDS))

    async def press(self, keys: str, limit: float) -> str:
        async with self._lock:
            seconds = min(limit, KEY_SECONDS)
            if not self.shell.busy:
                return self._nothing_to_type_into()
            if not keys.strip() or len(keys.encode(errors="replace")) > MAX_LINE:
                return f"error: name the keys to press, such as ctrl-c, in at most {MAX_LINE} bytes"
            if keys.strip().lower() == "kill":
                return self._describe(await self.shell.kill(seconds), seconds)
            return self._describe(await self.shell.press(keys, seconds), seconds)

    async def _type(self, text: str, seconds: float) -> str:
        if any(len(line) > MAX_LINE for line in text.encode(errors="replace").splitlines()):
            return f"error: a terminal takes lines of at most {MAX_LINE} bytes, so nothing was typed"
        return self._describe(await self.shell.type(text, seconds), seconds)

    def _nothing_to_type_into(self) -> str:
        return _lines(self._describe_earlier(self.shell.report()), "(nothing was typed, since no command is running)")

    def _describe_earlier(self, report: Report) -> str:
        """Describe what has happened since the agent's last observation."""
        notes = {
            State.ENDED: f"(the last command has ended, with exit code {report.exit_code})",
            State.EXITED: f"(the last shell has ended, with exit code {report.exit_code}, and its state is lost)",
        }
        return _lines(*_output(report), notes.get(report.state, ""))

    def _describe(self, report: Report, seconds: float) -> str:
        match report.state:
            case State.ENDED:
                note = f"(exit code {report.exit_code})" if report.exit_code else ""
            case State.RUNNING:
                when = "a flood of output" if report.flooded else f"{seconds:g} s"
                note = f"(still running after {when}: {self._advice(report.state)})"
            case State.WAITING:
                note = f"(waiting for input: {self._advice(report.state)})"
            case State.EXITED:
                note = f"(the shell ended with exit code {report.exit_code}; {NEW_SHELL})"
            case State.IDLE:
                note = "(no command is running)"
        return _lines(*_output(report), note) or "(no output)"

    def _advice(self, state: State) -> str:
        return _TOOL_ADVICE[state] if self.uses_tools else _TEXT_ADVICE[state]


def _output(report: Report) -> tuple[str, str]:
    return report.output.rstrip(), "(output cut)" if report.truncated else ""


def _lines(*parts: str) -> str:
    return "\n".join(part for part in parts if part)
