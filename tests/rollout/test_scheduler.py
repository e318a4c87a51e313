"""The scheduler under seeded orders of wake-ups, failures, aborts and restarts."""

import asyncio
import json
import random
from collections import Counter
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atoll.algorithms.grpo import Grpo
from atoll.core.errors import RunError
from atoll.core.records import Episode, Turn
from atoll.rollout.pool import Pool
from atoll.rollout.scheduler import Scheduler
from atoll.tasks.draw import Mixture


async def ticks(count):
    for _ in range(count):
        await asyncio.sleep(0)


class World:
    def __init__(self, seed=0, group=2, failing=0.0, reward=None):
        self.rng, self.group, self.failing, self.reward = random.Random(seed), group, failing, reward
        self.version = self.running = self.most = 0

    def plan(self, draw):
        episodes = [Episode(f"{draw}{n}", str(draw.cursor), str(draw)) for n in range(self.group)]
        return [(episode, partial(self.run, episode)) for episode in episodes]

    def follow_up(self, group):
        """Some groups wait for something, and some then gain an episode."""
        yield [(None, partial(ticks, self.rng.randrange(9)))] * self.rng.randrange(2)
        extra = Episode(f"{group[0].group}+", group[0].task_id, group[0].group)
        yield [(extra, partial(self.run, extra))] * self.rng.randrange(2)

    async def run(self, episode):
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            for _ in range(2):
                await ticks(int(self.rng.lognormvariate(1, 1.3)))
                episode.turns.append(Turn(None, 0, [1], [2], [0.0], [(self.version, 1)], ""))
            if self.rng.random() < self.failing:
                episode.status, episode.failure, episode.detail = "failed", "sandbox", "it would not start"
            else:
                episode.reward = self.rng.randrange(3) if self.reward is None else self.reward
        finally:
            self.running -= 1


@settings(max_examples=150)
@given(
    seed=st.integers(0, 10**6),
    size=st.integers(1, 4),
    lag=st.integers(0, 3),
    limit=st.integers(1, 24),
    failing=st.sampled_from([0, 0.2]),
    drop_equal=st.booleans(),
    has_followups=st.booleans(),
    restarts=st.sets(st.integers(1, 9), max_size=3),
)
def test_every_task_is_accounted_for_and_none_is_too_old(
    seed, size, lag, limit, failing, drop_equal, has_followups, restarts
):
    async def main():
        world, pool, steps, fates = World(seed, 3, failing), Pool(limit), 10, Counter()
        review = Grpo(drop_equal_groups=drop_equal).build_review()
        make = partial(Scheduler, world.plan, size=size, max_lag=lag, steps=steps, review=review)
        make = partial(make, followups=[world.follow_up] * has_followups, repeatable=not lag and seed % 2)
        scheduler, trained = make(pool), []
        for version in range(steps):
            batch = await asyncio.wait_for(scheduler.take(version), 20)
            state, tally = json.loads(json.dumps(batch.state)), batch.account
            assert len(batch.groups) == size and all(batch.groups)
            for episode in (episode for group in batch.groups for episode in group):
                assert episode.status == "ok" and not episode.dropped and episode.oldest_version >= version - lag
            assert not drop_equal or all(len({e.reward for e in group}) > 1 for group in batch.groups)
            trained += [group[0].task_id for group in batch.groups]
            for group in {episode.group for episode in batch.episodes}:
                members = [episode for episode in batch.episodes if episode.group == group]
                fates[members[0].dropped or ("trained" if any(e.status == "ok" for e in members) else "failed")] += 1
            assert Counter(tally) == fates + Counter(drawn=fates.total() + tally["pending"], pending=tally["pending"])
            assert tally["pending"] <= size * lag

            await ticks(world.rng.randrange(12))  # the learner's step
            world.version += 1
            if world.version in restarts:
                scheduler.close()
                await pool.close()
                scheduler = make(pool := Pool(limit), state=state)
        await pool.close()
        assert len(set(trained)) == len(trained)
        # Each task up to the cursor ended in exactly one way, or waits to be drawn again.
        assert len(trained) + fates["failed"] + fates["filtered"] + len(state["again"]) == state["cursors"][0]
        assert world.most <= limit and not world.running and (lag or not fates["stale"])

    asyncio.run(main())


