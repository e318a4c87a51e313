"""Open a sandbox class that the user wrote."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, cast

from atoll.core import plugins
from atoll.core.clock import time_limit
from atoll.core.errors import EpisodeFailure, describe
from atoll.core.proxies import Proxy, enter_on_user_loop
from atoll.core.sandbox import Sandbox

EXTRA_SECONDS = 600.0  # each method may take this long, on top of any `timeout` that it is given


@asynccontextmanager
async def open_custom(reference: str) -> AsyncIterator[Sandbox]:
    """Open the user's sandbox class on a separate event loop. A method that never returns fails the episode."""

    @asynccontextmanager
    async def construct() -> AsyncIterator[Any]:
        try:
            sandbox = plugins.load(reference)()
        except Exception as error:
            raise EpisodeFailure("sandbox", f"{reference} could not be made: {describe(error)}") from error
        yield sandbox

    async with enter_on_user_loop(construct) as (sandbox, caller):

        async def call_with_time_limit(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            seconds = (keywords.get("timeout") or 0) + EXTRA_SECONDS
            try:
                async with time_limit(seconds) as deadline:
                    return await caller(function, *arguments, **keywords)
            except TimeoutError:
                if deadline.expired():
                    raise EpisodeFailure("sandbox", f"{reference} gave no answer in {seconds:g} s") from None
                raise

        proxy = cast(Sandbox, Proxy(sandbox, call_with_time_limit))
        try:
            if hasattr(proxy, "start"):
                await proxy.start()
            yield proxy
        finally:
            await proxy.close()
