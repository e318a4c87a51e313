"""The three kinds of site: one at a URL, a folder of pages, and the shop. The last two need no server or port."""

import mimetypes
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urljoin, urlsplit

from atoll.recipes.shop.html import Storefront

if TYPE_CHECKING:
    from playwright.async_api import Route

LOCAL = "http://site.localhost/"
MAX_FILE_BYTES = 50 << 20
_PORTS = {"http": 80, "https": 443}


def origin(url: str) -> str | None:
    """As `scheme://host:port`, or None unless it is a web address that a browser can only read in one way."""
    if not re.match(r"(?i)https?://([a-z0-9_][a-z0-9_.-]*|\[[0-9a-f:]+\])(:\d{1,5})?([/?#]|\Z)", url):
        return None
    try:
        parts = urlsplit(url)
        host = f"[{parts.hostname}]" if "[" in parts.netloc else parts.hostname
        return f"{parts.scheme}://{host}:{parts.port or _PORTS[parts.scheme]}"
    except ValueError:
        return None


class Site:
    """One at a URL, which the browser reaches by itself."""

    def __init__(self, url: str, allow: list[str]) -> None:
        self.url = url
        self.origins = [each for each in map(origin, [url, *allow]) if each]
        self.direct = [each for each in self.origins if each != origin(LOCAL)]

    @property
    def over(self) -> bool:
        """Whether the site itself has ended the episode."""
        return False

    def holds(self, url: str) -> bool:
        return origin(url.removeprefix("blob:")) in self.origins

    def address(self, start: object) -> str:
        """Where a task with this `start` opens. Raises `ValueError`."""
        if not isinstance(start, str) or not self.holds(url := urljoin(self.url, start.strip().replace("\\", "/"))):
            raise ValueError(f"`start` must be a path on the site, such as 'cart.html', not {start!r:.200}")
        return url

    async def serve(self, route: "Route") -> None:
        await route.continue_()


class Folder(Site):
    def __init__(self, path: str, allow: list[str]) -> None:
        super().__init__(LOCAL, allow)
        self.root = Path(path).resolve()

    def address(self, start: object) -> str:
        url = super().address(start)
        if origin(url) == origin(LOCAL) and not self.file(url):
            raise ValueError(f"{self.root} has no page {start or 'index.html'!r}: set `start` to one that it has")
        return url

    def file(self, url: str) -> Path | None:
        """Never a hidden one, such as `.env`, nor one that a link or `..` finds outside the folder."""
        try:
            path = self.root / unquote(urlsplit(url).path).lstrip("/")
            path = (path / "index.html" if path.is_dir() else path).resolve()
            hidden = any(part.startswith(".") for part in path.relative_to(self.root).parts)
            return path if not hidden and path.is_file() and path.stat().st_size <= MAX_FILE_BYTES else None
        except (OSError, ValueError, RuntimeError):
            return None

    async def serve(self, route: "Route") -> None:
        url = route.request.url
        if origin(url) != origin(LOCAL):
            await route.continue_()
        elif not (file := self.file(url)):
            await route.fulfill(status=404, content_type="text/plain", body="Not found")
        elif file.name == "index.html" and not unquote(urlsplit(url).path).endswith(("/", file.name)):
            # Its relative links need the slash. A real redirect would go to the network.
            await route.fulfill(content_type="text/html", body="<script>location.pathname += '/'</script>")
        else:
            body, kind = file.read_bytes(), mimetypes.guess_type(file)[0] or "application/octet-stream"
            with suppress(UnicodeDecodeError):  # a page in another encoding must name it itself
                kind += "; charset=utf-8" if kind.startswith("text/") and body.decode() else ""
            await route.fulfill(content_type=kind, body=body)


class ShopSite(Site):
    def __init__(self, front: Storefront) -> None:
        super().__init__(LOCAL, [])
        self.front = front

    @property
    def over(self) -> bool:
        return self.front.visit.bought

    def address(self, start: object) -> str:
        return LOCAL  # here `start` names a product, and the visit is already at its page

    async def serve(self, route: "Route") -> None:
        await route.fulfill(content_type="text/html", body=self.front.get(route.request.url))
