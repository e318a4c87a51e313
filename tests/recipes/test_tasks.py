"""The packaged recipes' tasks."""

import pytest

from atoll.config.identity import digest
from atoll.config.load import load
from atoll.config.plan import Plan
from atoll.core.errors import LimitReached
from atoll.core.records import Task
from atoll.envs.base import Context
from atoll.envs.shell import ShellSettings
from atoll.recipes import files, recall
from tests.support.outside import Trial
from tests.support.sandboxes import KINDS, usable
from tests.support.scripted import ScriptedSampler


def test_the_quickstarts_tasks_are_fixed():
    assert digest([files.train(), files.held_out()]) == "5e97cc520946c572"


def test_held_out_tasks_share_no_instance_and_half_have_new_wordings():
    for key in ("solution", "prompt"):
        assert not {str(task[key]) for task in files.train()} & {str(task[key]) for task in files.held_out()}
    assert [sum(task["new_wording"] for task in tasks) for tasks in (files.train(), files.held_out())] == [0, 65]
    assert len({task["family"] for task in files.held_out()}) == 13


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
async def test_each_solution_passes_and_doing_less_or_more_fails(kind):
    async def reward(row, commands):
        async with environment.open(Task(row["id"], row["prompt"], row)) as session:
            for command in commands:
                await session.act(command)
            return (await session.grade("", None)).reward

    async with ShellSettings(sandbox=usable(kind)).start(Context(1)) as environment:
        for row in files.held_out() + files.train()[::10]:
            tries = [row["solution"], row["solution"][:-1], [*row["solution"], "touch extra"]]
            assert [await reward(row, commands) for commands in tries] == [1, 0, 0], row["id"]


@pytest.mark.slow
@pytest.mark.parametrize(("summary", "reward"), [("PASSWORD", 1), ("A door.", 0), (None, None)])
async def test_only_a_summary_can_carry_the_password_across(tmp_path, summary, reward):
    recipe = load("compaction", {} if summary else {"agent.compaction": None})
    plan = Plan.make(recipe, ("train", "eval"))
    for _, task in plan.tasks["eval"][:16] + plan.tasks["train"][:32]:

        def script(prompt, password=task.data["password"]):
            known = password if password in prompt else "unknown"
            return summary.replace("PASSWORD", known) if "nearly full" in prompt else known

        trial = Trial(tmp_path, [])
        trial.renderer, trial.budget = plan.renderer, plan.budget("eval", 0)
        trial.sampler = ScriptedSampler(plan.renderer, script)
        if summary:
            assert await trial.run(recipe.agent, recipe.envs[0], task) == reward
        else:
            with pytest.raises(LimitReached, match="maximum"):
                await trial.run(recipe.agent, recipe.envs[0], task)
    assert not set(recall.TRAINED.split()) & set(recall.UNSEEN.split())
