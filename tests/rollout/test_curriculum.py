"""Drawing tasks by their pass rate, in the scheduler and in whole runs."""

import json
from collections import Counter
from functools import partial

import pytest

from atoll.algorithms.grpo import Grpo
from atoll.core.records import Episode, Task
from atoll.rollout.pool import Pool
from atoll.rollout.scheduler import Scheduler
from atoll.tasks.curriculum import PATIENCE, Curriculum, family_of
from atoll.tasks.draw import MixedOrder


async def steps_of(successes, steps, families=None, size=2, drop_equal=False, restart=False):
    """Return the tasks that each step drew. Task `n` has `successes[n]` in a group of 4."""
    families = families or [str(task) for task in range(len(successes))]
    order = MixedOrder([range(len(successes))], seed=0, families=families)

    async def run(episode, success):
        episode.reward, episode.success = float(success), success

    def plan(draw):
        episodes = [Episode(f"{draw}{n}", "task", str(draw.cursor)) for n in range(4)]
        return [(e, partial(run, e, n < successes[order[draw.cursor]])) for n, e in enumerate(episodes)]

    def make(state):
        curriculum = Curriculum(order, state and state["curriculum"])
        review = Grpo(drop_equal_groups=drop_equal).build_review()
        options = {"size": size, "max_lag": 0, "steps": steps, "review": review}
        return Scheduler(plan, Pool(64), curriculum=curriculum, state=state, **options)

    scheduler, found = make(None), []
    for version in range(steps):
        batch = await scheduler.take(version)
        found.append(sorted(order[int(group)] for group in {episode.group for episode in batch.episodes}))
        account = batch.account
        assert account["drawn"] == account["trained"] + account["filtered"] == sum(map(len, found))
        if restart:
            scheduler = make(json.loads(json.dumps(batch.state)))
    return found


async def test_a_task_is_drawn_in_the_share_of_epochs_that_its_pass_rate_gives():
    counts = Counter(task for draws in await steps_of([0, 1, 2, 3, 4], 39) for task in draws)
    assert [counts[task] for task in range(5)] == pytest.approx([30, 22.5, 15, 7.5, 3], abs=1.5)


async def test_what_was_measured_on_a_family_holds_for_its_untried_tasks():
    found = await steps_of([4] * 500 + [1] * 500, 85, ["easy"] * 500 + ["hard"] * 500)
    tasks = [task for draws in found for task in draws]
    assert len(set(tasks)) == 170 and sum(task < 500 for task in tasks) == pytest.approx(
        170 * 0.1 / (0.1 + 0.75**4), abs=4
    )


def test_each_stretch_of_an_epoch_has_every_family_by_its_size():
    families = ["a"] * 10 + ["b"] * 20 + ["c"] * 10
    order = MixedOrder([range(40)], seed=0, families=families)
    epochs = [[order[cursor] for cursor in range(start, start + 40)] for start in (0, 40)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [*range(40)] and epochs[0] != epochs[1]
    assert {"".join(sorted(families[order[cursor + n]] for n in range(4))) for cursor in range(0, 80, 4)} == {"abbc"}


def test_a_family_that_is_forgotten_is_drawn_more_again():
    curriculum = Curriculum(MixedOrder([range(100)], seed=0, families=["one"] * 100))
    taken = []
    for pass_rate in (1, 0, 0, 0):
        curriculum.note(0, pass_rate)
        taken.append(sum(not curriculum.skips(cursor) for cursor in range(100)))
    assert taken == pytest.approx([10, 10, 32, 59], abs=1)


def test_a_family_that_never_succeeds_gets_the_least_share_until_it_does():
    curriculum = Curriculum(MixedOrder([range(100)], seed=0, families=["one"] * 100))
    taken = []
    for pass_rate in [0] * PATIENCE + [0.1]:
        curriculum.note(0, pass_rate)
        taken.append(sum(not curriculum.skips(cursor) for cursor in range(100)))
    assert taken[-3:] == pytest.approx([100, 10, 81], abs=1)


@pytest.mark.parametrize(
    ("results", "taken"), [([0], 8), ([0] * (PATIENCE - 1), 8), ([0] * PATIENCE, 32), ([1, 0], 32)]
)
def test_other_families_get_a_quarter_of_their_share_while_one_waits_for_its_first_success(results, taken):
    order = MixedOrder([range(200)], seed=0, families=["hard", "other"] * 100)
    hard, other = ([cursor for cursor in range(200) if order[cursor] % 2 == parity] for parity in (0, 1))
    curriculum = Curriculum(order)
    curriculum.note(other[0], 0.25)
    for pass_rate in results:
        curriculum.note(hard[0], pass_rate)
    for each in (curriculum, Curriculum(order, curriculum.state())):
        assert sum(not each.skips(cursor) for cursor in other) == pytest.approx(taken, abs=1)


def test_a_family_is_a_value_of_that_column_in_one_environment():
    def key(env, name, **row):
        return family_of(env, Task(name, "", row))

    assert key(0, "a", family="x") == key(0, "b", Family="x") != key(1, "a", family="x")
    assert key(0, "a", family=0) == key(0, "b", family="0")  # as a CSV file has it
    assert key(0, "a", family=1.0) == key(0, "b", family=1) != key(0, "c", family=1.5)
    assert key(0, "a", family="copy") == key(0, "b", family="Copy ") and key(0, "a", family=" ") == key(0, "a")
    assert len({key(0, "a"), key(0, "b"), key(0, "c", family=""), key(0, "d", family=""), key(0, "e", family="a")}) == 5


async def test_drawing_goes_on_when_every_task_is_mastered():
    assert all(len(draws) == 2 for draws in await steps_of([4] * 3, 10))


@pytest.mark.parametrize("drop_equal", [False, True])
async def test_a_restart_at_every_step_changes_no_draw(drop_equal):
    families = ["hopeless", "b", "c", "d", "e"] * 3
    run = partial(steps_of, [0, 1, 2, 3, 4] * 3, 30, families, size=3, drop_equal=drop_equal)
    assert await run() == await run(restart=True)


@pytest.mark.slow
def test_a_run_with_every_way_to_spend_rollouts_resumes_exactly(project, monkeypatch):
    monkeypatch.setattr("atoll.algorithms.replay._was_cut_short", lambda _: False)  # a random model never stops
    project.tasks([{"family": "a"}, {}, {}, {}, {"reward": 0}, {"reward": 1, "family": "b"}] * 3)
    words = ["repeatable=true", "algorithm.name=maxrl", "algorithm.curriculum=true", "algorithm.lr=1e-3"]
    words += ["algorithm.tasks_per_step=4", "algorithm.drop_equal_groups=true", "algorithm.replay=2"]
    words.append("algorithm.replay_temperature=2")
    project.train(*words, "steps=7", f"out={project.folder / 'unbroken'}")
    for steps in (2, 4, 7):
        project.train(*words, f"steps={steps}")
    assert project.state() == project.state(project.folder / "unbroken")

    episodes, steps = project.episodes(), project.events("step")
    assert len({episode.id for episode in episodes}) == len({episode.seed for episode in episodes}) == len(episodes)
    assert steps[2]["replayed"] and steps[4]["replayed"]
    assert steps[-1]["account"]["drawn"] == len({episode.group for episode in episodes})
