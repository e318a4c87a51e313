"""The demo shop as a site for the browser environment: `kind = "browser"` with `site = "shop"`."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import model_validator

from atoll.core.environment import Grade
from atoll.core.records import Task
from atoll.core.settings import Free, MaybePath, Source, Unscored
from atoll.envs.browser.settings import BrowserSettings
from atoll.envs.browser.sites import LOCAL, Site
from atoll.recipes.shop.catalogue import Goal, load
from atoll.recipes.shop.html import Storefront
from atoll.recipes.shop.visit import Visit

if TYPE_CHECKING:
    from playwright.async_api import Route


class BrowserWithShopSettings(BrowserSettings):
    """The table that recipes get for `kind = "browser"`. For any site but the shop, it acts as its base class does."""

    named_sites: ClassVar[tuple[str, ...]] = ("shop",)

    site: MaybePath
    """The site: an http or https URL, a folder of pages, or `shop`. An episode can reach nothing else."""
    catalogue: Free[Unscored[Source | None]] = None  # its content is a part of each task's
    """The shop's products: a file, or a function that yields rows. By default, a generated set."""

    @property
    def _in_shop(self) -> bool:
        return self.site == "shop"

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        if self._in_shop:
            for key in ("allow", "verifier"):
                if getattr(self, key):
                    raise ValueError(f'{key} has no effect with site = "shop"')
        elif self.catalogue:
            raise ValueError('catalogue has no effect without site = "shop"')
        return self

    def site_of(self, task: Task) -> Site:
        if not self._in_shop:
            return super().site_of(task)
        return ShopSite(Visit(load(self.catalogue), Goal.of(task)))

    def check_task(self, task: Task) -> None:
        if self._in_shop:
            load(self.catalogue).answer(Goal.of(task))
        super().check_task(task)

    def content(self, task: Task) -> Any:
        # Stored runs hashed False for any other site, and must still resume.
        catalogue_hash = load(self.catalogue).hash if self._in_shop else False
        return super().content(task), catalogue_hash


class ShopSite(Site):
    """Serves the pages of one visit, which ends with a purchase and grades itself."""

    def __init__(self, visit: Visit) -> None:
        super().__init__(LOCAL, [])
        self.visit = visit
        self.storefront = Storefront(visit)

    @property
    def has_ended_episode(self) -> bool:
        return self.visit.bought

    def grade(self) -> Grade:
        return self.visit.grade()

    def start_url(self, start: object) -> str:
        return LOCAL  # Here `start` names a product, and the visit is already at its page.

    async def serve(self, route: "Route") -> None:
        await route.fulfill(content_type="text/html", body=self.storefront.get(route.request.url))
