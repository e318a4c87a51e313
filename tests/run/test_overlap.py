"""A synchronous step learns from its finished groups while it waits for a slow one."""

import asyncio
from dataclasses import replace

import pytest

from atoll.learn.actor import Actor
from atoll.rollout.worker import LocalWorker
from atoll.run import overlap

pytestmark = pytest.mark.slow
WORDS = ["steps=1", "algorithm.tasks_per_step=3", "learner.micro_batch_tokens=4"]


@pytest.fixture
def slow_group(monkeypatch):
    """The episodes of the first group wait until the learner has begun on another. They fail if it never does."""
    began, groups = [], []

    async def run_episode(self, env, task, episode, sampler, run=LocalWorker.run_episode):
        groups.append(episode.group)
        async with asyncio.timeout(60):
            while episode.group == groups[0] and not began:
                await asyncio.sleep(0.01)
        await run(self, env, task, episode, sampler)

    def accumulate(self, samples, original=Actor.accumulate):
        original(self, samples)
        began.append(True)

    monkeypatch.setattr(LocalWorker, "run_episode", run_episode)
    monkeypatch.setattr(Actor, "accumulate", accumulate)


@pytest.mark.parametrize("words", ["algorithm.kl=0.1", "algorithm.name=gspo", "algorithm.name=dr_grpo"])
def test_the_gradient_is_that_of_the_whole_step(project, slow_group, monkeypatch, words):
    plain = []

    def step(self, samples, original=Actor.step):
        """Makes the update twice from the same weights. The second has no early work."""
        before = self.read(list(self.shapes()))
        update = original(self, samples)
        self.write(before)
        plain.append(original(self, [replace(sample) for sample in samples]))
        return update

    monkeypatch.setattr(Actor, "step", step)
    project.train(*WORDS, words)
    (event,) = project.events("step")
    assert 0 < event["early_tokens"] < event["computed_tokens"] and plain[0].early_tokens == 0
    assert event["grad_norm"] == pytest.approx(plain[0].grad_norm, rel=1e-4) and event["grad_norm"] > 0


@pytest.mark.parametrize("words", ["repeatable=true", "algorithm.name=reinforce_pp", "learner.micro_batch_tokens=9999"])
def test_nothing_is_early_where_it_would_change_or_slow_the_step(project, monkeypatch, words):
    monkeypatch.setattr(overlap.step, "train_early", lambda *_: pytest.fail("it began early"))
    project.train(*WORDS, "concurrency=4", words)
    assert project.events("step")[0]["early_tokens"] == 0
