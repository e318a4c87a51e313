"""What may, and what may not, come between the two halves of a training step."""

import asyncio
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from atoll.model.compute import Compute
from atoll.run.publisher import Publisher


class DeadSamplers:
    """A pool whose replicas have all died, so that a publication waits for ever."""

    def __init__(self):
        self.has_room = asyncio.Event()
        self.has_room.set()

    async def publish(self, send):
        await asyncio.Event().wait()


@pytest.fixture
def publisher():
    recipe = SimpleNamespace(publish_every=1, sampler=SimpleNamespace(shares_gpu=False))
    with Compute() as compute:
        yield Publisher(recipe, compute, None, {"train": DeadSamplers()})


class BlockedWork:
    """Work for the learner's thread that lasts until it is released."""

    def __init__(self):
        self.started, self.released = threading.Event(), threading.Event()

    def __call__(self):
        self.started.set()
        self.released.wait(30)


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_step_that_has_begun_is_finished_before_a_new_replica_gets_weights(publisher, is_cancelled):
    fit_critic, finished = BlockedWork(), []

    async def step():
        await publisher.begin_step(fit_critic)
        finished.append(await publisher.finish_step(lambda: "actor"))
        await asyncio.sleep(0)

    training = asyncio.create_task(step())
    await asyncio.to_thread(fit_critic.started.wait)
    restoring = asyncio.create_task(publisher.samplers["train"].restore())
    await asyncio.sleep(0)
    if is_cancelled:
        training.cancel()
    fit_critic.released.set()
    await asyncio.wait([training], timeout=10)
    restoring.cancel()
    assert (finished, publisher.version, training.cancelled()) == (["actor"], 1, is_cancelled)


async def test_a_step_that_fails_frees_the_learner(publisher):
    with pytest.raises(ZeroDivisionError):
        await publisher.begin_step(lambda: 1 / 0)
    await publisher.begin_step(lambda: None)
    with pytest.raises(ZeroDivisionError):
        await publisher.finish_step(lambda: 1 / 0)
    assert await publisher.use(lambda: publisher.version) == 0


async def test_a_failing_run_does_not_wait_for_a_change_that_is_no_step(publisher):
    """An island that waits for the others stops only once the run has begun to shut down."""
    wait_for_islands = BlockedWork()
    starting = asyncio.create_task(publisher.change(0, wait_for_islands))
    await asyncio.to_thread(wait_for_islands.started.wait)
    starting.cancel()
    await asyncio.wait([starting], timeout=5)
    was_cancelled = starting.cancelled()
    wait_for_islands.released.set()
    with suppress(asyncio.CancelledError):
        await starting
    assert was_cancelled
