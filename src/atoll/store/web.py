"""Download one small file over HTTP."""

import ipaddress
import socket
import time

import httpx

from atoll.core.downloads import TooLarge, limited

SECONDS = 30
REDIRECTS = 5
_GLOBAL_V6 = ipaddress.ip_network("2000::/3")


def download(url: str, limit: int, trusted: bool) -> bytes:
    """Return at most `limit` bytes, or raise `ValueError`. A URL that is not `trusted` must be on a public address."""
    deadline = time.monotonic() + SECONDS
    try:
        target = httpx.URL(url)
        for _ in range(REDIRECTS + 1):
            if target.scheme not in ("http", "https") or not target.host:
                raise ValueError("it is not an http or https URL")
            # Each hop has its own client, since a connection to a pinned address was made for one host's certificate.
            with httpx.Client(timeout=SECONDS, trust_env=trusted) as client:
                response = client.send(_request(client, target, trusted), stream=True)
                if not response.has_redirect_location:
                    return _body(response, limit, deadline)
                target = target.join(response.headers["location"])
    except TooLarge:
        raise ValueError(f"it is over {limit >> 20} MB") from None
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        raise ValueError(f"it cannot be fetched: {str(error) or type(error).__name__}") from None
    raise ValueError(f"it redirects more than {REDIRECTS} times")


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    # Mapped, translated and tunnelled forms can stand for any IPv4 address.
    if address.version == 6 and (address not in _GLOBAL_V6 or address.sixtofour or address.teredo):
        return False
    return address.is_global and not address.is_multicast


def _request(client: httpx.Client, url: httpx.URL, trusted: bool) -> httpx.Request:
    headers = {"host": url.netloc.decode(), "accept-encoding": "identity", "user-agent": "atoll"}
    if trusted:
        return client.build_request("GET", url, headers=headers)
    host = url.raw_host.decode()
    addresses = [str(address[0]) for *_, address in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    if not all(is_public(address) for address in addresses):
        raise ValueError("it leads to an address that is not public")
    # The request goes to the address that was checked, since a second look-up could give another.
    pinned = url.copy_with(host=addresses[0])
    return client.build_request("GET", pinned, headers=headers, extensions={"sni_hostname": host})


def _body(response: httpx.Response, limit: int, deadline: float) -> bytes:
    if response.status_code != 200:
        raise ValueError(f"its server answers {response.status_code}")
    data = bytearray()
    for chunk in limited(response.iter_raw(), limit):
        data += chunk
        if time.monotonic() > deadline:
            raise ValueError(f"it takes over {SECONDS} s to fetch")
    return bytes(data)
