"""The environment of kind "shop": pages are text with buttons in brackets, and the actions are search and click."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from atoll.core.environment import Environment, Grade, Observation, Session
from atoll.core.images import text_of
from atoll.core.records import Episode, Split, Task
from atoll.core.settings import Free, Source, Unscored
from atoll.envs.actions import opening_messages, parse_action, tool, unquoted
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
    catalogue: Free[Unscored[Source | None]] = None  # its content is a part of each task's
    """The shop's products: a file, or a function that yields rows. By default, a generated set."""
    system: str = SYSTEM
    """The system prompt, for tasks whose prompt is a string. Empty for none."""

    def read(self, source: str, split: Split) -> list[Task]:
        load(self.catalogue)  # Read it first, so that its faults are reported before those of the tasks.
        return super().read(source, split)

    def check_task(self, task: Task) -> None:
        load(self.catalogue).answer(Goal.of(task))

    def content(self, task: Task) -> Any:
        return super().content(task), load(self.catalogue).hash

    @asynccontextmanager
    async def start(self, context: Context) -> AsyncIterator[Environment]:
        yield ShopEnvironment(load(self.catalogue), self.system)


@dataclass(frozen=True)
class ShopEnvironment:
    catalogue: Catalogue
    system: str

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        yield ShopSession(Visit(self.catalogue, Goal.of(task)), task, self.system)


class ShopSession(Session):
    tools = TOOLS

    def __init__(self, visit: Visit, task: Task, system: str) -> None:
        self.visit = visit
        user_messages = [message for message in task.messages() if message["role"] == "user"]
        self.request = text_of(user_messages[-1].get("content")) if user_messages else ""
        self.messages = opening_messages(task, system, as_text(visit.page()))

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Observation:
        argument = arguments.get("words" if name == "search" else "button")
        if name not in ("search", "click") or type(argument) not in (str, int, float):
            return Observation("error: the tools are search(words) and click(button), and each takes text")
        return self._step(name, str(argument))

    async def act(self, reply: str) -> Observation:
        action = parse_action(reply, TOOLS)
        if not action:
            return Observation("error: reply search[words] or click[button]")
        return self._step(action.name, action.argument)

    def _step(self, name: str, argument: str) -> Observation:
        visit = self.visit
        product_before = visit.product
        if name == "search":
            visit.search(argument)
        elif not self._click(argument):
            return Observation("error: the page has no such button")

        lines = visit.page()
        if visit.product and not visit.bought:
            if visit.product is product_before:
                # An option was chosen. The rest of the page is as it was, so only its last buttons are repeated.
                lines = [Line(f"Chosen: {', '.join(visit.chosen.values())}"), lines[-1]]
            else:
                # The request is repeated, since by now it is far back and a small model loses track of it.
                lines.append(Line(self.request))
        return Observation(as_text(lines), done=visit.bought)

    def _click(self, label: str) -> bool:
        """Click a button whose label the model may have put in quotes or brackets. Return False if there is none."""
        return self.visit.click(label) or self.visit.click(unquoted(label)) or self.visit.click(label.strip("[]"))

    async def grade(self, reply: str, episode: Episode) -> Grade:
        return self.visit.grade()


def as_text(lines: list[Line]) -> str:
    rows = []
    for line in lines:
        parts = [line.before, *(f"[{button}]" for button in line.buttons), line.after]
        rows.append(" ".join(part for part in parts if part))
    return "\n".join(rows)
