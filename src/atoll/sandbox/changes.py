"""The files in which a sandbox differs from its image, kept on the host so that another sandbox can be given them."""

import copy
import os
import posixpath
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import IO, Literal

# A folder that was "replaced" holds nothing of what the image has in it.
Kind = Literal["added", "changed", "replaced", "deleted"]
CHUNK = 2**20


class TooLarge(Exception):
    """The changes are over their limit."""


@dataclass(frozen=True)
class Change:
    kind: Kind
    header: tarfile.TarInfo | None = None  # a deleted path has none
    offset: int = 0  # where a file's content is in the store; hard links to one file share it

    @property
    def is_folder(self) -> bool:
        return self.header is not None and self.header.isdir()

    @property
    def is_link(self) -> bool:
        return self.header is not None and self.header.issym()


class Changes:
    """The changes by absolute path. Close it to free the temporary file that holds their content."""

    def __init__(self, limit: int) -> None:
        self.paths: dict[str, Change] = {}
        self.limit = limit
        self._store = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self._store.close()

    def read_archive(self, file: IO[bytes], folder: str, kind_of: Callable[[str], Kind | None]) -> None:
        """Add each member of a tar archive for which `kind_of` returns a kind. Their names are relative to `folder`."""
        file.seek(0)
        stored: dict[str, tuple[int, int]] = {}  # the offset and size of each file's content
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                path = posixpath.normpath(posixpath.join(folder, member.name))
                kind = kind_of(path)
                if kind is None:
                    continue
                header = copy.copy(member)
                offset = 0
                if member.isfile() or member.islnk():
                    original = member.linkname if member.islnk() else member.name
                    if original not in stored:
                        stored[original] = self._store_content(archive.extractfile(member))
                    offset, header.size = stored[original]
                    header.type = tarfile.REGTYPE
                    header.linkname = ""
                self.add(path, kind, header, offset)

    def add(self, path: str, kind: Kind, header: tarfile.TarInfo | None = None, offset: int = 0) -> None:
        if header:
            header.name = path.lstrip("/")
            header.uname = header.gname = ""
            # The other extended headers would override the name and the size.
            header.pax_headers = {key: value for key, value in header.pax_headers.items() if ".xattr." in key}
        self.paths[path] = Change(kind, header, offset)

    def text(self, path: str) -> str:
        """Return the first megabyte of a file, or an empty string for anything that is not a file."""
        return self._first_bytes(path, CHUNK).decode(errors="replace")

    def has_content(self, path: str, data: bytes) -> bool:
        return self._first_bytes(path, len(data) + 1) == data

    def _first_bytes(self, path: str, size: int) -> bytes:
        change = self.paths[path]
        size = min(change.header.size, size) if change.header and change.header.isfile() else 0
        return os.pread(self._store.fileno(), size, change.offset)

    def archive(self, paths: Collection[str]) -> Iterator[bytes]:
        """Yield a tar archive, in pieces, of those of `paths` that were not deleted."""
        first_name: dict[int, str] = {}
        for path in sorted(paths):
            change = self.paths[path]
            if change.header is None:
                continue
            header = copy.copy(change.header)
            if header.isfile() and first_name.setdefault(change.offset, header.name) != header.name:
                header.type = tarfile.LNKTYPE  # it is a hard link to an earlier member
                header.linkname = first_name[change.offset]
                header.size = 0
            yield header.tobuf(tarfile.PAX_FORMAT)
            for start in range(0, header.size, CHUNK):
                yield os.pread(self._store.fileno(), min(CHUNK, header.size - start), change.offset + start)
            yield bytes(-header.size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)

    def require_room(self, size: int) -> None:
        if self._store.tell() + size > self.limit:
            raise TooLarge(f"the agent's files take more than {self.limit >> 20:,} MB")

    def _store_content(self, content: IO[bytes] | None) -> tuple[int, int]:
        """Copy a file's content into the store. Return its offset and size."""
        assert content
        self.require_room(content.seek(0, os.SEEK_END))
        content.seek(0)
        self._store.write(b"\0")  # so that even an empty file has an offset of its own
        offset = self._store.tell()
        shutil.copyfileobj(content, self._store, CHUNK)
        self._store.flush()
        return offset, self._store.tell() - offset


def parents(path: str) -> Iterator[str]:
    """Yield the folders that hold an absolute path, nearest first, without the root."""
    folder = posixpath.dirname(path)
    while folder.strip("/"):
        yield folder
        folder = posixpath.dirname(folder)


def is_within(path: str, folders: Collection[str]) -> bool:
    return path in folders or any(parent in folders for parent in parents(path))


def is_bytecode(path: str) -> bool:
    """Return whether this is a library's cached bytecode, which Python writes as it runs and can do without."""
    return "/lib/python" in path and "/__pycache__/" in f"{path}/"
