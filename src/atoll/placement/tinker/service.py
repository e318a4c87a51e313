"""A session with the service, in which no wait is endless and no error shows the key."""

import concurrent.futures
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import tinker

from atoll.config.tinker import KEY, address, doctor, silence
from atoll.core.errors import RunError, UserError, describe

# Seconds: between health checks while waiting; of silence that ends the run; that one request may queue and run.
POLL, OUTAGE, LONGEST = 10.0, 300.0, 7200.0
MAX_FILE_BYTES = 64 * 2**30


def told(error: BaseException) -> str:
    return describe(error).replace(os.environ[KEY], f"${KEY}")


@contextmanager
def doing(what: str) -> Iterator[None]:
    try:
        yield
    except (RunError, UserError):
        raise
    except Exception as error:
        raise RunError(f"Tinker failed to {what}: {told(error)}") from None


class Service:
    """Its methods block."""

    def __init__(self, url: str | None, model: str, context: int) -> None:
        os.environ.setdefault("TINKER_TELEMETRY", "0")
        self.url, self._closed = address(url), False
        self._silent_since: float | None = None
        if not (ready := doctor(self.url)[0]).ok:
            raise UserError(f"tinker: {ready.detail}")
        try:
            self.rest = tinker.RestClient(base_url=self.url, api_key=os.environ[KEY])
            offered = {
                each.model_name: each for each in self.wait(self.rest.get_server_capabilities()).supported_models
            }
        except (tinker.TinkerError, ValueError) as error:
            raise UserError(f"Tinker at {self.url} refused the connection; check {KEY}: {told(error)}") from None
        usable = [name for name, each in offered.items() if name and False not in (each.trainable, each.sampleable)]
        if model not in usable:
            raise UserError(f"model.name: Tinker does not offer {model}, but {', '.join(sorted(usable))}")
        if (limit := offered[model].max_context_length) and context > limit:
            raise UserError(f"Tinker gives {model} a context of {limit} tokens: set sampling.context to that or less")
        self.client = tinker.ServiceClient(base_url=self.url, api_key=os.environ[KEY])

    def wait(self, call: Any) -> Any:
        """The result of one of the SDK's futures. Left alone, it would ask a dead service for it for ever."""
        future, started = call.future(), time.monotonic()
        try:
            while not concurrent.futures.wait([future], POLL).done:
                if self._closed or time.monotonic() - started > LONGEST:
                    raise RunError(f"Tinker gave no result in {time.monotonic() - started:.0f} s")
                self.check()
            return future.result()
        finally:
            future.cancel()

    def check(self) -> None:
        """Raises `RunError` once the service has been silent for too long."""
        cause, now = silence(self.url), time.monotonic()
        self._silent_since = since = (self._silent_since or now) if cause else None
        if since and now - since >= OUTAGE:
            raise RunError(f"Tinker at {cause}. Once it is back, the same command resumes from the last checkpoint")

    def download(self, path: str, names: tuple[str, ...], folder: Path) -> None:
        """Only files that we name are written. Their addresses are signed, so they stay out of errors."""
        urls = self.wait(self.rest.get_external_weights_urls(path)).urls
        for name in names:
            if name not in urls:
                raise RunError(f"Tinker's export {path} has no {name}, only {', '.join(urls)}")
            with httpx.stream("GET", urls[name], timeout=60, follow_redirects=True) as response:
                if response.status_code != 200:
                    raise RunError(f"the download of {name} from Tinker gave status {response.status_code}")
                with (folder / name).open("wb") as file:
                    for chunk in response.iter_bytes():
                        if file.tell() + len(chunk) > MAX_FILE_BYTES:
                            raise RunError(f"Tinker's {name} is over the limit of {MAX_FILE_BYTES} bytes")
                        file.write(chunk)

    def close(self, failed: bool) -> None:
        self._closed = True
        with suppress(Exception):  # a session also ends when its heartbeat does
            self.wait(self.client.close("errored" if failed else "success"))
