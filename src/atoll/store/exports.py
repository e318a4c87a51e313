"""Write `model/` and `merged/`. People keep their own files there too, and edit ours, and none of that is lost."""

import filecmp
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from atoll.store.files import PARTIAL, draft_folder, replace

# A model's folder does not load without one of these, so it is removed first and written last.
CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = re.compile(r"(adapter_)?model(-\d{5})?\.safetensors(\.index\.json)?")


def is_exported(name: str, others: Collection[str]) -> bool:
    """Whether an export writes a file of this name. `others` are the names in some export of the same model."""
    return name in CONFIGS or name in others or bool(_WEIGHTS.fullmatch(name))


@contextmanager
def write_export(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files go into `folder` if the block ends well."""
    with draft_folder(folder.with_name(folder.name + PARTIAL)) as draft:
        yield draft
        _clear(folder, like=draft)
        folder.mkdir(exist_ok=True)
        for file in sorted(draft.iterdir(), key=lambda file: file.name in CONFIGS):
            replace(file, folder / file.name)


def remove_export(folder: Path, like: Path) -> None:
    """`like` is an export of the same model."""
    _clear(folder, like)
    with suppress(OSError):  # it holds the user's files
        folder.rmdir()


def _clear(folder: Path, like: Path) -> None:
    names = os.listdir(like)
    for file in sorted(folder.glob("*"), key=lambda file: file.name not in CONFIGS):
        if not file.is_file() or not is_exported(file.name, names):
            continue
        if _WEIGHTS.fullmatch(file.name) or file.name not in names or filecmp.cmp(file, like / file.name, False):
            file.unlink()
        else:  # it was edited
            spare = (file.with_name(f"{file.name}.{number}.bak") for number in count(1))
            file.rename(next(each for each in spare if not each.exists()))
