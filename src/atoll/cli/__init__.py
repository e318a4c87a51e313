"""The atoll command. Commands import what they need when they run, so that `--help` is instant."""

import os
import sys
from typing import TextIO

from atoll.core.errors import RunError, UserError


def main() -> None:
    from cyclopts import CycloptsError

    from atoll.cli.commands import app
    from atoll.model.allocator import share_one_heap

    share_one_heap()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(sys.argv[1:], exit_on_error=False, print_error=False)
    except (UserError, CycloptsError) as error:
        _fail(2, f"error: {error}")
    except RunError as error:
        _fail(1, f"the run failed: {error}")
    except KeyboardInterrupt:
        _fail(130, "stopped")
    except BrokenPipeError:  # as in `atoll export RUN | head`
        _silence(sys.stdout)
    except OSError as error:
        _fail(1, f"error: {error}")


def _fail(status: int, message: str) -> None:
    from atoll.core.printable import printable

    try:
        print(f"atoll: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:
        _silence(sys.stderr)
    sys.exit(status)


def _silence(stream: TextIO) -> None:
    """Point a broken stream at /dev/null, or Python's flush at exit would fail on it again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
