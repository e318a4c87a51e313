"""Exponential back-off between the tries of a request."""

import asyncio
import random

_random = random.Random()  # a retry must not disturb the seeded global generator


def pause_after(failures: int, first_seconds: float, max_seconds: float = 16.0) -> float:
    """Return `first_seconds` after the first failure, and twice as long after each further one.

    Up to a quarter is taken off at random, so that callers that failed together do not all try again together.
    """
    doublings = min(failures - 1, 30)  # the power must still fit a float after hours of retries
    return min(first_seconds * 2**doublings, max_seconds) * _random.uniform(0.75, 1)


async def back_off(failures: int, first_seconds: float, max_seconds: float = 16.0) -> None:
    await asyncio.sleep(pause_after(failures, first_seconds, max_seconds))
