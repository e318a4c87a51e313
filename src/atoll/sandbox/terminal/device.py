"""What a sandbox provides so that an agent can have a terminal in it."""

from typing import Protocol

from atoll.core.clock import Share
from atoll.sandbox.terminal.waiting import Foreground

ROWS = 40
COLUMNS = 160


class NoShell(Exception):
    """No shell starts, as when the agent has removed bash or used up its processes."""


class Terminal(Protocol):
    """A pseudo-terminal in which `hooks.SHELL` was started. Its sandbox closes it."""

    output_limit: int  # the bytes of output that the agent is shown at once
    poll_interval: float  # the shortest time between two calls of `foreground`, in seconds, given what one costs

    async def read(self) -> bytes:
        """Return the next output, or nothing once there can be no more."""

    def write(self, data: bytes) -> None:
        """Type `data`, without waiting for a program to read it."""

    async def foreground(self, shell: int) -> Foreground:
        """Describe the job that has the keyboard. `shell` is the shell's process id inside the sandbox."""

    async def kill_foreground(self, shell: int, *, and_shell: bool = False) -> None:
        """End the job that has the keyboard, which may be the shell itself. With `and_shell`, end both."""


class HasTerminal(Protocol):
    """The methods that a sandbox with terminals has, beyond those of every `Sandbox`."""

    async def terminal(self) -> Terminal:
        """Open a new terminal. Raises `NoShell` if the agent may have caused a failure, and else `EpisodeFailure`."""

    def core_share(self) -> Share: ...
