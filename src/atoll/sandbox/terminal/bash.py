"""One bash on one terminal. Commands are typed into it, and its state is followed through the marks of `hooks.py`."""

import asyncio
import re
from enum import Enum, auto

from atoll.sandbox.limits import KILLED, clean
from atoll.sandbox.terminal import hooks
from atoll.sandbox.terminal.device import Terminal
from atoll.sandbox.terminal.output import Output

_THROTTLE = 0.05  # seconds between reads during a flood, which would otherwise take the whole event loop
_MAX_BACKGROUND_BYTES = 1 << 16  # bytes of background output that are kept while a command is being submitted
_MARK_END = re.compile(rb"(?:[A-Z](?:;\d{0,9})?)?")


class Phase(Enum):
    STARTING = auto()
    IDLE = auto()
    TYPED = auto()  # a command was typed, and has not begun
    RUNNING = auto()
    EXITED = auto()


class Bash:
    """The terminal is read for as long as it is open, so that no background job ever blocks on its output."""

    def __init__(self, terminal: Terminal, output: Output) -> None:
        self.terminal = terminal
        self.output = output
        self.phase = Phase.STARTING
        self.pid = 0
        self.has_profile = False
        self.exit_code = 0  # the last command's, or the shell's own once it has exited
        self.throttled = False  # output may be waiting to be read
        self._unsent = b""  # a command that the shell has not asked for yet
        self._echoed = b""  # the output since that command was submitted
        self._changed = asyncio.Event()
        self._reading = asyncio.create_task(self._read())

    def submit(self, command: str) -> None:
        self.phase = Phase.TYPED
        self._unsent = hooks.encoded(clean(command).encode())
        self._echoed = b""
        self.terminal.write(hooks.CLEAR_LINE + hooks.REQUEST)

    def give_up(self) -> None:
        """Count the shell as killed."""
        self._on_mark(hooks.EXITED, KILLED)

    async def pause(self, seconds: float) -> None:
        """Sleep for `seconds`, or until the phase changes or a flood begins."""
        self._changed.clear()
        timer = asyncio.get_running_loop().call_later(seconds, self._changed.set)
        try:
            await self._changed.wait()
        finally:
            timer.cancel()

    async def _read(self) -> None:
        partial_mark = b""
        while data := await self.terminal.read():
            data = partial_mark + data
            start = 0
            for mark in hooks.MARK.finditer(data):
                self._on_output(data[start : mark.start()])
                self._on_mark(mark[1], int(mark[2]))
                start = mark.end()
            rest, partial_mark = _split_before_mark(data[start:])
            self._on_output(rest)
            self.throttled = self.output.flooded
            if self.throttled:
                self._changed.set()
            await asyncio.sleep(_THROTTLE if self.throttled else 0)
            self.throttled = False
        self.give_up()

    def _on_output(self, data: bytes) -> None:
        if not self._unsent:
            self.output.add(data)
        elif len(self._echoed) < _MAX_BACKGROUND_BYTES:
            self._echoed += data

    def _on_mark(self, kind: bytes, number: int) -> None:
        if self.phase is Phase.STARTING and kind in (hooks.READY, hooks.HAS_PROFILE):
            self.phase = Phase.IDLE
            self.pid = number
            self.has_profile = kind == hooks.HAS_PROFILE
        elif self._unsent and kind == hooks.LISTENING:
            self.terminal.write(self._unsent)
            self._unsent = b""
            # Where a background job wrote into the middle of the echo, the two cannot be told apart.
            before, echo, after = self._echoed.partition(hooks.REQUEST.replace(b"\n", b"\r\n"))
            if echo:
                self.output.add(before.replace(b"\b \b", b"") + after)
        elif self.phase is Phase.TYPED and kind == hooks.BEGAN:
            self.phase = Phase.RUNNING
        elif self.phase is Phase.RUNNING and kind == hooks.ENDED:
            self.phase = Phase.IDLE
            self.exit_code = number
        elif self.phase is not Phase.EXITED and kind == hooks.EXITED:
            self.phase = Phase.EXITED
            self.exit_code = number
            self._unsent = b""
        self._changed.set()


def _split_before_mark(data: bytes) -> tuple[bytes, bytes]:
    """Split off the end of `data` if it may be the beginning of a mark."""
    start = data.rfind(b"\x1b", -32)
    if start >= 0:
        end = start + len(hooks.MARK_START)
        opening, rest = data[start:end], data[end:]
        if hooks.MARK_START.startswith(opening) and _MARK_END.fullmatch(rest):
            return data[:start], data[start:]
    return data, b""
