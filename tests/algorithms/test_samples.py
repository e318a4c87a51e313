import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.algorithms.samples import attach_advantages, to_samples, with_capped_advantages, without_summaries
from atoll.core.records import Episode, Turn


@st.composite
def episodes(draw):
    """Any forest of turns, and the true prompt of each. No two tokens have the same id."""
    turns, prompts, fresh = [], [], iter(range(10**6))
    for index in range(draw(st.integers(1, 7))):
        parent = draw(st.none() | st.integers(0, index - 1)) if index else None
        before = [] if parent is None else prompts[parent] + turns[parent].completion_ids
        shared = draw(st.just(len(before)) | st.integers(0, len(before)))
        new, sampled = ([next(fresh) for _ in range(draw(st.integers(1, 3)))] for _ in range(2))
        kind, used = draw(st.sampled_from(["act", "summary"])), draw(st.booleans() | st.just(True))
        logprobs, versions = [-token for token in sampled], [(index, len(sampled))]
        turns.append(Turn(parent, shared, new, sampled, logprobs, versions, "", kind=kind, used=used))
        prompts.append(before[:shared] + new)
    return Episode("e", "t", "g", turns=turns), prompts


@given(episodes(), st.booleans())
def test_each_used_token_is_trained_once_after_the_ids_it_was_sampled_after(made, summaries):
    episode, prompts = made
    wanted = [
        (prompts[index] + turn.completion_ids[: n + 1], -token, token, index)
        for index, turn in enumerate(episode.turns)
        for n, token in enumerate(turn.completion_ids)
        if turn.used and (summaries or turn.kind == "act")
    ]
    rows = to_samples(episode if summaries else without_summaries(episode), [each[2] for each in wanted])
    trained = [
        (row.ids[: position + 1], *rest)
        for row in rows
        for position, *rest in zip(row.positions, row.logprobs, row.targets, row.versions, strict=True)
    ]
    assert sorted(trained) == sorted(wanted)


@given(episodes())
def test_advantages_are_kept_on_their_tokens_only_if_they_vary(made):
    episode, trained = made[0], without_summaries(made[0])
    attach_advantages(episode, trained, to_samples(trained, 0.5))
    assert not any(turn.advantages for turn in episode.turns)
    ids = [token for turn in trained.turns if turn.used for token in turn.completion_ids]
    attach_advantages(episode, trained, to_samples(trained, ids))
    wanted = [turn.completion_ids if turn.used and len(ids) > 1 else None for turn in trained.turns]
    assert [turn.advantages for turn in episode.turns] == wanted


def test_a_credit_function_must_give_one_advantage_for_each_token():
    episode = Episode("e", "t", "g", turns=[Turn(None, 0, [1], [2, 3], [0, 0], [(0, 2)], "")])
    with pytest.raises(ValueError, match="2 trained tokens, but 3 advantages"):
        to_samples(episode, [1, 1, 1])


@pytest.mark.parametrize(("advantage", "targets"), [(0.5, [0, 0, 0.5]), (-0.5, [-0.5] * 3)])
def test_a_bad_call_shares_the_blame_and_not_the_credit(advantage, targets):
    bad = Turn(None, 0, [1], [2, 3], [-1, -1], [(0, 2)], "", bad_call=True)
    episode = Episode("e", "t", "g", turns=[bad, Turn(0, 3, [4], [5], [-1], [(0, 1)], "")])
    (sample,) = with_capped_advantages(episode, to_samples(episode, advantage))
    assert sample.targets == targets
