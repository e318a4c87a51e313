"""What several commands do alike."""

import signal
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from atoll.store.folder import RunFolder


def read_run(run: str) -> "RunFolder":
    """Open it, with a warning if it cannot be checked."""
    from atoll.store.places import open_run

    folder = open_run(run)
    if folder.log.locked:
        print("atoll: warning: this run is keyed, and nothing in it is checked without ATOLL_SECRET", file=sys.stderr)
    return folder


def interrupt_on_sigterm() -> None:
    """A scheduler's notice then stops the command cleanly, as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
