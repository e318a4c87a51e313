"""The workspace that tasks are about: a SQLite database or a folder. Each episode gets its own copy in a sandbox."""

import hashlib
import json
import os
import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from shlex import join
from tempfile import TemporaryDirectory
from typing import NamedTuple

from atoll.core import plugins
from atoll.core.errors import EpisodeFailure, UserError, describe
from atoll.core.sandbox import Sandbox
from atoll.core.settings import REFERENCE
from atoll.sandbox.limits import WORKDIR
from atoll.sandbox.local import Sandboxes

DATABASE = "data.db"
ORIGINAL = "/original"  # where a sandbox has the snapshot, read-only
COPY_SECONDS = 120
COMMAND_SECONDS = 10.0  # for one command, and for the verifier
MAX_BYTES = 32_000_000
SQLITE_HEADER_BYTES = 100
MAX_FILES = 1000
MAX_OUTLINE = 2000  # characters
MAX_ANSWER = 20_000  # This many characters fit in one argument of a program.


class VerifierResult(NamedTuple):
    score: float | None  # None if the verifier broke
    feedback: str


@dataclass(frozen=True)
class Contents:
    """The workspace as it is read from the user's files, before any episode changes it."""

    files: dict[str, bytes]
    outline: str  # the names of the tables or the files, for the model's prompt
    is_database: bool

    @cached_property
    def hash(self) -> str:
        # A database's header is left out, since it holds counters and SQLite's version.
        skip = SQLITE_HEADER_BYTES if self.is_database else 0
        digests = [hashlib.sha256(name.encode() + b"\0" + data[skip:]).digest() for name, data in self.files.items()]
        return hashlib.sha256(b"".join(digests)).hexdigest()

    @contextmanager
    def snapshot(self) -> Iterator[Path]:
        """Yield a folder for sandboxes to mount, since sending megabytes through a sandbox's shell is slow."""
        with TemporaryDirectory(prefix="atoll-taskgen-") as private:
            root = Path(private, "files")
            for name, data in self.files.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(data)
            for path in Path(private).rglob("*"):  # If atoll runs as root, its sandboxes run as another user.
                path.chmod(0o755 if path.is_dir() else 0o644)
            yield root


def read_database(source: str) -> Contents:
    """Read a SQLite file, a `.sql` script, or a function that returns a script. The user's file is never changed."""
    try:
        with closing(sqlite3.connect(":memory:")) as db:
            _load_into(db, source)
            db.commit()
            tables = db.execute(
                "SELECT t.name || '(' || (SELECT group_concat(name, ', ') FROM pragma_table_info(t.name)) || ')' "
                "FROM sqlite_master t WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
            ).fetchall()
            if not tables:
                raise ValueError("it has no tables")
            data = db.serialize()
            _check_size(len(data))
    except UserError:
        raise
    except Exception as error:  # The user's function may raise anything.
        raise UserError(f"the database {source} cannot be used: {describe(error)}") from None
    return Contents({DATABASE: data}, _outline([table for (table,) in tables]), is_database=True)


def _load_into(db: sqlite3.Connection, source: str) -> None:
    if REFERENCE.fullmatch(source) and not os.path.exists(source):
        db.executescript(plugins.load(source)())
        return
    _check_size(os.path.getsize(source))
    if source.lower().endswith(".sql"):
        db.executescript(Path(source).read_text("utf-8-sig"))
        return
    with closing(sqlite3.connect(f"{Path(source).as_uri()}?mode=ro", uri=True)) as original:
        # This query fails if the file is locked, whereas the backup would wait for ever.
        original.execute("SELECT 1 FROM sqlite_master")
        original.backup(db)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES // 10**6} MB")


def read_folder(folder: str) -> Contents:
    """Read a folder without its links and hidden files, which may lead to what the user did not mean to show."""
    files: dict[str, bytes] = {}
    size = 0
    try:
        for parent, folders, names in os.walk(folder):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
                if path.is_file() and not path.is_symlink():
                    size += path.stat().st_size
                    if size > MAX_BYTES or len(files) == MAX_FILES:
                        raise ValueError(f"it is over the limit of {MAX_FILES} files and {MAX_BYTES // 10**6} MB")
                    name = str(path.relative_to(folder)).encode().decode()  # This raises unless the name is UTF-8.
                    files[name] = path.read_bytes()
        if not files:
            raise ValueError("it holds no files" if os.path.isdir(folder) else "there is no such folder")
    except (OSError, ValueError) as error:
        raise UserError(f"the folder {folder} cannot be used: {error}") from None
    return Contents(files, _outline(list(files)), is_database=False)


def _outline(names: list[str]) -> str:
    text = ", ".join(names)
    return text if len(text) <= MAX_OUTLINE else f"{text[:MAX_OUTLINE]}... ({len(names)} in all)"


def inside_command(*arguments: str) -> str:
    """Return the command that runs `inside.py`. It imports nothing that an agent left, and always orders sets alike."""
    return f"cd / && PYTHONHASHSEED=0 python3 -S -W ignore -c {join([_program(), *arguments])}"


@cache
def _program() -> str:
    return Path(__file__).with_name("inside.py").read_text("utf-8")


@dataclass(frozen=True)
class Workspace:
    contents: Contents
    sandboxes: Sandboxes

    @property
    def path(self) -> str:
        """The path of the database or the folder inside a sandbox."""
        return f"{WORKDIR}/{DATABASE}" if self.contents.is_database else WORKDIR

    @asynccontextmanager
    async def open_copy(self) -> AsyncIterator[Sandbox]:
        """Open a sandbox with a fresh copy of the workspace."""
        async with self.sandboxes.open() as sandbox:
            result = await sandbox.run(f"cp -R {ORIGINAL}/. .", timeout=COPY_SECONDS)
            if result.exit_code:
                raise EpisodeFailure("sandbox", f"the files could not be copied: {result.output}")
            yield sandbox

    async def verify(self, sandbox: Sandbox, verifier: str, answer: str) -> VerifierResult:
        """End the agent's processes, and run a verifier on what they left."""
        if hasattr(sandbox, "quiesce"):
            await sandbox.quiesce()
        command = inside_command("verify", self.path, verifier, answer[-MAX_ANSWER:])
        result = await sandbox.run(command, timeout=COMMAND_SECONDS)
        if result.timed_out:
            return VerifierResult(None, f"it took over {COMMAND_SECONDS:g} s")
        last_line = result.output.rstrip().rpartition("\n")[2]
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            score, feedback = json.loads(last_line)
            if score is None or 0 <= score <= 1:
                return VerifierResult(
                    None if score is None else float(score), feedback.encode(errors="replace").decode()
                )
        return VerifierResult(
            None, f"it ended with code {result.exit_code} and no score: {result.output[-200:].strip()}"
        )

    async def verify_untouched(self, verifier: str, answer: str = "") -> VerifierResult:
        """Run a verifier on a fresh copy, in which no work has been done."""
        async with self.open_copy() as sandbox:
            return await self.verify(sandbox, verifier, answer)
