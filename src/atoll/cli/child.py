"""The atoll command as another's child. It dies with its parent, who holds the other end of its standard input."""

import os
import threading

from atoll.cli import main


def _die_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_die_with_parent, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    main()
