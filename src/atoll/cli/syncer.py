"""`atoll syncer` runs the server through which islands average their weight changes, and sends it commands."""

import json
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from atoll.cli.shared import interrupt_on_sigterm
from atoll.core.errors import RunError, UserError

app = App(name="syncer", help="Serve the outer optimizer of islands.")


@app.default
def serve(
    recipe: str,
    /,
    *overrides: str,
    host: str = "127.0.0.1",
    port: int = 7600,
    folder: Path | None = None,
    cert: Path | None = None,
    key: Path | None = None,
    fd: Annotated[int | None, Parameter(show=False)] = None,
) -> None:
    """Serve the outer optimizer until every island has the final weights. Run the same command again to resume.

    Args:
        recipe: The islands' recipe. Neither its model nor its tasks are read.
        overrides: key=value with a dotted key, such as islands.quorum=3.
        host: The address to listen on.
        port: The port to listen on, or 0 for a free one.
        folder: Where the rounds are stored. By default, runs/NAME-syncer, where NAME is that of the recipe's `out`.
        cert: A PEM certificate chain, to serve TLS with.
        key: The certificate's private key, if it is in a separate file.
        fd: The file descriptor of a socket that is already listening.
    """
    import socket

    from atoll.config.load import load
    from atoll.config.overrides import parse_overrides
    from atoll.islands.serve import certificate, serving
    from atoll.islands.settings import shared_secret

    loaded = load(recipe, parse_overrides(overrides))
    if not loaded.islands:
        raise UserError(f"{recipe} has no [islands]: add islands.count=2")
    if key and not cert:
        raise UserError("--key has no effect without --cert")
    secret = shared_secret()
    tls = certificate(cert, key) if cert else None
    is_ipv6 = ":" in host
    try:
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        listener = socket.socket(fileno=fd) if fd else socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}, port {port}: {error}") from None
    scheme = "https" if tls else "http"
    url_host = f"[{host}]" if is_ipv6 else host
    url = f"{scheme}://{url_host}:{listener.getsockname()[1]}"
    folder = folder or Path("runs", f"{Path(loaded.out).name}-syncer")
    interrupt_on_sigterm()
    with listener, serving(listener, folder, loaded.islands, secret, _print_line, tls) as syncer:
        _print_line(f"Serving {loaded.islands.count} islands at {url}, with rounds in {folder}")
        while not syncer.done:
            syncer.work()


@app.command
def status(url: str, /) -> None:
    """Print the rounds so far, and which islands are live, hung or finished, as JSON.

    Args:
        url: The syncer's URL.
    """
    _call_syncer(url, "status")


@app.command
def stop(url: str, /) -> None:
    """Tell the islands to finish their step, exchange their last changes, and end with the same weights.

    Args:
        url: The syncer's URL.
    """
    _call_syncer(url, "stop")


def _call_syncer(url: str, verb: str) -> None:
    from atoll.islands.settings import URL, shared_secret
    from atoll.islands.wire import Client, Unreachable

    if not URL.fullmatch(url):
        raise UserError(f"{url!r} is not a syncer's URL, such as http://host:7600")
    try:
        _print_line(json.dumps(Client(url, shared_secret()).call({"verb": verb})[0]))
    except Unreachable as error:
        raise RunError(f"the syncer at {url} gave no answer: {error}") from None


def _print_line(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # in one write, since several threads print
