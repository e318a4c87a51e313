"""The `[[envs]]` table of kind "browser". Playwright is imported only when the environment starts."""

import inspect
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import Field, ValidationInfo, field_validator

from atoll.core import extras, objects, plugins
from atoll.core.errors import EpisodeFailure, UserError
from atoll.core.records import Check, Split, Task
from atoll.core.settings import MaybePath, Reference, is_url, locate, refuse_credentials
from atoll.core.threads import run_async
from atoll.envs.base import Context, EnvSettings
from atoll.envs.browser.actions import Screen
from atoll.envs.browser.sites import FolderSite, Site, origin

if TYPE_CHECKING:
    from atoll.envs.browser.chromium import Chromium
    from atoll.envs.browser.session import BrowserEnvironment

Pixels = Annotated[int, Field(ge=128, le=4096)]


class BrowserSettings(EnvSettings):
    """A subclass can add sites of its own: it lists their names in `named_sites`, and overrides `site_of`."""

    needs_vision: ClassVar[bool] = True
    limits_its_time: ClassVar[bool] = True
    idle_tasks: ClassVar[int] = 2
    named_sites: ClassVar[tuple[str, ...]] = ()  # Such a site is no folder, and grades its own episodes.

    kind: Literal["browser"] = "browser"
    """Tasks done in a real Chromium, through screenshots and coordinates."""
    site: MaybePath
    """The site: an http or https URL, or a folder of pages. An episode can reach nothing else."""
    allow: list[str] | None = None
    """Other origins that the site needs, such as `https://cdn.example.com`."""
    verifier: Reference | None = None
    """Your own `async def verify(task, answer, page)`, which grades in place of each task's `check`."""
    viewport: tuple[Pixels, Pixels] = (1024, 768)
    """The width and height of the page, and of a screenshot, in pixels."""
    coordinates: Literal["pixels", "1000"] = "1000"
    """The unit of the model's x and y: `pixels`, or `1000` for thousandths of the width and the height."""
    system: str | None = None
    """The system prompt, for tasks whose prompt is a string. By default, it lists the actions. Empty for none."""

    @field_validator("site", mode="before")
    @classmethod
    def _locate_site(cls, site: Any, info: ValidationInfo) -> Any:
        if site == "" or (is_url(site) and not origin(refuse_credentials(site))):
            *others, last = ["an http or https URL with an ASCII host", "a folder", *cls.named_sites]
            raise ValueError(f"it should be {', '.join(others)}, or {last}")
        return locate(site, info) if isinstance(site, str) and cls._is_folder(site) else site

    @field_validator("coordinates", mode="before")
    @classmethod
    def _accept_unquoted_1000(cls, value: Any) -> Any:
        return "1000" if value == 1000 else value

    @field_validator("allow")
    @classmethod
    def _check_origins(cls, allow: list[str] | None) -> list[str] | None:
        for url in allow or ():
            if not origin(refuse_credentials(url)) or urlsplit(url).path.strip("/"):
                raise ValueError(f"{url!r} is not an origin: write the scheme, the host and any port, with no path")
        return allow

    @classmethod
    def _is_folder(cls, site: str) -> bool:
        return site not in cls.named_sites and not is_url(site)

    @property
    def extras(self) -> list[str]:
        return ["browser"]

    @property
    def graded_by_check(self) -> bool:
        """True if each task's `check` gives the reward, and neither the site nor the user's verifier does."""
        return self.site not in self.named_sites and not self.verifier

    def grader_of(self, task: Task) -> str:
        if self.graded_by_check:
            return "the task's check"
        return os.path.basename(objects.with_names(self.verifier)) if self.verifier else f"the {self.site} site"

    def site_of(self, task: Task) -> Site:
        """Return a new site for one episode of the task."""
        if is_url(self.site):
            return Site(self.site, self.allow or [])
        return FolderSite(self.site, self.allow or [])

    def read(self, source: str, split: Split) -> list[Task]:
        if self._is_folder(self.site) and not os.path.isdir(self.site):
            raise UserError(f"site: {self.site} is not a folder. A URL starts with http:// or https://")
        return super().read(source, split)

    def check_task(self, task: Task) -> None:
        self.site_of(task).start_url(task.data.get("start", ""))
        check = task.data.get("check")
        if self.graded_by_check and not (isinstance(check, str) and check.strip()):
            raise ValueError("a browser task needs `check`, JavaScript that is true on success; or set `verifier`")

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        try:
            return run_async(self._try_site(context, tasks))
        except UserError as error:
            return [Check("browser", False, str(error))]

    async def _try_site(self, context: Context, tasks: list[Task]) -> list[Check]:
        checks = {task.data["check"]: task.id for task in tasks} if self.graded_by_check else {}
        async with self.start(context) as environment:
            try:
                problem = await environment.find_problem(tasks[0], checks) if tasks else None
            except EpisodeFailure as failure:
                problem = failure.detail
            return [
                Check("browser", True, environment.chromium.description),
                Check("site", not problem, problem or self.site),
            ]

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator["BrowserEnvironment"]:
        extras.require("playwright", "browser", 'kind = "browser"')
        from atoll.envs.browser.chromium import Chromium

        if self.verifier:
            verify = plugins.load(self.verifier)
            if plugins.signature_error(verify, "task", "answer", "page") or not inspect.iscoroutinefunction(verify):
                raise UserError(f"{self.verifier} must be an async function that takes (task, answer, page)")
        async with Chromium() as chromium:
            yield self.environment_in(chromium)

    def environment_in(self, chromium: "Chromium") -> "BrowserEnvironment":
        """Return the environment that these settings describe, in a browser that is already running."""
        from atoll.envs.browser.session import BrowserEnvironment

        screen = Screen(*self.viewport, scaled=self.coordinates == "1000")
        return BrowserEnvironment(chromium, self.site_of, screen, self.system, self.verifier)
