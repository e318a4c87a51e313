"""The `browser` kind. Playwright is imported only when it starts."""

import inspect
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationInfo, field_validator, model_validator

from atoll.core import extras, plugins
from atoll.core.errors import EpisodeFailure, UserError
from atoll.core.records import Check, Split, Task
from atoll.core.settings import MaybePath, Reference, Source, is_url, locate, refuse_credentials
from atoll.core.threads import run_async
from atoll.envs.base import Context, EnvSettings
from atoll.envs.browser.sites import Folder, ShopSite, Site, origin
from atoll.recipes.shop.catalogue import Goal, load
from atoll.recipes.shop.html import Storefront
from atoll.recipes.shop.visit import Visit

if TYPE_CHECKING:
    from atoll.envs.browser.session import Browsing

Side = Annotated[int, Field(ge=128, le=4096)]


class BrowserSettings(EnvSettings):
    needs_vision: ClassVar[bool] = True
    limits_its_time: ClassVar[bool] = True
    idle_tasks: ClassVar[int] = 2

    kind: Literal["browser"] = "browser"
    """Tasks done in a real Chromium, through screenshots and coordinates."""
    site: MaybePath
    """An http or https URL, a folder of pages, or `shop`. An episode can reach nothing else."""
    allow: list[str] | None = None
    """Other origins that the site needs, such as `https://cdn.example.com`."""
    catalogue: Source | None = None
    """The products: a file, or a function that yields rows. By default, a generated set."""
    verifier: Reference | None = None
    """Your own `async def verify(task, answer, page)`, in place of each task's `check`."""
    viewport: tuple[Side, Side] = (1024, 768)
    """The width and height of the page, and of a screenshot, in pixels."""
    coordinates: Literal["pixels", "1000"] = "1000"
    """What the model's x and y count: pixels, or thousandths of the width and the height."""
    system: str | None = None
    """The system prompt, for tasks whose prompt is a string. By default, it lists the actions. Empty for none."""

    @field_validator("site", mode="before")
    @classmethod
    def _located(cls, site: Any, info: ValidationInfo) -> Any:
        if site == "" or (is_url(site) and not origin(refuse_credentials(site))):
            raise ValueError("it should be an http or https URL with an ASCII host, a folder, or shop")
        return locate(site, info) if isinstance(site, str) and site != "shop" and not is_url(site) else site

    @field_validator("coordinates", mode="before")
    @classmethod
    def _unquoted(cls, value: Any) -> Any:
        return "1000" if value == 1000 else value

    @field_validator("allow")
    @classmethod
    def _origins(cls, allow: list[str] | None) -> list[str] | None:
        for each in allow or ():
            if not origin(refuse_credentials(each)) or urlsplit(each).path.strip("/"):
                raise ValueError(f"{each!r} is not an origin: write the scheme, the host and any port, with no path")
        return allow

    @model_validator(mode="after")
    def _every_key_counts(self) -> Self:
        for key in ("allow", "verifier") if self.site == "shop" else ("catalogue",):
            if getattr(self, key):
                raise ValueError(f'{key} has no effect {"with" if self.site == "shop" else "without"} site = "shop"')
        return self

    @property
    def extras(self) -> list[str]:
        return ["browser"]

    @property
    def by_check(self) -> bool:
        return self.site != "shop" and not self.verifier

    def site_of(self, task: Task) -> Site:
        if self.site == "shop":
            return ShopSite(Storefront(Visit(load(self.catalogue), Goal.of(task))))
        return (Site if is_url(self.site) else Folder)(self.site, self.allow or [])

    def read(self, source: str, split: Split) -> list[Task]:
        if self.site != "shop" and not is_url(self.site) and not os.path.isdir(self.site):
            raise UserError(f"site: {self.site} is not a folder. A URL starts with http:// or https://")
        return super().read(source, split)

    def check_task(self, task: Task) -> None:
        if self.site == "shop":
            load(self.catalogue).answer(Goal.of(task))
        self.site_of(task).address(task.data.get("start", ""))
        if self.by_check and not (isinstance(check := task.data.get("check"), str) and check.strip()):
            raise ValueError("a browser task needs `check`, JavaScript that is true on success; or set `verifier`")

    def content(self, task: Task) -> Any:
        return super().content(task), self.site == "shop" and load(self.catalogue).hash

    def doctor(self, context: Context, tasks: list[Task]) -> list[Check]:
        async def trial() -> list[Check]:
            async with self.start(context) as browsing:
                try:
                    problem = await browsing.problem(tasks) if tasks else None
                except EpisodeFailure as failure:
                    problem = failure.detail
                return [
                    Check("browser", True, browsing.chromium.description),
                    Check("site", not problem, problem or self.site),
                ]

        try:
            return run_async(trial())
        except UserError as error:
            return [Check("browser", False, str(error))]

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator["Browsing"]:
        extras.require("playwright", "browser", 'kind = "browser"')
        from atoll.envs.browser.chromium import Chromium
        from atoll.envs.browser.session import Browsing

        if self.verifier:
            verify = plugins.load(self.verifier)
            if plugins.misfit(verify, "task", "answer", "page") or not inspect.iscoroutinefunction(verify):
                raise UserError(f"{self.verifier} must be an async function that takes (task, answer, page)")
        async with Chromium() as chromium:
            yield Browsing(self, chromium)
