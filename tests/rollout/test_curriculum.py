"""Drawing tasks by their pass rate, in the scheduler and in whole runs."""

import json
from collections import Counter
from functools import partial

import pytest
from atoll.tasks.revisits import Revisits

from atoll.algorithms.grpo import Grpo
from atoll.core.records import Episode
from atoll.rollout.pool import Pool
from atoll.rollout.scheduler import Scheduler
from atoll.tasks.draw import MixedOrder


async def steps_of(successes, steps, size=2, drop_equal=False, restart=False):
    """Return the groups' draws in each step. Task `n` has `successes[n]` in a group of 4."""
    order = MixedOrder([range(len(successes))], seed=0)
    draws = {}

    async def run(episode, success):
        episode.reward, episode.success = float(success), success

    def plan(draw):
        draws[str(draw)] = (order[draw.cursor], draw.visit)
        episodes = [Episode(f"{draw}{n}", "task", str(draw)) for n in range(4)]
        return [(e, partial(run, e, n < successes[order[draw.cursor]])) for n, e in enumerate(episodes)]

    def make(state):
        revisits = Revisits(order, state and state["revisits"])
        review = Grpo(drop_equal_groups=drop_equal).build_review()
        return Scheduler(
            plan, Pool(64), size=size, max_lag=0, steps=steps, review=review, revisits=revisits, state=state
        )

    scheduler, found = make(None), []
    for version in range(steps):
        batch = await scheduler.take(version)
        found.append(sorted(draws[group] for group in {episode.group for episode in batch.episodes}))
        account = batch.account
        assert account["drawn"] == account["trained"] + account["filtered"] == sum(map(len, found))
        if restart:
            scheduler = make(json.loads(json.dumps(batch.state)))
    return found


@pytest.mark.parametrize(("successes", "expected"), [(1, [0, 1, 2, 3]), (0, [0, 4, 12, 28]), (3, [0])])
async def test_a_task_comes_back_by_its_pass_rate(successes, expected):
    first = MixedOrder([range(100)], seed=0)[0]
    found = await steps_of([successes if task == first else 3 for task in range(100)], 32)
    assert [step for step, draws in enumerate(found) if first in dict(draws)] == expected


async def test_half_of_each_step_is_new_tasks():
    found = await steps_of([1] * 100, 8, size=6)
    assert [sum(visit == 0 for _, visit in draws) for draws in found] == [6] + [3] * 7


async def test_a_mastered_task_is_drawn_in_one_epoch_of_three():
    counts = Counter(task for draws in await steps_of([4, 3, 3, 3], 50) for task, _ in draws)
    assert counts == {0: 10, 1: 30, 2: 30, 3: 30}


async def test_drawing_goes_on_when_every_task_is_mastered():
    assert all(len(draws) == 2 for draws in await steps_of([4] * 3, 10))


@pytest.mark.parametrize("drop_equal", [False, True])
async def test_a_restart_at_every_step_changes_no_draw(drop_equal):
    run = partial(steps_of, [0, 1, 2, 3, 4] * 3, 30, size=3, drop_equal=drop_equal)
    assert await run() == await run(restart=True)


@pytest.mark.slow
def test_a_run_with_growth_and_revisits_resumes_exactly(project):
    project.tasks([{}, {}, {"reward": 0}] * 4)
    words = ["repeatable=true", "algorithm.name=maxrl", "algorithm.revisit=true", "algorithm.max_group_size=8"]
    words += ["algorithm.tasks_per_step=4", "algorithm.drop_equal_groups=true"]
    project.train(*words, "steps=6", f"out={project.folder / 'unbroken'}")
    for steps in (3, 6):
        project.train(*words, f"steps={steps}")
    assert project.state() == project.state(project.folder / "unbroken")

    episodes = project.episodes()
    assert len({episode.id for episode in episodes}) == len({episode.seed for episode in episodes}) == len(episodes)
    assert any(episode.extra for episode in episodes) and any("-v" in episode.group for episode in episodes)
    assert project.events("step")[-1]["account"]["drawn"] == len({episode.group for episode in episodes})
