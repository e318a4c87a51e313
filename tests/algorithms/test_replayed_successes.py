"""Which successes are trained again, and the gradient that they add."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from atoll.algorithms.replay import Replay
from atoll.algorithms.samples import attach_advantages, attached_advantages, to_samples
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.core.errors import UserError
from atoll.core.records import Episode, Turn


def group(family, name, successes, size=4):
    """The first successes have the longest replies."""
    turns = [[Turn(None, 0, [1], [2] * (size - n), [-1.0] * (size - n), [(0, size - n)], "")] for n in range(size)]
    episodes = [Episode(f"{name}.{n}", family, name, success=n < successes, turns=turns[n]) for n in range(size)]
    return [replace(episode, advantage=1 if episode.success else -1) for episode in episodes]


def chosen(replay, fresh=()):
    return [episode.id for episode in replay.choose(fresh)]


@pytest.fixture
def replay():
    return Replay(2, lambda episode: episode.task_id)


def test_the_shortest_of_a_rare_groups_best_is_trained_for_three_steps_with_a_ratio_of_1(replay):
    replay.note(1, group("a", "rare", 2) + group("b", "common", 3) + group("c", "none", 0))
    (episode,) = replay.choose([])
    assert (episode.advantage, episode.turns[0].logprobs, episode.turns[0].versions) == (1, [], [])
    found = []
    for step in range(2, 6):
        found.append(chosen(replay))
        replay.note(step, group("a", "later", 0))
    assert found == [["rare.1"]] * 3 + [[]]


def test_a_newer_success_of_the_family_takes_its_place(replay):
    replay.note(1, group("a", "old", 1) + group("b", "other", 1))
    assert chosen(replay, group("a", "new", 3)) == ["other.0"]
    replay.note(2, group("a", "new", 3) + group("b", "newer", 2))
    assert chosen(replay) == ["newer.1"]


def test_the_rarest_come_first_up_to_the_limit(replay):
    replay.note(1, group("a", "half", 2) + group("b", "eighth", 1, size=8) + group("c", "quarter", 1))
    assert chosen(replay) == ["eighth.0", "quarter.0"]


@pytest.mark.parametrize("change", [{"hint": "so"}, {"advantage": None}, {"advantage": -0.1}, {"parent": "x"}])
def test_only_a_success_of_the_policys_own_that_was_reinforced_is_kept(replay, change):
    episodes = group("a", "rare", 1)
    vars(episodes[0]).update(change)
    replay.note(1, episodes)
    assert chosen(replay) == []


def test_a_success_with_a_reply_that_was_cut_short_is_not_repeated(replay):
    episodes = group("a", "rare", 2) + group("b", "lone", 1)
    episodes[1].turns[0].finish = episodes[4].turns[0].finish = "length"
    replay.note(1, episodes)
    assert chosen(replay) == ["rare.0"]


def test_a_replayed_episode_keeps_the_advantage_of_each_turn():
    turns = [Turn(None, 0, [1], [2], [-1.0], [], ""), Turn(0, 2, [3], [4, 5], [-1.0, -1.0], [], "")]
    episode = Episode("e", "t", "g", turns=turns)
    for targets in ([-0.5, 2.0, 2.0], 3.0):
        for turn in turns:
            turn.advantages = None
        attach_advantages(episode, episode, to_samples(episode, targets))
        assert attached_advantages(episode) == targets


def logprobs(model, ids, count):
    """Those of the last `count` ids."""
    ids = torch.tensor(ids)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[-count:, 0]


def policy_loss(model, episodes):
    turns = [(episode, index, turn) for episode in episodes for index, turn in enumerate(episode.turns)]
    total = sum(
        -episode.advantage * logprobs(model, episode.prompt_ids(index) + turn.completion_ids, len(turn.logprobs)).sum()
        for episode, index, turn in turns
    )
    return total / sum(len(turn.logprobs) for _, _, turn in turns)


def gradient_norm(model, loss):
    loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()


@pytest.mark.parametrize("name", ["grpo", "cispo"])
def test_a_replayed_episode_adds_the_gradient_that_it_had(project, models, monkeypatch, name):
    monkeypatch.setattr("atoll.algorithms.replay._was_cut_short", lambda _: False)  # a random model never stops
    project.train("algorithm.replay=1", "algorithm.lr=0", "algorithm.group_size=8", f"algorithm.name={name}")
    first, second = ([episode for episode in project.episodes() if episode.step == step] for step in (1, 2))
    kept = Replay(1, lambda episode: episode.task_id)
    kept.note(1, first)
    (again,) = [episode for episode in first if episode.id in chosen(kept)]
    model = AutoModelForCausalLM.from_pretrained(models(), dtype=torch.float32)
    steps = project.events("step")
    assert steps[1]["grad_norm"] == pytest.approx(gradient_norm(model, policy_loss(model, [*second, again])), rel=1e-4)
    assert [(step["replayed"], step["episodes"]) for step in steps] == [(0, 16), (1, 16)]


def test_replay_is_refused_with_groups_of_one(project):
    with pytest.raises(UserError, match="replay has no effect with groups of 1"):
        load(project.path, parse_overrides(["algorithm.replay=2", "algorithm.group_size=1"]))
