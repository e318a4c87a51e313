"""The one Chromium that a run's episodes share. It is started again if it dies or hangs."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, Self

import psutil
from playwright.async_api import Browser, BrowserContext, Error, Playwright, async_playwright

from atoll.core.clock import time_limit
from atoll.core.errors import EpisodeFailure, UserError

START_SECONDS = 120
CLOSE_SECONDS = 20
# The headless shell comes first: it builds no toolbar for each context, and so is much lighter. If none of these is
# installed, Playwright looks for its own.
PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser")
FLAGS = (
    # WebRTC's UDP would go round the proxy. The full browser reads the first, and the headless shell the other.
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--disable-smooth-scrolling",
    "--disable-gpu",  # The GPU is for the model.
)
INSTALL = (
    "Run `apt-get install chromium-headless-shell fonts-dejavu-core`, or `playwright install --with-deps chromium`"
)


class Chromium:
    """Runs the browser, and gives each episode a context that can reach only the origins of its site.

    All other traffic goes to a proxy that closes every connection. Chromium's network service applies that rule, so it
    holds even for what Playwright's routes never see: redirects, workers and websockets.
    """

    description: str  # the program and its version, for `atoll doctor`

    async def __aenter__(self) -> Self:
        self._blocking_proxy = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0)
        self._start_lock = asyncio.Lock()
        self._cleanup = AsyncExitStack()
        # An episode's time limits run only while it has a slot, so that a busy browser is not taken for a hung one.
        self.slots = asyncio.Semaphore(max(4, 2 * (os.cpu_count() or 1)))
        try:
            await self._start()
        except BaseException as error:
            await self.__aexit__()
            if isinstance(error, EpisodeFailure):
                raise UserError(error.detail) from None
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._blocking_proxy.close()
        await self._cleanup.aclose()

    @asynccontextmanager
    async def context(self, origins: list[str], width: int, height: int) -> AsyncIterator[BrowserContext]:
        async with self._start_lock:
            if not await self._is_responsive():
                await self._cleanup.aclose()
                await self._start()
            async with time_limit(START_SECONDS):
                context = await self._browser.new_context(
                    proxy=self._proxy_settings(origins),
                    viewport={"width": width, "height": height},
                    accept_downloads=False,
                    service_workers="block",
                    reduced_motion="reduce",
                    locale="en-US",
                    timezone_id="UTC",
                )
        try:
            context.set_default_timeout(0)  # The callers set their own time limits.
            yield context
        finally:
            await _succeeds(context.close())

    def _proxy_settings(self, origins: list[str]) -> Any:
        direct = [scheme + origin.removeprefix("http") for origin in origins for scheme in ("http", "ws")]
        port = self._blocking_proxy.sockets[0].getsockname()[1]
        # Without `<-loopback>`, every port of this machine would bypass the proxy.
        return {"server": f"http://127.0.0.1:{port}", "bypass": ",".join(["<-loopback>", *direct])}

    async def _is_responsive(self) -> bool:
        if not (self._browser.is_connected() and self.process.is_running()):
            return False
        return await _succeeds(self._control.send("Browser.getVersion"), START_SECONDS)

    async def _start(self) -> None:
        stack = self._cleanup
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="atoll-", ignore_cleanup_errors=True))
        try:
            async with time_limit(START_SECONDS):
                playwright = await async_playwright().start()
                stack.push_async_callback(lambda: _succeeds(playwright.stop()))
                self._browser = await self._launch(playwright, home)
                self._control = await self._browser.new_browser_cdp_session()
                reply = await self._control.send("SystemInfo.getProcessInfo")
                pid = next(process["id"] for process in reply["processInfo"] if process["type"] == "browser")
                self.process = psutil.Process(pid)
                stack.push_async_callback(self._kill)
        except (Error, TimeoutError) as error:
            raise EpisodeFailure("environment", f"Chromium did not start ({cause(error)}). {INSTALL}") from None

    async def _launch(self, playwright: Playwright, home: str) -> Browser:
        paths = (shutil.which(name) for name in PROGRAMS)
        program = next((path for path in paths if path), None)
        options: dict[str, Any] = {
            "executable_path": program,
            "args": FLAGS,
            "proxy": self._proxy_settings([]),
            "env": {"PATH": os.environ.get("PATH", os.defpath), "HOME": home, "TMPDIR": home},
            "handle_sigint": False,
        }
        try:
            browser = await playwright.chromium.launch(chromium_sandbox=True, **options)
            sandbox = "on"
        except Error:  # Chromium's sandbox does not work as root, or without user namespaces.
            browser = await playwright.chromium.launch(chromium_sandbox=False, **options)
            sandbox = "off"
        self.description = f"{program or 'Chromium from Playwright'} {browser.version}, with its own sandbox {sandbox}"
        return browser

    async def _kill(self) -> None:
        """Kill the browser outright. Its profile has nothing worth saving, and a hung one would not exit if asked."""
        with suppress(psutil.Error):
            for process in [self.process, *self.process.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.kill()


async def _succeeds(call: Awaitable[object], seconds: float = CLOSE_SECONDS) -> bool:
    try:
        await asyncio.wait_for(call, seconds)
    except Exception:  # When its driver is gone, Playwright raises a bare `Exception`.
        return False
    return True


def cause(error: BaseException) -> str:
    """Return an error's first line, without the log that Playwright appends. A timeout has no text of its own."""
    lines = str(error).splitlines()
    return lines[0][:500] if lines else "it did not answer in time"
