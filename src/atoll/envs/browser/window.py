"""One episode's browser window. It shows the newest tab, stays on the site, and waits for each page to settle."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Literal

from playwright.async_api import BrowserContext, Dialog, Error, Page, Request, Route

from atoll.core.clock import sleep, time_limit
from atoll.core.environment import Observation
from atoll.core.errors import EpisodeFailure
from atoll.core.images import Image
from atoll.core.load import own_share
from atoll.envs.browser.chromium import Chromium, cause
from atoll.envs.browser.sites import Site

PAGE_SECONDS = 60.0  # for one action and what it loads, and for the verifier
QUIET_SECONDS = 5  # Any request but a page's own that takes longer is taken for a stream, and not waited for.
MAX_TABS = 8
OFF_SITE = "That leads off the site, and was blocked."
# These errors mean that the site is down. Others, such as a loop of redirects, result from where the policy went.
OUTAGE_ERRORS = (
    "ERR_CONNECTION",
    "ERR_NAME",
    "ERR_ADDRESS",
    "ERR_EMPTY",
    "ERR_TIMED_OUT",
    "ERR_INTERNET",
    "ERR_SSL",
    "ERR_CERT",
)
# The list of a <select> is usually a window of its own, which no click on the page reaches. This draws it in the page.
IN_PAGE_DROP_DOWNS = """{
    const sheet = new CSSStyleSheet()
    sheet.replaceSync("select, ::picker(select) { appearance: base-select !important }")
    document.adoptedStyleSheets.push(sheet)
}"""
AWAIT_TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


class Window:
    def __init__(self, chromium: Chromium, context: BrowserContext, site: Site, start_url: str) -> None:
        self.chromium = chromium
        self.context = context
        self.site = site
        self.start_url = start_url
        self.timeout = PAGE_SECONDS
        self._loading: set[Request] = set()
        self._watched: set[Page] = set()
        self._pending_popups = 0  # that a page has opened, and that Playwright has not yet reported
        self._notes: list[str] = []  # what the next observation must say, since no screenshot shows it
        self._outage = ""  # why the site or the page no longer works

    @property
    def page(self) -> Page:
        return self.context.pages[-1]

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """Take a slot in the browser, and turn a timeout or a fault of the browser into an `EpisodeFailure`."""
        async with self.chromium.slots:
            try:
                async with time_limit(self.timeout):
                    yield
            except TimeoutError:
                raise EpisodeFailure("timeout", f"the page took over {self.timeout:g} s") from None
            except (EpisodeFailure, ValueError):
                raise
            except Exception as error:  # When its driver is gone, Playwright raises a bare `Exception`.
                raise EpisodeFailure("environment", f"the browser failed: {cause(error)}") from None

    async def require_alive(self) -> None:
        async with self.working():
            await self.context.cookies()
        if self._outage:
            raise EpisodeFailure("environment", self._outage)

    async def open(self) -> Observation:
        """Load the start page, and return the first observation."""
        context = self.context
        context.on("request", lambda request: self._loading.add(request))
        context.on("requestfinished", lambda request: self._loading.discard(request))
        context.on("requestfailed", self._on_request_failed)
        context.on("page", lambda _: self._count_popups(-1))
        context.on("dialog", self._accept_dialog)
        async with self.working():
            await context.add_init_script(IN_PAGE_DROP_DOWNS)
            await context.route("**/*", self._route)
            await self._go_to_start()
            return await self.observe()

    async def go_back(self) -> None:
        """Go back in the history, or from a popup's first page to the tab that opened it."""
        page = self.page
        url_before = page.url
        with suppress(Error):  # `observe` deals with wherever this leads.
            await page.go_back(wait_until="commit")
        if page.url == url_before and len(self.context.pages) > 1:
            await page.close()

    async def observe(self) -> Observation:
        """Return a screenshot of the settled page. First close any broken or excess tab, and return to the site."""
        while True:
            await self._settle()
            page = self.page
            pages = self.context.pages
            if self._outage:
                raise EpisodeFailure("environment", self._outage)
            if len(pages) > 1 and (len(pages) > MAX_TABS or page.url.startswith("chrome-error:")):
                await page.close()
            elif len(pages) == 1 and not self.site.allows(page.url):
                await self.go_back()
                if not self.site.allows(page.url):
                    await self._go_to_start()
            else:
                try:
                    png = await page.screenshot(animations="disabled")
                except Error:
                    if page.is_closed():
                        continue
                    raise
                text = "\n".join(dict.fromkeys(self._notes))
                self._notes = []
                return Observation(text, images=[await asyncio.to_thread(Image.read, png)])

    async def _go_to_start(self) -> None:
        page = self.page if self.context.pages else await self.context.new_page()
        await self._watch(page)
        try:
            response = await page.goto(self.start_url, wait_until="commit")
            problem = f"status {response.status}" if response and response.status >= 400 else ""
        except Error as error:
            problem = "it leads to an origin that is not in `allow`" if OFF_SITE in self._notes else cause(error)
        if problem:
            raise EpisodeFailure("environment", f"{self.start_url} did not open: {problem}")

    async def _watch(self, page: Page) -> None:
        """Listen for a page's crash and popups. Chromium reports a popup at once, and Playwright only once loaded."""
        if page not in self._watched:
            self._watched.add(page)
            page.on("crash", lambda _: setattr(self, "_outage", "the page crashed"))
            session = await self.context.new_cdp_session(page)
            session.on("Page.windowOpen", lambda _: self._count_popups(1))
            await session.send("Page.enable")

    def _count_popups(self, change: int) -> None:
        self._pending_popups = max(0, self._pending_popups + change)

    async def _settle(self) -> None:
        """Wait until nothing has been loading for two rounds, since an action's request may start a frame late."""
        stream_timer = asyncio.create_task(sleep(QUIET_SECONDS, own_share))
        try:
            await self._until_quiet(stream_timer)
        finally:
            stream_timer.cancel()

    async def _until_quiet(self, stream_timer: asyncio.Task[None]) -> None:
        quiet_rounds = 0
        while quiet_rounds < 2:
            if not self.context.pages:  # Either the site closed its last tab, or the browser is gone and this raises.
                await self._go_to_start()
            page = self.page
            try:
                await self._watch(page)
                await page.evaluate(AWAIT_TWO_FRAMES)
            except Error as error:
                if not page.is_closed() and "context was destroyed" not in str(error):
                    raise
                quiet_rounds = 0
                continue
            if stream_timer.done():
                self._loading = {request for request in self._loading if _tab_loaded_by(request)}
                self._pending_popups = 0
            is_newest_tab = page in self.context.pages[-1:]
            is_quiet = is_newest_tab and not self._loading and not self._pending_popups
            quiet_rounds = quiet_rounds + 1 if is_quiet else 0

    async def _route(self, route: Route) -> None:
        with suppress(Error):  # The page may have gone.
            if self.site.allows(route.request.url):
                await self.site.serve(route)
            else:
                # An abort leaves the page as it was. A new popup needs an error page, or it is never reported.
                await route.abort("blockedbyclient" if _tab_loaded_by(route.request) == "new" else "aborted")

    def _on_request_failed(self, request: Request) -> None:
        self._loading.discard(request)
        failure = request.failure or ""
        if not _tab_loaded_by(request):
            return
        if not self.site.allows(request.url):
            self._notes.append(OFF_SITE)
        elif any(code in failure for code in OUTAGE_ERRORS):
            self._outage = f"the site did not answer: {failure}"
        elif "ERR_ABORTED" not in failure:
            self._notes.append("That page did not load.")

    async def _accept_dialog(self, dialog: Dialog) -> None:
        """Accept a dialog and tell the model what it said, since no screenshot shows one."""
        if dialog.message and len(self._notes) < 5:
            self._notes.append(f"A dialog was accepted: {dialog.message[:500]}")
        with suppress(Error):
            await dialog.accept()


def _tab_loaded_by(request: Request) -> Literal["existing", "new"] | None:
    """Return which kind of tab a request loads as a whole, or None if it loads only part of a page."""
    if not request.is_navigation_request():
        return None
    try:
        return None if request.frame.parent_frame or request.frame.is_detached() else "existing"
    except Error:  # The request has no frame yet.
        return "new"
