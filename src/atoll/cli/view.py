"""`atoll view` starts the viewer's web server."""

from pathlib import Path

from atoll.core.errors import UserError
from atoll.core.settings import is_url


def view(folder: str | None = None, /, *, port: int = 0, host: str = "127.0.0.1") -> None:
    """Serve a web page over runs, live while they train: verdicts, curves, episodes and transcripts.

    Args:
        folder: A run folder, or a folder of them. By default runs/, or else the working folder.
        port: The port to listen on, or 0 for a free one.
        host: The address to listen on. With any address other than loopback, the page's URL includes a random key.
    """
    from atoll.viewer.server import serve

    if folder and is_url(folder):
        raise UserError(f"the viewer reads folders on this machine. For a URL, use: atoll report {folder} --html")
    if not folder:
        folder = "runs" if Path("runs").is_dir() else "."
    root = Path(folder)
    serve(root, host, port, lambda url: print(f"Viewing {root} at {url} (Ctrl-C stops)", flush=True))
