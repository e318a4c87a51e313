import json

import numpy as np
import pytest

from atoll.algorithms.samples import to_samples, value_samples
from atoll.core.errors import UserError
from atoll.core.records import Episode, Turn, experts_from
from atoll.core.sampling import Completion
from atoll.gateway.turn_sampler import _shortened
from atoll.learn.actor import Actor
from atoll.store.episodes import export_episode
from tests.support.mixtures import mixture, own_experts
from tests.support.models import tiny_model
from tests.support.tensors import reference


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return mixture(tmp_path_factory.mktemp("mixture"))


def turn(number, parent, shared, new, sampled):
    """Each row of its experts has the turn's number, and the position."""
    rows = [[[number, position]] for position in range(experts_from(shared), shared + new + sampled - 1)]
    return Turn(parent, shared, [3] * new, [4] * sampled, [0.0] * sampled, [(0, sampled)], "", experts=np.array(rows))


def test_each_token_has_the_experts_of_the_turn_that_predicted_the_next():
    turns = [turn(0, None, 0, 3, 2), turn(1, 0, 5, 1, 2), turn(2, 1, 2, 1, 1), turn(3, 1, 6, 0, 1)]
    episode = Episode("e", "t", "g", reward=1.0, turns=turns)
    samples = to_samples(episode, 1.0)
    assert [sample.experts[:, 0, 0].tolist() for sample in samples] == [
        [0, 0, 0, 0, 1, 1, 1],
        [0, 2, 2],
        [0, 0, 0, 0, 1, 3],
    ]
    assert all(sample.experts[:, 0, 1].tolist() == list(range(len(sample.ids) - 1)) for sample in samples)
    assert all(sample.experts is None for sample in value_samples([episode], 1.0))
    assert "experts" not in json.dumps(export_episode(episode))
    turns[2].experts = None
    assert [sample.experts is None for sample in to_samples(episode, 1.0)] == [False, True, False]


@pytest.mark.parametrize("kept", [1, 3])
def test_a_reply_that_is_cut_loses_the_experts_of_the_rest(kept):
    whole = Completion([1, 2, 3], [0.0] * 3, [(0, 3)], "length", np.arange(7))
    assert _shortened(whole, kept).experts.tolist() == list(range(4 + kept))


@pytest.fixture
def calls(monkeypatch):
    """The samples that go through an actor, by whether that actor trains."""
    seen = {True: [], False: []}

    def check(self, pack, samples, forward=Actor._hidden):
        seen[self.optimizer is not None].extend(samples)
        return forward(self, pack, samples)

    monkeypatch.setattr(Actor, "_hidden", check)
    return seen


@pytest.mark.slow
def test_a_run_replays_by_default_stores_no_experts_and_resumes_without(project, folder, calls):
    project.train(f"model.name={folder}", "steps=1", "algorithm.kl=0.1")
    model = reference(folder)
    assert calls[True] and all(np.array_equal(each.experts, own_experts(model, each.ids)) for each in calls[True])
    assert calls[False] and all(sample.experts is None for sample in calls[False])
    assert all(turn.experts is None for episode in project.episodes() for turn in episode.turns)

    project.train(f"model.name={folder}", "steps=2", "algorithm.kl=0.1", "sampling.routing_replay=false")
    assert [step["gap"]["0"].get("experts") for step in project.events("step")] == [0.0, None]


@pytest.mark.slow
def test_hinted_rows_and_a_teacher_route_for_themselves(project, folder, calls):
    project.tasks([{"hint": "Try.", "reward": 0.0}] * 4)
    project.train(f"model.name={folder}", "steps=1", "hints.rollouts=1", "algorithm.entropy=0.1")
    assert {(bool(each.logprobs), each.experts is not None) for each in calls[True]} == {(True, True), (False, False)}

    calls[True].clear()
    project.train(
        f"model.name={folder}",
        f"out={project.folder / 'other'}",
        "steps=1",
        "algorithm.name=distill",
        "algorithm.on_policy=true",
        f"algorithm.teacher={folder}",
    )
    assert {each.experts is None for each in calls[True]} == {False}
    assert {each.experts is None for each in calls[False]} == {True}


def test_the_key_is_refused_where_it_cannot_hold(project, tmp_path):
    with pytest.raises(UserError, match="not a mixture of experts"):
        project.train("sampling.routing_replay=false")
    phimoe = tiny_model(tmp_path / "phimoe", "phimoe", num_local_experts=4)
    with pytest.raises(UserError, match="routers of PhimoeForCausalLM"):
        project.train(f"model.name={phimoe}", "sampling.routing_replay=true")
