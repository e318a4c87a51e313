"""The output of a terminal that the agent has not seen yet."""

import re

from atoll.core.sandbox import Result
from atoll.sandbox.limits import FLOOD, Capture
from atoll.sandbox.terminal.screen import Display

_EXTRA_BYTES = 1 << 17  # bytes kept beyond the limit, since colours and progress bars take up room that is not seen
_TAIL = 512  # bytes in which a prompt is looked for
_PROMPT = re.compile(r"[:>?$#\])] ?\Z")
# Bash says that a background job is done at a moment that differs from run to run. A notice about a loop or another
# block is left alone, since it goes on for several lines.
_JOB_DONE = re.compile(r"\[\d+\][-+ ]  Done {20}(?![({]|(?:while|until|for|if|case) ).*\n")
_UNFINISHED = re.compile(rb"(?:\x1b(?:\[[0-?]*)?|[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")


class Output:
    def __init__(self, limit: int) -> None:
        self.display = Display()
        self.received = 0  # bytes, from the start
        self._limit = limit
        self._unseen = Capture(limit + _EXTRA_BYTES)
        self._received_at_reset = 0  # what had been received when the agent last acted or was answered
        self._tail = b""
        self._unfinished = b""  # the start of a character or an escape sequence whose end has not come

    @property
    def flooded(self) -> bool:
        return self.received - self._received_at_reset > FLOOD

    def reset_flood(self) -> None:
        self._received_at_reset = self.received

    def add(self, data: bytes) -> None:
        self.received += len(data)
        self._tail = (self._tail + data[-_TAIL:])[-_TAIL:]
        data = self._unfinished + data
        self._unfinished = b""
        if unfinished := _UNFINISHED.search(data, max(0, len(data) - 32)):
            data, self._unfinished = data[: unfinished.start()], unfinished[0]
        self._unseen.add(data)

    def looks_like_a_prompt(self) -> bool:
        """Return whether the output ends as a question does, or has filled the screen."""
        if self.display.full_screen or self._unseen.contains(b"\x1b[?1049h"):
            return True
        return bool(_PROMPT.search(Display().show(self._tail.decode(errors="replace"))))

    def take(self, *, ended: bool) -> Result:
        """Return the unseen output as text, cut to the limit. Once a command has `ended`, so has its screen."""
        if ended:
            self._unseen.add(self._unfinished)
            self._unfinished = self._tail = b""
        written = self._unseen.result(0)
        self._unseen = Capture(self._limit + _EXTRA_BYTES)
        shown = Capture(self._limit)
        shown.add(_JOB_DONE.sub("", self.display.show(written.output)).encode())
        if ended:
            self.display = Display()
        self.reset_flood()
        result = shown.result(0)
        return Result(0, result.output, truncated=result.truncated or written.truncated)
