"""Read and write the files under a URL, through fsspec.

Each write is atomic, and an outage is never mistaken for a missing file.
"""

import hashlib
import os
import posixpath
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from atoll.core.errors import UserError, describe
from atoll.core.extras import require
from atoll.core.settings import refuse_credentials

DRAFT = ".partial"
# Each driver's package has two regular expressions: its URL schemes, and the environment variables that it reads.
DRIVERS = {
    "s3fs": ("s3|s3a", r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION|ENDPOINT_URL(_S3)?)"),
    "gcsfs": ("gs|gcs", "GCSFS_DEFAULT_PROJECT"),
    "adlfs": ("az|abfs|abfss", r"AZURE_STORAGE_\w+"),
    "aiohttp": ("http|https", ""),
    "huggingface_hub": ("hf", "HF_TOKEN"),
}


class StorageError(UserError):
    """The storage did not answer, or refused the request."""


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "atoll").absolute()


def cache(kind: str, url: str) -> Path:
    """Return the folder in this machine's cache for one kind of data about a URL."""
    return cache_home() / kind / hashlib.sha256(url.rstrip("/").encode()).hexdigest()[:16]


def driver(url: str) -> str | None:
    """Return the name of the package that reads this kind of URL, if atoll knows it."""
    return next((name for name, (schemes, _) in DRIVERS.items() if re.match(f"({schemes})://", url)), None)


def credentials(url: str) -> list[str]:
    """Return the names of the environment variables set here that another machine needs to reach the URL."""
    schemes, names = DRIVERS.get(driver(url) or "", (re.escape(url.split(":")[0]), ""))
    pattern = rf"{names}|FSSPEC_({schemes.upper()})(_\w+)?"
    return sorted(name for name in os.environ if re.fullmatch(pattern, name))


class Store:
    """The files under a URL. Names are relative to it, and "" is the URL itself. Methods may raise `StorageError`."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = refuse_credentials(url).rstrip("/")
        if driver(url) == "s3fs":
            require("s3fs", "s3", self.url)
        with self._storage_errors():
            try:
                self.fs, self.root = fsspec.url_to_fs(url, skip_instance_cache=True)
            except ImportError as error:
                hint = f"pip install {driver(url)}" if driver(url) else error
                raise UserError(f"{url} needs a driver: {hint}") from None
        self.fs.dircache.use_listings_cache = False  # other machines write here too

    @contextmanager
    def _storage_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # each driver has errors of its own
            raise StorageError(f"{self.url}: {describe(error):.300}") from error

    def _path(self, name: str) -> str:
        return posixpath.join(self.root, name) if name else self.root

    def info(self, name: str) -> dict[str, Any] | None:
        with self._storage_errors(), suppress(FileNotFoundError):
            return self.fs.info(self._path(name))
        return None

    def read(self, name: str, start: int | None = None) -> bytes | None:
        with self._storage_errors(), suppress(FileNotFoundError):
            return self.fs.cat_file(self._path(name), start=start)
        return None

    def files(self, folder: str = "") -> dict[str, dict[str, Any]]:
        """Return fsspec's information on every file under the folder, by its name relative to the folder."""
        top = self._path(folder).rstrip("/") + "/"
        with self._storage_errors():
            found = self.fs.find(top, detail=True)
        names = {path.removeprefix(top): info for path, info in found.items() if path.startswith(top)}
        if escaping := [name for name in names if name.startswith("/") or ".." in name.split("/")]:
            raise UserError(f"{self.url} holds {escaping[0]!r}, which is not a file's name within a folder")
        return {name: info for name, info in sorted(names.items()) if name and not name.endswith("/")}

    def is_empty(self, *ignored_folders: str) -> bool:
        """Return whether the URL has no files. This stops at the first one, since the URL may be a whole bucket."""
        with self._storage_errors(), suppress(FileNotFoundError):
            if self.fs.info(self.root)["type"] == "file":
                return False
            for depth, (_, folders, names) in enumerate(self.fs.walk(self.root, on_error="raise")):
                if any(name and not name.endswith(DRAFT) for name in names):
                    return False
                folders[:] = [name for name in folders if depth or name not in ignored_folders]
        return True

    def get(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._storage_errors():
            self.fs.get_file(self._path(name), str(target))

    def put(self, name: str, content: bytes | Path) -> None:
        path = self._path(name)
        with self._storage_errors():
            if self.fs.async_impl:  # an object store: it has no folders, and shows an object only once it is whole
                self._send(content, path)
                return
            self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
            draft = f"{path}.{secrets.token_hex(4)}{DRAFT}"
            try:
                self._send(content, draft)
                self.fs.mv(draft, path)
            except Exception:
                with suppress(Exception):  # otherwise every retry would leave another draft behind
                    self.fs.rm_file(draft)
                raise

    def _send(self, content: bytes | Path, path: str) -> None:
        if isinstance(content, bytes):
            self.fs.pipe_file(path, content)
        else:
            self.fs.put_file(str(content), path)

    def remove(self, name: str) -> None:
        with self._storage_errors(), suppress(FileNotFoundError):
            self.fs.rm_file(self._path(name))
