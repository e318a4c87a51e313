"""Keep web pages from using a server that trusts whatever reaches it on loopback."""

from collections.abc import Mapping
from urllib.parse import urlsplit

LOOPBACK = ("localhost", "127.0.0.1", "::1")


def is_local(headers: Mapping[str, str], names: tuple[str, ...] = ()) -> bool:
    """Return whether a request names this machine, as loopback or in `names`, and comes from no other site's page.

    A browser lets any page send a request here, and gives that page as `Origin`. A site whose name was made to point
    here may also read the answers, and then `Host` has that name.
    """
    urls = [f"//{headers.get('host', '')}"]
    if origin := headers.get("origin"):
        urls.append(origin)
    return all(_host(url) in (*LOOPBACK, *names) for url in urls)


def _host(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None
