"""Fixed batches for the embedded sampler and the learner, in this process, with no environment."""

import asyncio
import random
import time
from contextlib import asynccontextmanager

from atoll.config.load import load
from atoll.core.records import Sample
from atoll.core.sampling import Request
from atoll.model.compute import Compute
from atoll.model.hardware import choose
from atoll.model.settings import fetch
from atoll.placement.models import make_actor
from atoll.sample.engine import Engine
from benchmarks.common import MODEL


def tokens(seed, count):
    """The first differs for each seed below 1,000, so that no two share a prefix."""
    return [1000 + seed % 1000, *random.Random(seed).choices(range(2000, 40_000), k=count - 1)]


class Trainer:
    """Replies have no stop token, so each has its full length. Rewards alternate, so no row is skipped."""

    def __init__(self, actor, engine):
        self.actor, self.engine, self.version = actor, engine, 0

    async def reply(self, prompt, count, seed):
        return await self.engine.generate(Request(prompt, count, seed))

    async def learn(self, samples):
        update = await self.engine.compute(self.actor.step, samples)
        assert update.grad_norm and not update.skipped
        self.version += 1
        receiver = await self.engine.begin()
        weights = await self.engine.compute(self.actor.publish, self.version, [receiver])
        assert await self.engine.commit(weights) == weights.hash

    async def step(self, prompts, count):
        replies = await asyncio.gather(*(self.reply(prompt, count, n) for n, prompt in enumerate(prompts)))
        await self.learn([sample(n, *pair) for n, pair in enumerate(zip(prompts, replies, strict=True))])


def sample(number, prompt, reply):
    positions = [*range(len(prompt), len(prompt) + len(reply.ids))]
    return Sample(
        prompt + reply.ids, positions, reply.logprobs, [number % 2 - 0.5] * len(positions), [0] * len(positions)
    )


@asynccontextmanager
async def trainer(precision="auto"):
    model = {"name": MODEL, "device": "cpu", "precision": precision}
    recipe = load("quickstart", {"model": model, "algorithm": {"lr": 1e-6}})
    with Compute() as compute:
        actor = await compute(lambda: make_actor(recipe, fetch(MODEL), choose(recipe.model)))
        sampling = asyncio.create_task((engine := Engine(actor.network, compute)).run())
        yield Trainer(actor, engine)
        sampling.cancel()


async def seconds(work, times=3, warm=True):
    """The median, if `warm` after one run that is not timed."""
    taken = []
    for _ in range(times + warm):
        started = time.perf_counter()
        await work()
        taken.append(time.perf_counter() - started)
    return sorted(taken[warm:])[times // 2]
