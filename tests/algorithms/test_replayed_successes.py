"""Which successes are trained again, and the gradient that they add."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from atoll.algorithms.credit import EQUAL
from atoll.algorithms.replay import CHOICES, STEPS, Replay
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.core.errors import UserError
from atoll.core.records import Episode, Turn


def group(family, name, successes, size=4):
    """The later an episode, the likelier its reply."""
    turns = [[Turn(None, 0, [1], [2], [n - size], [(0, 1)], "")] for n in range(size)]
    return [
        Episode(f"{name}.{n}", family, name, reward=float(n < successes), success=n < successes, turns=turns[n])
        for n in range(size)
    ]


def chosen(replay):
    return sorted(episode.id for episode in replay.choose())


@pytest.fixture
def replay():
    return Replay(2, lambda episode: episode.task_id)


def test_the_likeliest_success_of_a_group_is_trained_with_a_ratio_of_1(replay):
    replay.note(1, group("a", "some", 2) + group("b", "all", 4) + group("c", "none", 0))
    assert chosen(replay) == ["all.3", "some.1"]
    assert all(episode.turns[0].logprobs == episode.turns[0].versions == [] for episode in replay.choose())


def test_a_higher_reward_counts_before_likelihood(replay):
    episodes = group("a", "all", 4)
    episodes[1].turns[0].reward = 0.1
    replay.note(1, episodes)
    assert chosen(replay) == ["all.1"]


@pytest.mark.parametrize("marks", [{}, {"dropped": "filtered", "rejected": EQUAL}])
def test_a_family_that_was_forgotten_is_replayed_in_every_step_until_its_success_is_too_old(replay, marks):
    def equal_group(name, successes):
        return [replace(episode, **marks) for episode in group("a", name, successes)]

    replay.note(1, equal_group("solved", 4))
    found = []
    for step in range(2, STEPS + 2):
        others = [episode for family in "bcdef" for episode in group(family, f"{family}{step}", 4)]
        replay.note(step, equal_group(f"a{step}", 0) + others)
        found.append(chosen(replay))
    assert ["solved.3" in ids for ids in found] == [True] * (STEPS - 1) + [False]
    assert all(len(ids) == 2 for ids in found)


def test_solved_families_take_turns_each_with_one_of_its_latest_successes(replay):
    counts = Counter()
    for step in range(100, 400):
        replay.note(step, [episode for family in "abc" for episode in group(family, f"{family}{step}", 4)])
        ids = chosen(replay)
        assert len({each[0] for each in ids}) == 2
        counts.update((each[0], step - int(each[1:4])) for each in ids)
    assert set(counts) == {(family, age) for family in "abc" for age in range(CHOICES)}
    assert min(counts.values()) > 25  # each is expected 50 times


@pytest.mark.parametrize("change", [{"hint": "so"}, {"dropped": "filtered"}, {"dropped": "stale"}, {"parent": "x"}])
def test_only_a_success_of_the_policys_own_that_was_trained_is_kept(replay, change):
    episodes = group("a", "rare", 1)
    vars(episodes[0]).update(change)
    replay.note(1, episodes)
    assert chosen(replay) == []


def test_a_success_with_a_reply_that_was_cut_short_is_not_repeated(replay):
    episodes = group("a", "rare", 2) + group("b", "lone", 1)
    episodes[1].turns[0].finish = episodes[4].turns[0].finish = "length"
    replay.note(1, episodes)
    assert chosen(replay) == ["rare.0"]


def logprobs(model, episode, temperature):
    """Those of all its sampled tokens."""
    found = []
    for index, turn in enumerate(episode.turns):
        ids = torch.tensor(episode.prompt_ids(index) + turn.completion_ids)
        table = (model(ids[None]).logits[0, :-1] / temperature).log_softmax(-1)
        found.append(table.gather(1, ids[1:, None])[-len(turn.completion_ids) :, 0])
    return torch.cat(found)


@pytest.mark.parametrize(("name", "temperature"), [("grpo", None), ("maxrl", 2), ("cispo", 0.5)])
def test_a_replayed_success_adds_its_gradient_at_its_own_temperature(project, models, monkeypatch, name, temperature):
    monkeypatch.setattr("atoll.algorithms.replay._was_cut_short", lambda _: False)  # a random model never stops
    words = ["algorithm.replay=3", "algorithm.lr=0", "algorithm.group_size=8", "sampling.temperature=0.9"]
    words += [f"algorithm.replay_temperature={temperature}"] if temperature else []
    project.train(*words, f"algorithm.name={name}")
    kept = Replay(3, lambda episode: episode.task_id)
    for step in (1, 2):
        fresh = [episode for episode in project.episodes() if episode.step == step]
        kept.note(step, fresh)
    again = kept.choose()
    assert len(again) < 4 and {episode.step for episode in again} == {1, 2}

    model = AutoModelForCausalLM.from_pretrained(models(), dtype=torch.float32)
    terms = [episode.advantage * logprobs(model, episode, 0.9) for episode in fresh]
    terms += [8 * logprobs(model, episode, temperature or 0.9) for episode in again]
    (-torch.cat(terms).mean()).backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()
    second = project.events("step")[1]
    assert second["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert (second["replayed"], second["episodes"]) == (len(again), 16)
    assert second["gap"]["0"]["max"] < 1e-3


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["algorithm.replay=2", "algorithm.group_size=1"], "replay has no effect with groups of 1"),
        (["algorithm.replay_temperature=2"], "replay_temperature has no effect without replay"),
    ],
)
def test_keys_that_would_have_no_effect_are_refused(project, words, told):
    with pytest.raises(UserError, match=told):
        load(project.path, parse_overrides(words))


def test_a_resume_does_without_a_lost_file_of_episodes(project):
    project.train("algorithm.replay=2", "steps=1")
    (project.out / project.events("step")[0]["file"]).unlink()
    project.train("algorithm.replay=2", "steps=2")
    assert [step["step"] for step in project.events("step")] == [1, 2]


@pytest.mark.parametrize("word", ["algorithm.replay=2", "algorithm.curriculum=true"])
def test_a_resume_may_not_change_what_counts_as_a_success(project, word):
    project.train(word, "steps=1")
    with pytest.raises(UserError, match=r"envs.0.threshold was 0.6, now 0.5"):
        project.train(word, "steps=2", "envs.0.threshold=0.5")
