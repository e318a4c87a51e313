"""Start a part of the run again when it dies, until its deaths show that the cause will last."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

MAX_DEATHS = 5


@dataclass(frozen=True)
class Death:
    cause: str
    made_progress: bool = False  # whether the part finished any work before it died
    is_final: bool = False  # whether starting it again cannot help


async def keep_alive(
    live: Callable[[], Awaitable[Death | None]], on_restart: Callable[[str], None], max_deaths: int = MAX_DEATHS
) -> Death | None:
    """Call `live` until it returns None, which means that the part has finished.

    Give up and return the last death after `max_deaths` in a row with no progress between them.
    """
    deaths = 0
    while death := await live():
        deaths = 1 if death.made_progress else deaths + 1
        if death.is_final or deaths >= max_deaths:
            return death
        on_restart(death.cause)
    return None
