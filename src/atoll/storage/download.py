"""A local copy of what a URL names."""

import hashlib
import posixpath
import secrets
import shutil
from pathlib import Path

from filelock import FileLock

from atoll.core.errors import UserError
from atoll.core.settings import is_url
from atoll.storage.store import DRAFT, Store, cache

# What the drivers call a file's version.
STAMPS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "Last-Modified", "created")


def local(location: str) -> Path:
    """A path as it is. A URL's file or folder is downloaded whole, and again only once it has changed."""
    if not is_url(location):
        return Path(location)
    store, home = Store(location), cache("downloads", location)
    versions = _versions(store)
    # Where the server tells no version, no copy can be trusted.
    told = secrets.token_hex() if None in versions.values() else repr(versions)
    name = Path(posixpath.basename(store.url).replace("..", "_") or "download")
    copy, draft = home / hashlib.sha256(told.encode()).hexdigest()[:16], home / DRAFT
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / ".lock"):
        if not copy.exists():
            shutil.rmtree(draft, ignore_errors=True)
            for file in versions:
                store.get(file, draft / name / file)
            if _versions(store) != versions:
                raise UserError(f"{location} changed while it was being downloaded: try again")
            draft.rename(copy)
    return copy / name


def _versions(store: Store) -> dict[str, str | None]:
    if not (info := store.info("")) or not (files := {"": info} if info["type"] == "file" else store.files()):
        raise UserError(f"{store.url}: no such file or folder")
    if "events.jsonl" in files and "recipe.toml" in files:
        raise UserError(f"{store.url} is a whole run; did you mean {store.url}/model?")
    return {
        name: next((f"{info['size']} {info[key]}" for key in STAMPS if info.get(key)), None)
        for name, info in files.items()
    }