@settings(max_examples=100)
@given(
    seed=st.integers(0, 10**6),
    task_sets=st.lists(st.tuples(st.integers(0, 2), st.floats(0.01, 10)), min_size=1, max_size=4),
    rest=st.integers(1, 3),
    lag=st.integers(0, 2),
    limit=st.integers(1, 24),
    restart=st.integers(1, 5),
)
def test_each_minimum_is_in_every_step_whatever_fails_or_goes_stale(seed, task_sets, rest, lag, limit, restart):
    async def main():
        minimums, weights = zip(*task_sets, strict=True)
        world, pool, size, trained = World(seed, 2, 0.3), Pool(limit), sum(minimums) + rest, []
        make = partial(Scheduler, world.plan, size=size, max_lag=lag, steps=6, mixture=Mixture(size, minimums, weights))
        scheduler = make(pool)
        for version in range(6):
            batch = await asyncio.wait_for(scheduler.take(version), 20)
            trained += (cursors := [int(group[0].task_id) for group in batch.groups])
            counts = Counter(cursor % len(task_sets) for cursor in cursors)
            assert counts.total() == size and all(counts[task_set] >= least for task_set, least in enumerate(minimums))
            assert 2 * batch.account["drawn"] == sum(batch.account.values())
            await ticks(world.rng.randrange(12))
            world.version += 1
            if world.version == restart:
                scheduler.close()
                await pool.close()
                scheduler = make(pool := Pool(limit), state=json.loads(json.dumps(batch.state)))
        await pool.close()
        assert len(set(trained)) == len(trained)

    asyncio.run(main())


async def test_the_rest_goes_by_weight_even_at_under_a_task_a_step():
    world = World()
    scheduler = Scheduler(world.plan, Pool(8), size=4, max_lag=0, steps=50, mixture=Mixture(4, [2, 0, 0], [3, 6, 1]))
    counts = Counter()
    for world.version in range(50):
        counts.update(int(group[0].task_id) % 3 for group in (await scheduler.take(world.version)).groups)
    assert counts == {0: 100 + 30, 1: 60, 2: 10}


async def test_rollouts_go_on_while_the_learner_steps_only_with_a_lag():
    for lag, ahead in [(0, 0), (2, 8)]:
        scheduler = Scheduler(World().plan, Pool(4), size=4, max_lag=lag, steps=10)
        await scheduler.take(0)
        await ticks(3000)
        assert scheduler.tally()["pending"] == ahead and not scheduler.pool.running


async def test_a_task_that_is_always_slow_is_still_trained():
    world, gate = World(group=1), asyncio.Event()

    def plan(draw):
        async def slow():
            episode.turns.append(Turn(None, 0, [1], [2], [0.0], [(world.version, 1)], ""))
            await (asyncio.sleep(0.05) if draw.attempt else gate.wait())
            episode.reward = 1

        ((episode, run),) = world.plan(draw)
        return [(episode, slow if draw.cursor == 0 else run)]

    scheduler, seen = Scheduler(plan, Pool(8), size=2, max_lag=1, steps=8), []
    for world.version in range(8):
        seen += (await scheduler.take(world.version)).episodes
    assert [(e.status, e.dropped) for e in seen if e.task_id == "0"] == [("aborted", "stale"), ("ok", None)]


@pytest.mark.parametrize(
    ("world", "message"), [({"reward": 1}, "had reward 1"), ({"failing": 1}, r"failed \(sandbox: it would not start")]
)
async def test_redraws_are_bounded_and_the_message_says_what_came_back(world, message):
    review = Grpo(drop_equal_groups=True).build_review()
    scheduler = Scheduler(World(**world).plan, Pool(8), size=2, max_lag=0, steps=5, review=review)
    with pytest.raises(RunError, match=message):
        await scheduler.take(0)
    assert scheduler.tally()["drawn"] <= 20


async def test_a_rollout_that_raises_surfaces_with_its_cause():
    async def broken():
        raise KeyError("the cause")

    runs = iter([asyncio.Event().wait, broken])
    scheduler = Scheduler(lambda _: [(Episode("e", "t", "g"), next(runs))], Pool(8), size=2, max_lag=0, steps=1)
    with pytest.raises(RunError, match="KeyError: 'the cause'"):
        await scheduler.take(0)
    await scheduler.pool.close()
