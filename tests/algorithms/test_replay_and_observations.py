"""Which successes are trained again, and the gradient that they and the observations add."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from atoll.algorithms.observations import with_observations
from atoll.algorithms.replay import Replay
from atoll.algorithms.samples import attach_advantages, attached_advantages, to_samples
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.core.errors import UserError
from atoll.core.images import ImageSpan
from atoll.core.records import Episode, Sample, Turn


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


def test_an_observation_is_what_extends_a_reply_without_its_images():
    turns = [Turn(None, 0, [1, 2], [3], [], [], ""), Turn(0, 3, [4, 5, 6, 7], [8], [], [], "")]
    turns[1].images = [ImageSpan(4, 6, None)]
    turns += [Turn(1, 2, [9], [3], [], [], ""), Turn(1, 8, [9], [3], [], [], "", kind="summary")]
    policy = Sample([1, 2, 3], [2], [-1.0], [1.0], [0])
    kept, observed = with_observations([policy], [Episode("e", "t", "g", turns=turns)], 0.1)
    assert (observed.ids, observed.positions, observed.targets) == ([1, 2, 3, 4, 5, 6, 7], [3, 6], [0.1, 0.1])
    assert (kept.weight, observed.weight) == (3, 1.5)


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


@pytest.mark.parametrize("row", [{}, {"reward": 0}])
def test_the_loss_on_observations_adds_their_mean_cross_entropy(project, models, row):
    project.tasks([row] * 4)
    project.train("algorithm.observation_loss=0.3", "steps=1")
    episodes = project.episodes()
    model = AutoModelForCausalLM.from_pretrained(models(), dtype=torch.float32)
    observed = [logprobs(model, episode.prompt_ids(1), len(episode.turns[1].new_ids)) for episode in episodes]
    loss = policy_loss(model, episodes) - 0.3 * torch.cat(observed).mean()
    (step,) = project.events("step")
    assert step["grad_norm"] == pytest.approx(gradient_norm(model, loss), rel=1e-4)
    assert step["gap"]["0"]["max"] < 1e-4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algorithm.replay=2 algorithm.group_size=1", "replay has no effect with groups of 1"),
        ("algorithm.observation_loss=0.1 algorithm.kl=0.1", "cannot go with kl"),
    ],
)
def test_keys_that_cannot_work_are_refused(project, words, message):
    with pytest.raises(UserError, match=message):
        load(project.path, parse_overrides(words.split()))
