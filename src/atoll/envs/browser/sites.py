"""The sites that an episode can visit: one at a URL, or a folder of pages, which needs no server or port."""

import mimetypes
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urljoin, urlsplit

from atoll.core.environment import Grade

if TYPE_CHECKING:
    from playwright.async_api import Route

LOCAL = "http://site.localhost/"  # the address of a site whose requests atoll answers itself
MAX_FILE_BYTES = 50 << 20
_PORTS = {"http": 80, "https": 443}


def origin(url: str) -> str | None:
    """Return a URL's `scheme://host:port`, or None if it is no web address or a browser might read it otherwise."""
    if not re.match(r"(?i)https?://([a-z0-9_][a-z0-9_.-]*|\[[0-9a-f:]+\])(:\d{1,5})?([/?#]|\Z)", url):
        return None
    try:
        parts = urlsplit(url)
        host = f"[{parts.hostname}]" if "[" in parts.netloc else parts.hostname
        return f"{parts.scheme}://{host}:{parts.port or _PORTS[parts.scheme]}"
    except ValueError:
        return None


class Site:
    """A site at a URL, which the browser reaches over the network. Subclasses answer its requests themselves."""

    def __init__(self, url: str, allow: list[str]) -> None:
        self.url = url
        origins = [origin(address) for address in [url, *allow]]
        self.origins = [valid for valid in origins if valid]
        self.network_origins = [remote for remote in self.origins if remote != origin(LOCAL)]

    @property
    def has_ended_episode(self) -> bool:
        """True once the site itself has ended the episode."""
        return False

    def grade(self) -> Grade | None:
        """Grade the episode, or return None to leave that to the task's check or the user's verifier."""
        return None

    def allows(self, url: str) -> bool:
        return origin(url.removeprefix("blob:")) in self.origins

    def start_url(self, start: object) -> str:
        """Return the URL at which a task with this `start` opens. Raise `ValueError` if it is not on the site."""
        if isinstance(start, str):
            url = urljoin(self.url, start.strip().replace("\\", "/"))
            if self.allows(url):
                return url
        raise ValueError(f"`start` must be a path on the site, such as 'cart.html', not {start!r:.200}")

    async def serve(self, route: "Route") -> None:
        """Answer a request that the site allows."""
        await route.continue_()


class FolderSite(Site):
    def __init__(self, path: str, allow: list[str]) -> None:
        super().__init__(LOCAL, allow)
        self.root = Path(path).resolve()

    def start_url(self, start: object) -> str:
        url = super().start_url(start)
        if origin(url) == origin(LOCAL) and not self.file(url):
            raise ValueError(f"{self.root} has no page {start or 'index.html'!r}: set `start` to one that it has")
        return url

    def file(self, url: str) -> Path | None:
        """Return the file for a URL. It is never a hidden one, such as `.env`, nor one outside the folder."""
        try:
            path = self.root / unquote(urlsplit(url).path).lstrip("/")
            if path.is_dir():
                path /= "index.html"
            path = path.resolve()
            # `relative_to` raises if a link or `..` has led out of the folder.
            hidden = any(part.startswith(".") for part in path.relative_to(self.root).parts)
            return path if not hidden and path.is_file() and path.stat().st_size <= MAX_FILE_BYTES else None
        except (OSError, ValueError, RuntimeError):
            return None

    async def serve(self, route: "Route") -> None:
        url = route.request.url
        if origin(url) != origin(LOCAL):
            await route.continue_()
            return
        file = self.file(url)
        if not file:
            await route.fulfill(status=404, content_type="text/plain", body="Not found")
        elif file.name == "index.html" and not unquote(urlsplit(url).path).endswith(("/", file.name)):
            # A folder's URL must end in a slash for relative links to work. A real redirect would go to the network.
            await route.fulfill(content_type="text/html", body="<script>location.pathname += '/'</script>")
        else:
            body = file.read_bytes()
            await route.fulfill(content_type=_content_type(file, body), body=body)


def _content_type(file: Path, body: bytes) -> str:
    content_type = mimetypes.guess_type(file)[0] or "application/octet-stream"
    with suppress(UnicodeDecodeError):  # A page in another encoding must name it itself.
        if content_type.startswith("text/") and body.decode():
            return f"{content_type}; charset=utf-8"
    return content_type
