"""Helpers that several commands use."""

import signal
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from atoll.store.folder import RunFolder


def read_run(run: str) -> "RunFolder":
    """Open a run for reading, and warn if its event log cannot be checked."""
    from atoll.store.places import open_run

    folder = open_run(run)
    if folder.log.lacks_secret:
        print("atoll: warning: this run is keyed, and nothing in it is checked without ATOLL_SECRET", file=sys.stderr)
    return folder


def interrupt_on_sigterm() -> None:
    """Make SIGTERM, which a job scheduler sends before it kills, stop the command as cleanly as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
