"""Read and check the columns of a shell task: `check`, `files` and `max_turns`.

Each function raises `ValueError` if its column is not valid.
"""

import posixpath
from pathlib import PurePosixPath

from atoll.core.records import Task

MAX_FILES = 1000
MAX_FILE_BYTES = 8_000_000  # of one task's files together


def require_check(task: Task) -> None:
    script = task.data.get("check")
    if not isinstance(script, str) or not script.strip():
        raise ValueError("a shell task needs `check`, the text of a script that exits 0 on success")
    if "\0" in script:
        raise ValueError("`check` holds a NUL character")


def starting_files(task: Task) -> dict[str, bytes]:
    """Return the files that the working folder starts with, by their relative paths."""
    given = task.data.get("files") or {}
    if not isinstance(given, dict):
        raise ValueError('`files` must map paths to text, such as {"notes.txt": "hello"}')
    files: dict[str, bytes] = {}
    for name, text in given.items():
        path = _relative_path(name)
        if not isinstance(text, str):
            raise ValueError(f"`files` must map paths to text, but {name!r} has {type(text).__name__}")
        if path in files:
            raise ValueError(f"`files` names {path!r} twice")
        files[path] = text.encode()

    total_bytes = sum(len(data) for data in files.values())
    if len(files) > MAX_FILES or total_bytes > MAX_FILE_BYTES:
        raise ValueError(f"`files` is over the limit of {MAX_FILES} files and {MAX_FILE_BYTES // 10**6} MB")
    folders = {str(folder) for path in files for folder in PurePosixPath(path).parents}
    if clashes := files.keys() & folders:
        raise ValueError(f"`files` has {min(clashes)!r} as both a file and a folder")
    return files


def _relative_path(name: str) -> str:
    path = PurePosixPath(posixpath.normpath(name))
    is_outside = path.is_absolute() or not path.parts or path.parts[0] == ".."
    if is_outside or name.endswith("/") or not name.isprintable():
        raise ValueError(f"`files` has {name!r}, which is not the path of a file inside the working folder")
    if len(name) > 1000 or any(len(part.encode()) > 255 for part in path.parts):
        raise ValueError(f"`files` has a path that is too long: {name[:40]!r}...")
    return str(path)


def turn_limit(task: Task) -> int | None:
    """Return the task's own limit on turns, if it has one."""
    value = task.data.get("max_turns")
    if value is None or value == "":
        return None
    digits = str(value).strip().removesuffix(".0")  # A CSV file gives text, and a data frame gives floats.
    if not digits.isdecimal() or int(digits) < 1:
        raise ValueError(f"`max_turns` must be a whole number of at least 1, not {value!r}")
    return int(digits)
