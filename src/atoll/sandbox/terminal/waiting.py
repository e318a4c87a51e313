"""Tell whether a terminal's foreground job waits for input, from what Linux's /proc says about its threads."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto


@dataclass(frozen=True)
class Calls:
    """The numbers of the system calls in which a program can wait for input."""

    read: tuple[int, ...]
    select: tuple[int, ...]
    poll: tuple[int, ...]


_CALLS = {
    "x86_64": Calls(read=(0, 19), select=(23, 270), poll=(7, 232, 271, 281, 441)),
    "aarch64": Calls(read=(63, 65), select=(72,), poll=(22, 73, 441)),
}
_CALL = re.compile(r"(\d+) (0x[0-9a-f]+) \w+ \w+ \w+ (\w+) ")  # its number, and its first and fifth arguments


@dataclass(frozen=True)
class Thread:
    state: str  # the letter in `stat`
    call: str  # the text of `syscall`, which only those who may trace the process can read
    channel: str  # the text of `wchan`: the kernel function in which it sleeps, or "0" if that is hidden
    terminals: tuple[int, ...]  # the descriptors on which its process has the terminal open
    has_socket: bool


@dataclass(frozen=True)
class Foreground:
    shell_alive: bool = True
    architecture: str = ""
    threads: list[Thread] = field(default_factory=list)


class Activity(Enum):
    BUSY = auto()
    MAY_READ = auto()  # it sleeps in a way that input could end, such as in `poll`
    READS_FOR_A_WHILE = auto()  # it waits for the terminal, but will go on without input after some time
    READS = auto()
    NO_SHELL = auto()


def activity(job: Foreground) -> Activity:
    if not job.shell_alive:
        return Activity.NO_SHELL
    if any(thread.state in ("R", "D") for thread in job.threads):
        return Activity.BUSY
    found = {_thread_activity(thread, _CALLS.get(job.architecture)) for thread in job.threads if thread.state == "S"}
    surest_first = (Activity.READS, Activity.READS_FOR_A_WHILE, Activity.MAY_READ)
    return next((candidate for candidate in surest_first if candidate in found), Activity.BUSY)


def _thread_activity(thread: Thread, calls: Calls | None) -> Activity:
    call = _CALL.match(thread.call)
    if not call or not calls:
        return _activity_from_channel(thread)
    number = int(call[1])
    argument = int(call[2], 16)
    if number in calls.read:
        return Activity.READS if argument in thread.terminals else Activity.BUSY
    if not thread.terminals:
        return Activity.BUSY
    # The first argument of `select` is one more than the highest descriptor. With none, it is only a way to sleep.
    if number in calls.select and argument == 1 and 0 in thread.terminals:
        has_timeout = call[3] != "0x0"
        return Activity.READS_FOR_A_WHILE if has_timeout else Activity.READS
    if number in calls.poll or (number in calls.select and argument > 0):
        return Activity.MAY_READ
    return Activity.BUSY


def _activity_from_channel(thread: Thread) -> Activity:
    """Guess from the kernel function in which a thread sleeps, for when its system call cannot be read."""
    if thread.channel in ("wait_woken", "n_tty_read") and thread.terminals:
        # A read from a socket sleeps in the same function.
        return Activity.MAY_READ if thread.has_socket else Activity.READS
    if thread.channel in ("", "0") or "poll" in thread.channel or "select" in thread.channel:
        return Activity.MAY_READ
    return Activity.BUSY
