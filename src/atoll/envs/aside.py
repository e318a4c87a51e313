"""Call the user's function away from the run's event loop."""

import asyncio
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from atoll.core import plugins


async def call_aside(function: Callable[..., Any], *arguments: Any) -> Any:
    """An async function that blocks would otherwise stop the run's clock, and the sampler that it is waiting for.

    All calls share one loop, so that the function's own clients and locks can outlive a call.
    """
    try:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(plugins.call(function, *arguments), _loop()))
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("it cancelled itself") from None


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="atoll-user-code", daemon=True).start()
    return loop
