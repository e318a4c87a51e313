"""Write a run's `model/` and `merged/` folders.

Users keep their own files in those folders, and edit the ones that atoll wrote. A new export loses none of that.
"""

import filecmp
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from atoll.store.cards import CARD, backup_name, remove_card
from atoll.store.files import PARTIAL, draft_folder, replace

# A model's folder does not load without one of these, so it is removed first and written last.
CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = re.compile(r"(adapter_)?model(-\d{5})?\.safetensors(\.index\.json)?")


def is_exported(name: str, known_names: Collection[str]) -> bool:
    """Return whether an export writes a file of this name. `known_names` are those in any export of the same model."""
    if name.startswith(CARD):  # `cards.py` tells atoll's card from the user's
        return False
    return name in CONFIGS or name in known_names or bool(_WEIGHTS.fullmatch(name))


@contextmanager
def write_export(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. If the block raises no error, its files replace the export in `folder`."""
    with draft_folder(folder.with_name(folder.name + PARTIAL)) as draft:
        yield draft
        _clear(folder, like=draft)
        folder.mkdir(exist_ok=True)
        for file in sorted(draft.iterdir(), key=lambda file: file.name in CONFIGS):
            replace(file, folder / file.name)


def remove_export(folder: Path, like: Path) -> None:
    """Remove the export in `folder`. `like` is an export of the same model, and shows which files are atoll's."""
    _clear(folder, like)
    with suppress(OSError):  # it stays if it holds the user's files
        folder.rmdir()


def _clear(folder: Path, like: Path) -> None:
    """Delete the files that an export wrote in `folder`. Keep one that the user has edited as NAME.N.bak."""
    remove_card(folder)
    names = os.listdir(like)
    for file in sorted(folder.glob("*"), key=lambda file: file.name not in CONFIGS):
        if not file.is_file() or not is_exported(file.name, names):
            continue
        is_comparable = file.name in names and not _WEIGHTS.fullmatch(file.name)
        if is_comparable and not filecmp.cmp(file, like / file.name, shallow=False):
            file.rename(folder / backup_name(file.name, os.listdir(folder)))
        else:
            file.unlink()
