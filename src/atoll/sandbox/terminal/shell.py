"""An agent's login shell: run a command, watch it, type into it, and start a new shell when one has ended."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

from atoll.core.clock import limit_by
from atoll.sandbox.terminal import hooks, keys
from atoll.sandbox.terminal.bash import Bash, Phase
from atoll.sandbox.terminal.device import HasTerminal, NoShell
from atoll.sandbox.terminal.output import Output
from atoll.sandbox.terminal.waiting import Activity, activity

RESPONSE_SECONDS = 30.0  # seconds for a shell to start, to read its profile, or to take a command
PROMPT_SECONDS = 1.0  # this much silence after a prompt counts as waiting for input, if the kernel does not say
MAX_LINE = 4095  # bytes that a terminal takes in one line of input
_MAX_TICK = 0.5  # seconds between two checks for silence
_MAX_POLL_GAP = 15.0  # seconds between two polls of the processes of a long command
_POLLS_AMID_OUTPUT = 10  # this many polls must agree while output keeps coming, as from a background job


class State(Enum):
    ENDED = auto()  # the command has ended
    RUNNING = auto()
    WAITING = auto()  # the command waits for input
    EXITED = auto()  # the shell has ended
    IDLE = auto()  # there was no command


@dataclass(frozen=True)
class Report:
    """What has happened in the terminal since the last report."""

    state: State
    output: str = ""
    exit_code: int = 0
    truncated: bool = False
    flooded: bool = False  # the wait was ended by the amount of output


class LoginShell:
    """One caller at a time may use it. If a call is cancelled, the command goes on, and a later call reports it."""

    def __init__(self, sandbox: HasTerminal) -> None:
        self._sandbox = sandbox
        self._bash: Bash | None = None
        self._output: Output | None = None  # shared with earlier shells, whose background jobs may still print
        self._pending = False  # a command was given, and its end has not been reported
        self._waiting = False  # the last report said that it waits for input

    @property
    def started(self) -> bool:
        return self._bash is not None

    @property
    def pending(self) -> bool:
        return self._pending

    @property
    def busy(self) -> bool:
        return self._bash is not None and self._bash.phase in (Phase.TYPED, Phase.RUNNING)

    async def start(self) -> bool:
        """Start a shell. Return False if its profile hung or exited, and was left out. Raises `NoShell`."""
        bash = await self._new_bash()
        profile_works = True
        if bash.has_profile:
            bash.submit(hooks.READ_PROFILE)
            profile_works = await self._wait_until_past(bash, Phase.TYPED, Phase.RUNNING) and bash.phase is Phase.IDLE
            if not profile_works:
                await self._abandon(bash)
                bash = await self._new_bash()
        bash.output.take(ended=True)  # a greeting is not the output of a command
        self._bash = bash
        return profile_works

    async def run(self, command: str, seconds: float) -> Report:
        """Run a command in a shell that is started and idle, and watch it for up to `seconds`."""
        bash = self._current()
        bash.output.reset_flood()
        bash.submit(command)
        self._pending = True
        if not await self._wait_until_past(bash, Phase.TYPED):
            await self._abandon(bash)
        return await self._watch(seconds, trust_old_prompt=False)

    async def wait(self, seconds: float) -> Report:
        """Watch the command for up to `seconds` more. With none, collect what background jobs print meanwhile."""
        if self._pending:
            return await self._watch(seconds, trust_old_prompt=False)
        with suppress(TimeoutError):
            async with limit_by(seconds, self._sandbox.core_share()):
                await asyncio.Event().wait()
        return self.report()

    async def type(self, text: str, seconds: float) -> Report:
        """Type `text` and Enter into the running command."""
        pasting = self._current().output.display.takes_pastes
        return await self._send(keys.line_codes(text, pasting=pasting), seconds)

    async def press(self, names: str, seconds: float) -> Report:
        application_mode = self._current().output.display.application_keys
        return await self._send(keys.key_codes(names, application_mode=application_mode), seconds)

    async def kill(self, seconds: float) -> Report:
        """End the running command, even if it ignores the keyboard."""
        bash = self._current()
        await bash.terminal.kill_foreground(bash.pid)
        return await self._watch(seconds, trust_old_prompt=False)

    async def takes_input(self) -> bool:
        """Return whether the running command waits for input, as far as can be told."""
        return self._waiting or await self._poll(self._current()) in (Activity.READS, Activity.READS_FOR_A_WHILE)

    def has_news(self) -> bool:
        """Return whether a command or the shell has ended since the last report."""
        return self._bash is not None and not self.busy and (self._pending or self._bash.phase is Phase.EXITED)

    def report(self, *, waiting: bool = False) -> Report:
        bash = self._bash
        if bash is None:
            return Report(State.IDLE)
        if self.busy:
            state = State.WAITING if waiting else State.RUNNING
        elif bash.phase is Phase.EXITED:
            state = State.EXITED
            self._bash = None
        else:
            state = State.ENDED if self._pending else State.IDLE
        self._pending = self.busy
        self._waiting = state is State.WAITING
        flooded = bash.output.flooded
        seen = bash.output.take(ended=not self._pending)
        return Report(state, seen.output, bash.exit_code, seen.truncated, flooded)

    def _current(self) -> Bash:
        assert self._bash, "the shell has not been started"
        return self._bash

    async def _new_bash(self) -> Bash:
        terminal = await self._sandbox.terminal()
        self._output = self._output or Output(terminal.output_limit)
        bash = Bash(terminal, self._output)
        await self._wait_until_past(bash, Phase.STARTING)
        if bash.phase is not Phase.IDLE:
            raise NoShell(self._output.take(ended=True).output.strip())
        return bash

    async def _abandon(self, bash: Bash) -> None:
        if bash.phase is not Phase.EXITED:
            await bash.terminal.kill_foreground(bash.pid, and_shell=True)
        bash.give_up()

    async def _wait_until_past(self, bash: Bash, *phases: Phase) -> bool:
        """Wait until the shell is in none of `phases`. Return False if that takes too long."""
        if bash.phase in phases:
            await bash.pause(_MAX_TICK)  # this is nearly always enough, and costs less than a time limit
        if bash.phase in phases:
            with suppress(TimeoutError):
                async with limit_by(RESPONSE_SECONDS, self._sandbox.core_share()):
                    while bash.phase in phases:
                        await bash.pause(_MAX_TICK)
        return bash.phase not in phases

    async def _send(self, codes: str, seconds: float) -> Report:
        bash = self._current()
        bash.output.reset_flood()
        bash.terminal.write(codes.encode(errors="replace"))
        return await self._watch(seconds, trust_old_prompt=True)

    async def _watch(self, seconds: float, *, trust_old_prompt: bool) -> Report:
        waiting = False
        if self.busy:
            self._current().output.reset_flood()
            with suppress(TimeoutError):
                async with limit_by(seconds, self._sandbox.core_share()):
                    waiting = await self._until_it_stops(self._current(), trust_old_prompt)
        return self.report(waiting=waiting)

    async def _until_it_stops(self, bash: Bash, trust_old_prompt: bool) -> bool:
        """Return True when the command waits for input, and False when it ends or floods the terminal.

        Without `trust_old_prompt`, only new output can count as a prompt. An agent that chose to wait has already seen
        the old output, and did not take it for one.
        """
        output = bash.output
        tick = bash.terminal.poll_interval
        prompt_checked_at = -1 if trust_old_prompt else output.received  # in bytes of output
        waited = silence = next_poll = 0.0
        previous = Activity.BUSY
        repeats = 0  # how many polls in a row have found that activity
        while self.busy and not output.flooded:
            before = output.received
            await bash.pause(tick)
            waited += tick
            silence = silence + tick if output.received == before else 0.0
            tick = min(2 * tick, _MAX_TICK)
            has_new_output = prompt_checked_at != output.received
            prompted = silence >= PROMPT_SECONDS and has_new_output and output.looks_like_a_prompt()
            if not self.busy or (waited < next_poll and not prompted):
                continue
            current = await self._poll(bash)
            repeats = repeats + 1 if current is previous else 1
            previous = current
            quiet = output.received == before and not bash.throttled
            if prompted:
                prompt_checked_at = before
            if current in (Activity.BUSY, Activity.MAY_READ):
                if current is Activity.MAY_READ and prompted and quiet:
                    return True
                next_poll = waited + min(waited / 2, _MAX_POLL_GAP)
            # One poll is not enough, since the last keys or the last output may still be on their way.
            elif repeats < (2 if quiet else _POLLS_AMID_OUTPUT):
                # An editor that is about to exit waits for the terminal too, but briefly.
                tick = _MAX_TICK if current is Activity.READS_FOR_A_WHILE else bash.terminal.poll_interval
                next_poll = waited
            elif current is Activity.NO_SHELL:
                bash.give_up()
            else:
                return True
        return False

    async def _poll(self, bash: Bash) -> Activity:
        return activity(await bash.terminal.foreground(bash.pid))
