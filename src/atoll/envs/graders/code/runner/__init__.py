"""The part of the `code` grader that runs in the sandbox, starting at `main.py`.

It runs on the sandbox's Python, which may be as old as 3.10, and can import nothing else of atoll's.

The solution never shares a process with the tests, and only copies of values come back from it. So it cannot read the
tests, patch what they call, or return something that equals everything. The verdict is the exit code of the tests'
process.
"""

import _thread
import os
import sys

TYPE_CHECKING = False  # importing `typing` would add to the start of every program
if TYPE_CHECKING:
    from typing import NoReturn

# The exit codes.
PASSED = 0
FAILED = 1
BROKEN = 3  # the sandbox cannot run the tests, which is not the solution's fault


def end(status: int, feedback: str = "") -> "NoReturn":
    """End the tests' process at once, since a test could catch an exception such as `SystemExit`."""
    os.write(1, feedback[:1000].encode(errors="replace"))
    os._exit(status)


def lift_limits() -> None:
    """Allow the deep recursion and the long integers that contests allow."""
    sys.setrecursionlimit(1_000_000)
    _thread.stack_size(8 << 20)  # otherwise each thread would reserve as much as the main one may use
    if hasattr(sys, "set_int_max_str_digits"):
        sys.set_int_max_str_digits(0)
