"""A thread for tensor work, so that the event loop stays free for environments."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

T = TypeVar("T")


def _flush_denormals() -> None:
    """Round numbers below 1e-38 to zero on this thread, and on the CPU threads that torch starts from it.

    A CPU is very slow with them, and a linear-attention layer whose state decays quickly makes many.
    """
    import torch

    torch.set_flush_denormal(True)


class Compute:
    """An executor that runs one call at a time, always on the same thread: `await compute(function, *arguments)`.

    Each thread that calls torch gets its own pool of CPU threads, and waiting pools slow down the busy one. So a
    synchronous run gives the same `Compute` to the learner and the sampler, which also keeps them from overlapping.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="atoll-compute", initializer=_flush_denormals)

    async def __call__(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._executor.submit(function, *arguments))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)
