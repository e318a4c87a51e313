"""The shop in text: pages with buttons in brackets, and two actions."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from atoll.core.environment import Environment, Grade, Observation, Session
from atoll.core.images import text_of
from atoll.core.records import Episode, Split, Task
from atoll.core.settings import Source
from atoll.envs.actions import opening, tool, unquoted, written
from atoll.envs.base import Context, EnvSettings
from atoll.recipes.shop.catalogue import Catalogue, Goal, load
from atoll.recipes.shop.visit import Line, Visit

SYSTEM = "Buy what the user asks for. Reply with one action: search[words] or click[button]."
TOOLS = (
    tool("search", "Search the shop.", words="string"),
    tool("click", "Click a button, which the page shows in brackets.", button="string"),
)


class ShopSettings(EnvSettings):
    limits_its_time: ClassVar[bool] = True

    kind: Literal["shop"] = "shop"
    """A web shop in text: search, choose options, and buy."""
    catalogue: Source | None = None
    """The products: a file, or a function that yields rows. By default, a generated set."""
    system: str = SYSTEM
    """The system prompt, for tasks whose prompt is a string. Empty for none."""

    def read(self, source: str, split: Split) -> list[Task]:
        load(self.catalogue)
        return super().read(source, split)

    def check_task(self, task: Task) -> None:
        load(self.catalogue).answer(Goal.of(task))

    def content(self, task: Task) -> Any:
        return super().content(task), load(self.catalogue).hash

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        yield Shop(load(self.catalogue), self.system)


@dataclass(frozen=True)
class Shop:
    catalogue: Catalogue
    system: str

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        yield ShopSession(Visit(self.catalogue, Goal.of(task)), task, self.system)


class ShopSession(Session):
    tools = TOOLS

    def __init__(self, visit: Visit, task: Task, system: str) -> None:
        self.visit = visit
        self.request = next((text_of(m.get("content")) for m in reversed(task.messages()) if m["role"] == "user"), "")
        self.messages = opening(task, system, as_text(visit.page()))

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        argument = arguments.get("words" if name == "search" else "button")
        if name not in ("search", "click") or type(argument) not in (str, int, float):
            return Observation("error: the tools are search(words) and click(button), and each takes text")
        return self._do(name, str(argument))

    async def act(self, reply: str) -> Observation:
        action = written(reply, TOOLS)
        return self._do(*action) if action else Observation("error: reply search[words] or click[button]")

    def _do(self, name: str, argument: str) -> Observation:
        visit, product = self.visit, self.visit.product
        if name == "search":
            visit.search(argument)
        elif not any(map(visit.click, (argument, unquoted(argument), argument.strip("[]")))):
            return Observation("error: the page has no such button")
        lines = visit.page()
        if product and product is visit.product and not visit.bought:  # the rest of the page is as it was
            lines = [Line(f"Chosen: {', '.join(visit.chosen.values())}"), lines[-1]]
        elif visit.product and not visit.bought:  # by now the request is far back, and a small model loses it
            lines.append(Line(self.request))
        return Observation(as_text(lines), done=visit.bought)

    async def grade(self, reply: str, episode: Episode) -> Grade:
        return self.visit.grade()


def as_text(lines: list[Line]) -> str:
    rows = ([line.before, *(f"[{button}]" for button in line.buttons), line.after] for line in lines)
    return "\n".join(" ".join(filter(None, row)) for row in rows)
