"""A session with the Tinker service, in which no wait is endless and no error shows the API key."""

import concurrent.futures
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import tinker

from atoll.config.tinker import KEY, address, doctor, why_unreachable
from atoll.core.downloads import TooLarge, limited
from atoll.core.errors import RunError, UserError, describe

POLL = 10.0  # seconds between health checks while a request is awaited
OUTAGE = 300.0  # seconds of silence that end the run
LONGEST = 7200.0  # seconds that one request may queue and run
MAX_FILE_BYTES = 64 * 2**30


def describe_without_key(error: BaseException) -> str:
    """Describe an error, with the name of the key's variable in place of the key."""
    return describe(error).replace(os.environ[KEY], f"${KEY}")


@contextmanager
def doing(what: str) -> Iterator[None]:
    """Turn an error of the SDK into a `RunError` that says what Tinker failed to do."""
    try:
        yield
    except (RunError, UserError):
        raise
    except Exception as error:
        raise RunError(f"Tinker failed to {what}: {describe_without_key(error)}") from None


class Service:
    """The clients of Tinker's SDK. Every method blocks."""

    def __init__(self, url: str | None, model: str, context: int) -> None:
        os.environ.setdefault("TINKER_TELEMETRY", "0")
        self.url = address(url)
        self._closed = False
        self._silent_since: float | None = None
        ready = doctor(self.url)[0]
        if not ready.ok:
            raise UserError(f"tinker: {ready.detail}")
        try:
            self.rest = tinker.RestClient(base_url=self.url, api_key=os.environ[KEY])
            capabilities = self.wait(self.rest.get_server_capabilities())
            offered = {entry.model_name: entry for entry in capabilities.supported_models}
        except (tinker.TinkerError, ValueError) as error:
            raise UserError(
                f"Tinker at {self.url} refused the connection; check {KEY}: {describe_without_key(error)}"
            ) from None
        # A flag that the service leaves out is None, which does not rule the model out.
        usable = [name for name, entry in offered.items() if name and False not in (entry.trainable, entry.sampleable)]
        if model not in usable:
            raise UserError(f"model.name: Tinker does not offer {model}, but {', '.join(sorted(usable))}")
        limit = offered[model].max_context_length
        if limit and context > limit:
            raise UserError(f"Tinker gives {model} a context of {limit} tokens: set sampling.context to that or less")
        self.client = tinker.ServiceClient(base_url=self.url, api_key=os.environ[KEY])

    def wait(self, call: Any) -> Any:
        """Return the result of one of the SDK's futures. Left alone, the SDK would ask a dead service for ever."""
        future = call.future()
        started = time.monotonic()
        try:
            while not concurrent.futures.wait([future], POLL).done:
                if self._closed or time.monotonic() - started > LONGEST:
                    raise RunError(f"Tinker gave no result in {time.monotonic() - started:.0f} s")
                self.check()
            return future.result()
        finally:
            future.cancel()

    def check(self) -> None:
        """Raise `RunError` once the service has been silent for too long."""
        cause = why_unreachable(self.url)
        if not cause:
            self._silent_since = None
            return
        now = time.monotonic()
        since = self._silent_since or now
        self._silent_since = since
        if now - since >= OUTAGE:
            raise RunError(f"Tinker at {cause}. Once it is back, the same command resumes from the last checkpoint")

    def download(self, path: str, names: tuple[str, ...], folder: Path) -> None:
        """Download only the files in `names` from an export. Their addresses are signed, so errors omit them."""
        urls = self.wait(self.rest.get_external_weights_urls(path)).urls
        for name in names:
            if name not in urls:
                raise RunError(f"Tinker's export {path} has no {name}, only {', '.join(urls)}")
            with httpx.stream("GET", urls[name], timeout=60, follow_redirects=True) as response:
                if response.status_code != 200:
                    raise RunError(f"the download of {name} from Tinker gave status {response.status_code}")
                try:
                    with (folder / name).open("wb") as file:
                        file.writelines(limited(response.iter_bytes(), MAX_FILE_BYTES))
                except TooLarge:
                    raise RunError(f"Tinker's {name} is over the limit of {MAX_FILE_BYTES} bytes") from None

    def close(self, failed: bool) -> None:
        self._closed = True
        with suppress(Exception):  # a session also ends when its heartbeat does
            self.wait(self.client.close("errored" if failed else "success"))
