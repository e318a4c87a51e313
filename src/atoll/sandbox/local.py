"""Choose between the sandboxes of this machine, and open them."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Self, TypeVar

from atoll.core.errors import EpisodeFailure, UserError
from atoll.core.sandbox import Needs, Sandbox
from atoll.core.threads import run_async
from atoll.sandbox.bubblewrap import BubblewrapSandbox
from atoll.sandbox.limits import Limits

CHOICES = ("auto", "bubblewrap", "virtual")
Kind = str  # "bubblewrap", "virtual", or a reference to the user's own class
T = TypeVar("T")


def choose(wanted: str, needs: Needs) -> tuple[Kind, str]:
    """Return the sandbox to use, and a line that tells the user which and why. Raises `UserError` if none will do."""
    if wanted not in CHOICES:
        _check_custom_class(wanted, needs)
        return wanted, f"your own, {wanted}"
    agent_runs_inside = needs.processes or bool(needs.mounts)
    if wanted == "virtual":
        if agent_runs_inside:
            raise UserError(
                'this agent runs inside the sandbox, which the virtual one cannot offer: set sandbox = "auto"'
            )
        return "virtual", "virtual, as the recipe asks: a built-in shell with no real programs"
    problem = bubblewrap_problem()
    if problem is None:
        return "bubblewrap", "bubblewrap, which works here: real programs, no network, no host files"
    if wanted == "bubblewrap" or agent_runs_inside:
        who = "this agent runs inside the sandbox, which takes" if agent_runs_inside else "the recipe asks for"
        raise UserError(
            f"{who} bubblewrap, but {problem}. It needs Linux with user namespaces, and bubblewrap 0.8 or later "
            "(apt install bubblewrap)"
        )
    return "virtual", f"virtual, a built-in shell with no real programs; not bubblewrap, because {problem}"


def _check_custom_class(reference: str, needs: Needs) -> None:
    if needs.mounts:
        raise UserError(f"this agent mounts files into the sandbox, which {reference} cannot offer")
    from atoll.core import plugins  # imported here, so that bubblewrap needs nothing but the standard library

    sandbox_class = plugins.load(reference)
    for method in ("run", "write", "read", "close"):
        if not hasattr(sandbox_class, method):
            raise UserError(f"{reference} is not a sandbox class: it has no method `{method}`")


@dataclass
class Sandboxes:
    """Opens sandboxes of one kind.

    Starting bubblewrap costs more than a short episode. So inside `async with`, sandboxes are cleaned and reused.
    """

    kind: Kind
    limits: Limits = field(default_factory=Limits)
    needs: Needs = field(default_factory=Needs)
    _idle: list[BubblewrapSandbox] = field(default_factory=list, init=False)
    _reusing: bool = field(default=False, init=False)

    async def __aenter__(self) -> Self:
        self._reusing = True
        return self

    async def __aexit__(self, *error: object) -> None:
        self._reusing = False
        idle = self._idle
        self._idle = []
        await asyncio.gather(*(sandbox.close() for sandbox in idle))

    def open(self) -> AbstractAsyncContextManager[Sandbox]:
        if self.kind in CHOICES:
            return self._open_built_in()
        from atoll.sandbox.custom import open_custom

        return open_custom(self.kind)

    @asynccontextmanager
    async def _open_built_in(self) -> AsyncIterator[Sandbox]:
        while self._idle and not self._idle[-1].alive:
            await self._idle.pop().close()
        reused = bool(self._idle)
        sandbox = self._idle.pop() if reused else self._new()
        try:
            if not reused and hasattr(sandbox, "start"):
                await sandbox.start()
            yield sandbox
            if isinstance(sandbox, BubblewrapSandbox) and await sandbox.recycle() and self._reusing:
                self._idle.append(sandbox)
        finally:
            if sandbox not in self._idle:
                await sandbox.close()

    def _new(self) -> Sandbox:
        if self.kind == "bubblewrap":
            return BubblewrapSandbox(self.limits, self.needs)
        from atoll.sandbox.virtual import VirtualSandbox

        return VirtualSandbox(self.limits)


@cache
def bubblewrap_problem() -> str | None:
    """Run a command in bubblewrap. Return why it does not work here, or None if it does."""
    if sys.platform != "linux":
        return "this is not Linux"

    async def probe(sandbox: Sandbox) -> str:
        await sandbox.write({"a/b": b"works"})
        return (await sandbox.run("hash setsid && cat a/b", timeout=30)).output  # a terminal needs setsid

    try:
        output = with_sandbox("bubblewrap", probe)
    except (EpisodeFailure, OSError) as error:
        return f"it does not start ({getattr(error, 'detail', error)})"
    return None if output == "works" else f"a command fails in it ({output.strip()})"


def with_sandbox(kind: Kind, work: Callable[[Sandbox], Awaitable[T]]) -> T:
    """Run `work` in a new sandbox, from code that is not async."""

    async def main() -> T:
        async with Sandboxes(kind).open() as sandbox:
            return await work(sandbox)

    return run_async(main())
