from functools import partial
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.algorithms.grpo import group_relative
from atoll.algorithms.hints import with_hinted
from atoll.algorithms.rloo import leave_one_out
from atoll.core.records import Episode

divided = partial(group_relative, divide=True)


def group(bare, hinted):
    rewards = [*((each, None) for each in bare), *((each, "so") for each in hinted)]
    return [Episode(str(n), "t", "g", reward=reward, hint=hint) for n, (reward, hint) in enumerate(rewards)]


def test_the_baseline_is_that_of_the_unhinted_rollouts():
    assert [*with_hinted([group([0, 0, 0, 0], [1, 0])], divided).values()] == [0, 0, 0, 0, 1, 0]
    assert with_hinted([group([], [1])], divided) == {"0": 0}


rewards = st.lists(st.floats(-2, 2), min_size=1, max_size=5)


@given(rewards, rewards, st.sampled_from([group_relative, divided, leave_one_out]))
def test_hinted_rollouts_change_no_others_advantage(bare, hinted, credit):
    advantages = [*with_hinted([group(bare, hinted)], credit).values()]
    assert advantages[: len(bare)] == [*credit([group(bare, [])]).values()]
    assert advantages[len(bare) :] == pytest.approx([each - fmean(bare) for each in hinted], abs=1e-9)
