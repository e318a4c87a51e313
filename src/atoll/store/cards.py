"""Write a model's card, `README.md`, without losing what the user has written there.

A card ends with a comment that holds the hash of its text. So a file is either atoll's card as it was written, a card
that the user has edited, or the user's own.
"""

import hashlib
import re
from collections.abc import Collection
from itertools import count
from pathlib import Path
from typing import Literal

from atoll.store.files import write_file

CARD = "README.md"
_MARK = re.compile(rb"\n<!-- atoll card ([0-9a-f]{16}) -->")


def marked(text: bytes) -> bytes:
    return text + b"\n<!-- atoll card %s -->\n" % hashlib.sha256(text).hexdigest()[:16].encode()


def is_unedited(content: bytes) -> bool:
    mark = _MARK.search(content)
    return mark is not None and content == marked(content[: mark.start()])


def card_action(old: bytes | None, new: bytes) -> Literal["write", "back_up", "leave"]:
    """Decide what to do with the file that is where the card `new` belongs.

    An edited card stays while it is about the same model. After that it would mislead, so it becomes a backup.
    """
    if old is None or is_unedited(old):
        return "write"
    old_mark, new_mark = _MARK.search(old), _MARK.search(new)
    return "back_up" if old_mark and new_mark and old_mark[1] != new_mark[1] else "leave"


def backup_name(name: str, taken: Collection[str]) -> str:
    """Return the first of `NAME.1.bak`, `NAME.2.bak` and so on that is not taken."""
    return next(backup for number in count(1) if (backup := f"{name}.{number}.bak") not in taken)


def write_card(folder: Path, text: str) -> None:
    file = folder / CARD
    card = marked(text.encode())
    action = card_action(file.read_bytes() if file.exists() else None, card)
    if action == "back_up":
        file.rename(folder / backup_name(CARD, [entry.name for entry in folder.iterdir()]))
    if action != "leave":
        write_file(file, card)


def remove_card(folder: Path) -> None:
    """Remove the card, unless the user has edited it."""
    file = folder / CARD
    if file.is_file() and is_unedited(file.read_bytes()):
        file.unlink()
