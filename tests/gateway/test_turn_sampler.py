import asyncio
from dataclasses import replace

import pytest

from atoll.core.errors import EpisodeFailure, LimitReached
from atoll.core.sampling import derive_seed
from tests.support.chats import recorded, user

HI = [user("hi")]


async def slowly(_):
    await asyncio.sleep(0.001)
    return "word " * 50


async def test_the_budget_decides_how_to_sample():
    policy, episode, sampler = recorded(
        "smollm2", ["a", "b"], seed=7, temperature=0.7, top_p=0.9, top_k=5, max_tokens=9
    )
    sampler.version = 3
    await policy.chat(HI, max_tokens=99)
    await policy.chat([user("other")], max_tokens=4)
    seen = [(r.seed, r.temperature, r.top_p, r.top_k, r.max_tokens) for r in sampler.requests]
    assert seen == [(derive_seed(7, 0), 0.7, 0.9, 5, 9), (derive_seed(7, 1), 0.7, 0.9, 5, 4)]
    assert [turn.versions for turn in episode.turns] == [[(3, 2)], [(3, 2)]]


@pytest.mark.parametrize("echo", [None, 0, 1])
async def test_of_a_repeated_request_only_the_reply_that_the_agent_went_on_with_is_used(echo):
    policy, episode, _ = recorded("smollm2", ["first", "second", "end"], max_turns=1 if echo is None else 2)
    replies = [await policy.chat(HI), await policy.chat(HI)]
    if echo is None:
        assert [turn.used for turn in episode.turns] == [False, True] and policy.answer == "second"
    else:
        await policy.chat([*HI, replies[echo].message, user("more")])
        assert [turn.used for turn in episode.turns] == [echo == 0, echo == 1, True]
        assert episode.turns[2].parent == echo
    assert policy.limit is None


async def test_repeating_a_request_does_not_go_on_for_ever():
    policy, episode, _ = recorded("smollm2", lambda _: "a", max_turns=2)
    with pytest.raises(LimitReached):
        for _ in range(100):
            await policy.chat(HI)
    assert [turn.used for turn in episode.turns] == [False] * 5 + [True]


async def test_a_summary_is_neither_a_turn_nor_the_answer():
    policy, episode, _ = recorded("smollm2", ["notes", "answer", "more notes"], max_turns=1)
    await policy.chat([user("sum up")], kind="summary")
    await policy.chat(HI)
    with pytest.raises(LimitReached):
        await policy.chat([user("again")])
    await policy.chat([user("sum up again")], kind="summary")
    assert (policy.answer, policy.limit) == ("answer", "turns")
    assert [turn.kind for turn in episode.turns] == ["summary", "act", "summary"]


async def test_a_nearly_full_context_gets_a_short_reply_and_an_overflow_an_error():
    size = recorded("smollm2", [])[0].count(HI)
    policy, _, _ = recorded("smollm2", slowly, context=size + 2)
    with pytest.raises(LimitReached, match="maximum"):
        await policy.chat([user("hi " * 9)])
    assert policy.limit == "context"
    reply = await policy.chat(HI)
    assert (reply.finish, reply.completion_tokens, policy.limit) == ("length", 2, None)


@pytest.mark.parametrize(
    ("limits", "lengths", "limit"),
    [({"max_turns": 2}, [10, 10], "turns"), ({"episode_tokens": 25}, [10, 10, 5], "tokens")],
)
async def test_calls_at_once_cannot_overspend(limits, lengths, limit):
    policy, episode, sampler = recorded("smollm2", slowly, max_tokens=10, **limits)
    outcomes = await asyncio.gather(*(policy.chat([user(str(n))]) for n in range(6)), return_exceptions=True)
    assert [len(turn.completion_ids) for turn in episode.turns] == lengths and policy.limit == limit
    assert sum(isinstance(outcome, LimitReached) for outcome in outcomes) == 6 - len(lengths)
    assert len({request.seed for request in sampler.requests}) == len(lengths)


async def test_a_cancelled_call_costs_nothing():
    policy, episode, _ = recorded("smollm2", [asyncio.Future(), "a"], max_turns=1)
    first, second = (asyncio.create_task(policy.chat([user(text)])) for text in "12")
    await asyncio.sleep(0)
    first.cancel()
    assert (await second).content == "a" and len(episode.turns) == 1


@pytest.mark.parametrize("fault", ["no ids", "no logprobs", "raises"])
async def test_a_faulty_sampler_fails_the_episode_and_leaves_no_turn(fault):
    policy, episode, sampler = recorded("smollm2", [{"no ids": [], "no logprobs": "a", "raises": OSError()}[fault]])
    generate = sampler.generate

    async def without_logprobs(request):
        return replace(await generate(request), logprobs=[])

    sampler.generate = without_logprobs
    with pytest.raises(EpisodeFailure) as caught:
        await policy.chat(HI)
    assert caught.value.kind == "sampler" and policy.failure is caught.value and episode.turns == []
