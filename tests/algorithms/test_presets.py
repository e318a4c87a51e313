"""Each preset and option, through whole runs of a tiny model."""

import json
import math
from contextlib import asynccontextmanager

import httpx
import pytest

import atoll
from atoll.algorithms.grpo import Grpo
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.core.errors import UserError
from tests.support.outside import ROOT

OWN = ROOT / "examples/own"


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        *(f"algorithm.name={name}" for name in ("dapo", "dr_grpo", "rloo", "maxrl", "reinforce_pp", "gigpo")),
        "algorithm.name=gspo algorithm.mini_batches=2",
        "algorithm.name=cispo algorithm.mini_batches=2",
        f"algorithm.credit={OWN}/ranked.py:credit algorithm.loss={OWN}/ranked.py:loss algorithm.epochs=2",
    ],
    ids=["dapo", "dr_grpo", "rloo", "maxrl", "reinforce_pp", "gigpo", "gspo", "cispo", "the example"],
)
def test_each_preset_learns(project, words):
    project.hold_out(8)
    report = project.train("steps=10", "repeatable=true", "algorithm.tasks_per_step=4", *words.split())
    assert report.reward_after > report.reward_before + 0.1


def test_the_example_recipe_names_its_own_code():
    assert load(OWN / "recipe.toml").algorithm.loss == f"{OWN}/ranked.py:loss"


@pytest.mark.parametrize(("shape", "quarter"), [("linear", 0.75), ("cosine", (1 + math.sqrt(0.5)) / 2)])
def test_a_decay_follows_the_warm_up_and_stays_at_a_tenth(shape, quarter):
    schedule = Grpo(lr_warmup=1, lr_decay=shape, lr_decay_updates=4).schedule
    assert [*map(schedule, (0, 1, 2, 3, 5, 99))] == pytest.approx([0.5, 1, 0.1 + 0.9 * quarter, 0.55, 0.1, 0.1])


@pytest.mark.slow
def test_a_decay_and_mini_batches_survive_a_resume_that_changes_steps(project):
    words = ["repeatable=true", "algorithm.lr_decay=cosine", "algorithm.lr_decay_updates=6", "algorithm.mini_batches=2"]
    project.train("steps=4", *words)
    for steps in (2, 4):
        project.train(f"steps={steps}", f"out={project.folder / 'twice'}", *words)
    project.train("steps=4", f"out={project.folder / 'bounded'}", "algorithm.bounds=[0.99,1.01]", *words)
    assert project.state(project.folder / "twice") == project.state() != project.state(project.folder / "bounded")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bounds=[0.5,2]", "bounds has no effect with one update a step"),
        ("bounds=[0.2,0.28] epochs=2", "ratios on either side of 1"),
        ("lr_decay=linear", "go together"),
        ("lr_decay=linear lr_decay_updates=5 lr_half_life=2", "lr_half_life has no effect"),
        ("mini_batches=3", "more than the 2 tasks"),
        ("name=dapo group_size=1", "would drop every group of 1"),
        ("name=gigpo gamma=0.5 credit=m:f", "gamma has no effect with your own credit"),
        ("name=rloo divide_by_std=true", "divide_by_std has no effect here"),
    ],
)
def test_options_that_cannot_work_are_refused(project, words, message):
    with pytest.raises(UserError, match=message):
        load(project.path, parse_overrides(f"algorithm.{word}" for word in words.split()))


class Paid(atoll.Session):
    """Pays for each reply or call by its length. The grader gives nothing."""

    def __init__(self, task):
        self.messages, self.broken = task.messages(), task.data.get("broken")

    async def act(self, reply):
        return atoll.Observation("more", reward=math.nan if self.broken else len(reply))

    async def call(self, name, arguments):
        return await self.act(arguments["reply"])

    async def grade(self, reply, episode):
        return 0


class Paying:
    @asynccontextmanager
    async def open(self, task):
        yield Paid(task)


async def over_http(job):
    async with httpx.AsyncClient(headers={"authorization": f"Bearer {job.api_key}"}, timeout=300) as client:
        asked = {"messages": [{"role": "user", "content": "go"}]}
        answer = (await client.post(f"{job.openai_base_url}/chat/completions", json=asked)).json()
        call = {"name": "say", "arguments": {"reply": answer["choices"][0]["message"]["content"]}}
        seen = await client.post(f"{job.openai_base_url.removesuffix('/v1')}/episode/call", json=call)
    assert json.loads(seen.text) == {"text": "more", "done": False}


@pytest.mark.slow
@pytest.mark.parametrize("words", ["", f"agent.kind=function agent.function={__file__}:over_http"], ids=["", "http"])
def test_a_turns_reward_counts_in_the_advantage_and_not_in_the_grade(project, words):
    project.tasks([{}, {}, {"broken": True}])
    project.train(f"envs.0.kind={__file__}:Paying", "algorithm.drop_equal_groups=true", *words.split())
    graded = [episode for episode in project.episodes() if episode.status == "ok" and not episode.dropped]
    assert {episode.crash for episode in project.episodes()} == {None, "environment"}
    for episode in graded:
        assert episode.reward == 0 and [turn.reward for turn in episode.turns] == [len(t.text) for t in episode.turns]
        totals = {each.id: sum(turn.reward for turn in each.turns) for each in graded if each.group == episode.group}
        assert episode.advantage == pytest.approx(totals[episode.id] - sum(totals.values()) / len(totals))
    assert any(episode.advantage for episode in graded)
