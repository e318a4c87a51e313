import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.core.evidence import sign, verify
from atoll.core.records import Episode, Turn

KEY = b"k" * 32


def graded(reward=1.0, output="passed"):
    episode = Episode("e1", "task", "g1", turns=[Turn(None, 0, [1, 2], [3], [-0.5], [(0, 1)], "ls")])
    evidence = sign(episode, KEY, reward=reward, exit_code=0, output=output, task_hash="abc")
    return replace(episode, reward=reward, info={"evidence": json.loads(json.dumps(evidence))})


@given(st.floats(allow_nan=False, allow_infinity=False) | st.integers(0, 1), st.text(st.characters()))
def test_evidence_survives_storage_and_what_is_set_later(reward, output):
    episode = replace(graded(reward, output), step=7, advantage=0.5, status="filtered")
    episode.turns[0].values = [0.1]
    verify(episode, KEY)
    with pytest.raises(ValueError, match="another key"):
        verify(episode, b"other")


@pytest.mark.parametrize("name", ["reward", "exit_code", "output", "task_hash", "episode_hash", "signature", "added"])
def test_altered_evidence_is_refused(name):
    episode = graded()
    episode.info["evidence"][name] = "é"
    with pytest.raises(ValueError, match="altered"):
        verify(episode, KEY)


@pytest.mark.parametrize("info", [{}, {"evidence": "yes"}, {"evidence": {"reward": 1.0}}])
def test_unsigned_evidence_is_refused(info):
    with pytest.raises(ValueError, match="unsigned"):
        verify(replace(graded(), info=info), KEY)


@pytest.mark.parametrize(
    "change",
    [{"id": "e2"}, {"task_id": "other"}, {"group": "g2"}, {"turns": [Turn(None, 0, [1], [2, 3], [0, 0], [], "ls")]}],
)
def test_replayed_evidence_is_refused(change):
    with pytest.raises(ValueError, match="replayed"):
        verify(replace(graded(), **change), KEY)


@pytest.mark.parametrize("reward", [1.0, None])
def test_a_reward_that_differs_from_its_evidence_is_refused(reward):
    with pytest.raises(ValueError, match=r"the evidence has 0\.0"):
        verify(replace(graded(0.0), reward=reward), KEY)


def test_only_an_episode_that_claims_no_reward_needs_no_evidence():
    failed = Episode("e1", "task", "g1", status="failed", failure="grader")
    verify(failed, KEY)
    verify(replace(graded(), status="stale", reward=None), KEY)
    with pytest.raises(ValueError, match="unsigned"):
        verify(replace(failed, reward=1.0), KEY)


def test_an_empty_key_signs_nothing():
    with pytest.raises(ValueError, match="empty key"):
        sign(graded(), b"", reward=1, exit_code=0, output="", task_hash="abc")
