"""The files under a URL. Each write is whole or absent, and an outage is never taken for a missing file."""

import hashlib
import os
import posixpath
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from atoll.core.errors import UserError, describe
from atoll.core.extras import require
from atoll.core.settings import refuse_credentials

DRAFT = ".partial"
# For each driver: its schemes, and the environment variables that it reads.
DRIVERS = {
    "s3fs": ("s3|s3a", r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION|ENDPOINT_URL(_S3)?)"),
    "gcsfs": ("gs|gcs", "GCSFS_DEFAULT_PROJECT"),
    "adlfs": ("az|abfs|abfss", r"AZURE_STORAGE_\w+"),
    "aiohttp": ("http|https", ""),
    "huggingface_hub": ("hf", "HF_TOKEN"),
}


class StorageError(UserError):
    """The storage did not answer, or refused."""


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "atoll").absolute()


def cache(kind: str, url: str) -> Path:
    """This machine's place for what belongs to a URL."""
    return cache_home() / kind / hashlib.sha256(url.rstrip("/").encode()).hexdigest()[:16]


def driver(url: str) -> str | None:
    """The package that reads such a URL."""
    return next((name for name, (schemes, _) in DRIVERS.items() if re.match(f"({schemes})://", url)), None)


def credentials(url: str) -> list[str]:
    """The variables of this environment that another machine needs to reach the URL."""
    schemes, names = DRIVERS.get(driver(url) or "", (re.escape(url.split(":")[0]), ""))
    return sorted(name for name in os.environ if re.fullmatch(rf"{names}|FSSPEC_({schemes.upper()})(_\w+)?", name))


class Store:
    """Names are relative to the URL, and "" is the URL itself. Every method raises `StorageError`."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = refuse_credentials(url).rstrip("/")
        if driver(url) == "s3fs":
            require("s3fs", "s3", self.url)
        with self._asking():
            try:
                self.fs, self.root = fsspec.url_to_fs(url, skip_instance_cache=True)
            except ImportError as error:
                hint = f"pip install {driver(url)}" if driver(url) else error
                raise UserError(f"{url} needs a driver: {hint}") from None
        self.fs.dircache.use_listings_cache = False  # other machines write here too

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # each driver has errors of its own
            raise StorageError(f"{self.url}: {describe(error):.300}") from error

    def _path(self, name: str) -> str:
        return posixpath.join(self.root, name) if name else self.root

    def info(self, name: str) -> dict[str, Any] | None:
        with self._asking(), suppress(FileNotFoundError):
            return self.fs.info(self._path(name))
        return None

    def read(self, name: str, start: int | None = None) -> bytes | None:
        with self._asking(), suppress(FileNotFoundError):
            return self.fs.cat_file(self._path(name), start=start)
        return None

    def files(self, folder: str = "") -> dict[str, dict[str, Any]]:
        """Every file under the folder, by its name there."""
        top = self._path(folder).rstrip("/") + "/"
        with self._asking():
            found = self.fs.find(top, detail=True)
        names = {path.removeprefix(top): info for path, info in found.items() if path.startswith(top)}
        if odd := [name for name in names if name.startswith("/") or ".." in name.split("/")]:
            raise UserError(f"{self.url} holds {odd[0]!r}, which is not a file's name within a folder")
        return {name: info for name, info in sorted(names.items()) if name and not name.endswith("/")}

    def is_empty(self, *but: str) -> bool:
        """`but` for those folders. Stops at the first file, since the URL may be a whole bucket."""
        with self._asking(), suppress(FileNotFoundError):
            if self.fs.info(self.root)["type"] == "file":
                return False
            for depth, (_, folders, names) in enumerate(self.fs.walk(self.root, on_error="raise")):
                if any(name and not name.endswith(DRAFT) for name in names):
                    return False
                folders[:] = [name for name in folders if depth or name not in but]
        return True

    def get(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._asking():
            self.fs.get_file(self._path(name), str(target))

    def put(self, name: str, content: bytes | Path) -> None:
        send: Callable[[str], None] = (
            (lambda path: self.fs.pipe_file(path, content))
            if isinstance(content, bytes)
            else (lambda path: self.fs.put_file(str(content), path))
        )
        path = self._path(name)
        with self._asking():
            if self.fs.async_impl:  # an object store: it has no folders, and shows an object only once it is whole
                return send(path)
            self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
            draft = f"{path}.{secrets.token_hex(4)}{DRAFT}"
            try:
                send(draft)
                self.fs.mv(draft, path)
            except Exception:
                with suppress(Exception):  # or each new try would leave one more
                    self.fs.rm_file(draft)
                raise

    def remove(self, name: str) -> None:
        with self._asking(), suppress(FileNotFoundError):
            self.fs.rm_file(self._path(name))
