from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.algorithms.credit import returns
from atoll.algorithms.dapo import Dapo
from atoll.algorithms.gigpo import group_in_group
from atoll.algorithms.grpo import group_relative
from atoll.algorithms.maxrl import relative_to_mean
from atoll.algorithms.ppo import from_critic, gae
from atoll.algorithms.reinforce_pp import whitened
from atoll.algorithms.rloo import leave_one_out
from atoll.algorithms.samples import attach_values, to_samples
from atoll.core.records import Episode, Turn

PUBLISHED = [0.312963, 0.255556, 0.666667, 0.2]


def group(name, rewards):
    return [Episode(f"{name}{n}", name, name, reward=reward) for n, reward in enumerate(rewards)]


def turn(parent, shared, new, sampled):
    return Turn(parent, shared, [7] * new, [8] * sampled, [-1.0] * sampled, [(0, sampled)], "")


@given(st.randoms(use_true_random=False))
def test_each_group_has_its_own_baseline_in_any_order(rng):
    groups = [group("a", [0, 1, 0, 1]), group("b", [5, 5, 5]), group("c", [1, 1, 0, 0]), group("d", [3])]
    advantages = group_relative([rng.sample(each, len(each)) for each in rng.sample(groups, 4)])
    assert [[advantages[e.id] for e in each] for each in groups] == [
        [-0.5, 0.5, -0.5, 0.5],
        [0, 0, 0],
        [0.5, 0.5, -0.5, -0.5],
        [0],
    ]


@given(st.floats(-1e6, 1e6), st.integers(1, 9), st.booleans())
def test_equal_rewards_give_exactly_zero(reward, size, divide):
    assert set(group_relative([group("a", [reward] * size)], divide).values()) == {0}


def test_dividing_by_the_deviation():
    assert [*group_relative([group("a", [1, 0, 0, 0])]).values()] == [0.75, -0.25, -0.25, -0.25]
    divided = group_relative([group("a", [1, 0, 0, 0])], divide=True)
    assert [*divided.values()] == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-3)


def test_an_episode_in_three_branches_has_one_vote():
    won, lost = group("a", [1, 0])
    won.turns, lost.turns = [turn(None, 0, 2, 1) for _ in range(3)], [turn(None, 0, 2, 1)]
    advantages = group_relative([[won, lost]])
    assert [row.targets for e in (won, lost) for row in to_samples(e, advantages[e.id])] == [[0.5]] * 3 + [[-0.5]]


@pytest.mark.parametrize(
    ("turns", "scores"),
    [
        ([(None, 0, 3, 4)], [[0.5, 0.6, 0.3, 0.8]]),
        ([(None, 0, 3, 2), (0, 5, 50, 2)], [[0.5, 0.6, 0.3, 0.8]]),
        ([(None, 0, 3, 2), (0, 1, 9, 2)], [[0.5, 0.6], [0.3, 0.8]]),
    ],
    ids=["one turn", "across an observation", "across a compaction"],
)
def test_length_adaptive_gae_runs_over_sampled_tokens_alone(turns, scores):
    episode = Episode("e", "t", "g", reward=1, turns=[turn(*each) for each in turns])
    attach_values([episode], scores)
    rows = to_samples(episode, from_critic([[episode]])["e"])
    assert [target for row in rows for target in row.targets] == pytest.approx(PUBLISHED, abs=1e-6)
    assert returns(episode) == [1, 1, 1, 1]


def test_observations_are_not_discounted():
    episode = Episode("e", "t", "g", reward=1, turns=[turn(None, 0, 1, 1), turn(0, 2, 2, 1)])
    attach_values([episode], [[0, 0]])
    assert from_critic([[episode]], lam=1, gamma=0.5)["e"] == returns(episode, 0.5) == [0.5, 1]


@given(st.lists(st.floats(-2, 2), min_size=1, max_size=20), st.floats(-2, 2))
def test_at_lambda_one_the_advantage_is_the_reward_less_the_value(values, reward):
    rewards = [0] * (len(values) - 1) + [reward]
    assert gae(values, rewards, 1) == pytest.approx([reward - value for value in values], abs=1e-9)


def test_rloo_leaves_the_episode_out_and_a_group_of_one_gets_zero():
    found = leave_one_out([group("a", [1, 0, 0, 0]), group("b", [1, 0]), group("c", [3])])
    assert [*found.values()] == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3, 1, -1, 0])


def played(name, reward, *turns):
    """Each turn is one token, with what the environment then said and paid."""
    made = [replace(turn(None, 0, 2, 1), observation=seen, reward=paid) for seen, paid in turns]
    return Episode(name, "t", "g", reward=reward, turns=made)


def test_reinforce_pp_whitens_over_the_step_and_a_turn_keeps_only_later_rewards():
    found = whitened([[played("a", 1, ("", 1), ("", 0))], [played("b", 0, ("", 0))], [played("c", 1, ("", 0))]])
    assert [*found["a"], *found["b"], *found["c"]] == pytest.approx([1, 0, -1, 0], abs=1e-3)
    assert whitened([[played("a", 5, ("", 0))]]) == {"a": [0]}


def test_gigpo_compares_turns_that_followed_the_same_observation():
    won, lost = played("won", 1, ("door", 0), ("", 0)), played("lost", 0, ("door", 0), ("", 0))
    found = group_in_group([[won, lost, played("away", 0, ("wall", 0), ("", 0))]])
    assert found["won"] == pytest.approx([2 / 3 + 0.95 * 2 / 3, 2 / 3 + 0.5])
    assert found["lost"] == pytest.approx([-1 / 3 - 0.95 / 3, -1 / 3 - 0.5])
    assert found["away"] == pytest.approx([-1 / 3 - 0.95 / 3, -1 / 3])


def test_dapo_penalises_the_last_fifth_of_the_limit():
    episodes = [Episode(str(n), "t", "g", reward=1, turns=[turn(None, 0, 1, n)]) for n in (2, 8, 9, 10)]
    for margin, expected in [(0.2, [0.375, 0.375, -0.125, -0.625]), (0, [0] * 4)]:
        credit = Dapo(divide_by_std=False, length_margin=margin).build_credit(10)
        assert [*credit([episodes]).values()] == pytest.approx(expected)


def test_a_critic_sees_a_turns_reward_on_its_last_token():
    episode = Episode("e", "t", "g", reward=1, turns=[replace(turn(None, 0, 1, 2), reward=4), turn(0, 3, 2, 1)])
    attach_values([episode], [[0, 0, 0]])
    assert from_critic([[episode]], lam=1, gamma=0.5)["e"] == returns(episode, 0.5) == [2.25, 4.5, 1]


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([1, 0, 0, 0], [3, -1, -1, -1]),
        ([0, 0], [0, 0]),
        ([2, 2], [0, 0]),
        ([1, -1, -1, -1], [1.5, -0.5, -0.5, -0.5]),
        ([-0.999, -1.001], [0.001, -0.001]),
        ([1], [0]),
    ],
)
def test_maxrl_divides_by_the_mean(rewards, expected):
    assert [*relative_to_mean([group("a", rewards)]).values()] == pytest.approx(expected)
