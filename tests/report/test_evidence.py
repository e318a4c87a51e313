"""The numbers that findings quote."""

import math
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.algorithms.grpo import Grpo
from atoll.algorithms.gspo import Gspo
from atoll.algorithms.sao import Sao
from atoll.core.errors import FailureClass
from atoll.core.records import Episode, Sample, Stop
from atoll.learn.losses import masked_share
from atoll.learn.protocol import Update
from atoll.report.findings import NewFindings, diagnose
from atoll.report.findings.held_out import tasks_needed
from atoll.report.rollout_metrics import summarise
from atoll.report.statistics import gain_interval


@pytest.mark.parametrize(
    ("algorithm", "sign", "gaps", "share"),
    [
        (Grpo(epochs=2), 1.0, [0.7, 0.1], 0.5),  # the ratio has risen past 1.2, with the advantage
        (Grpo(epochs=2), -1.0, [0.7, 0.1], 0.0),  # against the advantage, it keeps its gradient
        (Grpo(epochs=2), -1.0, [-0.45, -2.0], 1.0),
        (Gspo(epochs=2), 1.0, [0.1, 0.0], 1.0),  # one ratio for the whole row
        (Gspo(epochs=2), 1.0, [0.1, -0.45], 0.0),
        (Sao(), -1.0, [3.0, 0.7], 0.5),  # masked on both sides, whatever the sign
        (Sao(), 1.0, [-2.0, 3.0], 1.0),
        (Sao(), 0.0, [-2.0, 3.0], None),
    ],
)
def test_the_masked_share_follows_each_methods_clipping(algorithm, sign, gaps, share):
    batch = [Sample([0] * 3, [1, 2], [-4.0] * 2, [sign] * 2, [0] * 2, old=[-4.0] * 2)] * 70
    update = Update(0.0, 0.0, None, 0, 0, 0, {index: [-4.0 + gap for gap in gaps] for index in range(70)})
    assert masked_share(algorithm.preset_loss(), [batch], [update]) == share


@pytest.mark.parametrize("differences", [[1, 0, -1, 0.5, 0], [0.25, -0.25, 0, 0], [0.25, 0, 0, 0]])
def test_as_many_tasks_as_are_asked_for_mostly_decide(differences):
    rng, needed = np.random.default_rng(0), tasks_needed(differences)

    def decided(count):
        intervals = [gain_interval(rng.choice(differences, count).tolist()) for _ in range(60)]
        return sum(low > 0 or -0.05 < low < high < 0.05 for low, high in intervals) / len(intervals)

    assert decided(needed) >= 0.7 > decided(math.ceil(needed / 5))


def episode(group, reward, failure, stop):
    if failure:
        return Episode("e", "t", group, group[0], status="failed", failure=failure, detail="{} {0}")
    return Episode("e", "t", group, group[0], reward=reward, success=reward == 1, stop=stop, advantage=reward)


EPISODES = st.builds(
    episode,
    st.sampled_from(["a1", "a2", "b1"]),
    st.sampled_from([None, -1, 0, 1]),
    st.sampled_from([None] * 7 + [*get_args(FailureClass)]),
    st.sampled_from(get_args(Stop)),
)


@given(st.lists(st.tuples(st.lists(EPISODES, max_size=5), st.sampled_from([None, "no gradient"])), max_size=6))
def test_whatever_the_episodes_each_finding_is_told_once_and_names_its_setting(steps):
    identity = {"envs": [{}, {}], "algorithm": {"name": "grpo"}}
    events, early, told = (
        [{"type": "start", "precision": "fp32", "identity": identity, "env_names": [*"ab"]}],
        NewFindings(),
        [],
    )
    for number, (episodes, skipped) in enumerate(steps * 4, 1):
        facts = {"type": "step", "step": number, "skipped": skipped, "gap": {}, "account": {"stale": 0, "drawn": 0}}
        events.append(facts | summarise(episodes * 4))
        told += early(events)
    assert len({(each.code, each.about) for each in told}) == len(told)
    assert all((each.setting or "") in each.message for each in told + diagnose(events, {}, True, None))
