import asyncio
import collections
import contextlib
import platform
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atoll.core.errors import EpisodeFailure, RunError
from atoll.core.sampling import Request
from atoll.model import packed
from atoll.model.compute import Compute
from atoll.sample import kv_cache, tree
from atoll.sample.engine import Engine
from atoll.sample.next_token import _inverse_cdf, sample_next_tokens
from atoll.sample.sequence import Sequence
from tests.support.models import ARCHITECTURES
from tests.support.tensors import actor, flat_logprobs, forest, network, reference, sample

PROMPT = list(range(10, 50))


@contextlib.asynccontextmanager
async def running(net):
    engine = Engine(net, Compute())
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(engine.run())
        yield engine
        task.cancel()


def expected(model, request, completion):
    ids = request.prompt_ids + completion.ids
    return flat_logprobs(model, ids, range(len(request.prompt_ids), len(ids)), request.temperature).tolist()


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("cramped", [False, True])
async def test_logprobs_are_transformers_own_whatever_the_traffic(models, monkeypatch, arch, cramped):
    """Episodes of several turns come and go at random, some cancelled; cramped adds eviction and chunked prompts."""
    if cramped:
        monkeypatch.setattr(tree, "PREFILL_TOKENS", 9)
        monkeypatch.setitem(kv_cache.CALL_COST, "cpu", 0)
    model, rng, done = reference(models(arch)), random.Random(0), []

    async def episode(seed):
        ids = [*PROMPT[: rng.choice([1, 20, 40])], rng.randrange(3, 6)]
        for turn in range(2):
            await asyncio.sleep(rng.random() * 0.01)
            request = Request(ids, rng.randint(1, 6), seed * 10 + turn, rng.choice([0.3, 1.0]), stop_ids=(7, 8, 9))
            done.append((request, await engine.generate(request)))
            ids = ids + done[-1][1].ids + [60, 61]

    async with running(network(models(arch))) as engine:
        engine.decoder.capacity = 70 if cramped else 10_000
        doomed = [asyncio.create_task(engine.generate(Request([*PROMPT, 70 + i], 20, i))) for i in range(2)]
        asyncio.get_running_loop().call_later(0.005, lambda: [task.cancel() for task in doomed])
        await asyncio.gather(*map(episode, range(10)))
    assert len(done) == 20
    for request, completion in done:
        assert completion.logprobs == pytest.approx(expected(model, request, completion), abs=1e-4)
    if cramped and arch != "gemma2":
        assert engine.decoder.trie.slots <= 70


async def test_a_prefix_is_shared_across_a_group_and_across_turns(models):
    async with running(network(models())) as engine:
        group = await asyncio.gather(*(engine.generate(Request(PROMPT, 3, seed)) for seed in range(8)))
        first = engine.decoder.computed_tokens
        assert first <= len(PROMPT) + 8 * 2
        await engine.generate(Request([*PROMPT, *group[0].ids, 5, 6], 1, 0))
        assert engine.decoder.computed_tokens - first == 3


async def test_a_request_joins_a_batch_that_is_running_and_draws_by_its_own_seed(models):
    async with running(network(models())) as engine:
        alone = await engine.generate(Request(PROMPT, 5, 1))
        long = asyncio.create_task(engine.generate(Request(PROMPT[:5], 10_000, 2)))
        await asyncio.sleep(0.02)
        assert (await engine.generate(Request(PROMPT, 5, 1))).ids == alone.ids
        assert not long.done()
        long.cancel()
        assert (await engine.generate(Request(PROMPT, 5, 3))).ids != alone.ids
        assert not engine.decoder.paths


async def test_stop_tokens_end_a_reply_and_are_kept(models):
    async with running(network(models())) as engine:
        free = await engine.generate(Request(PROMPT, 6, 0))
        stopped = await engine.generate(Request(PROMPT, 6, 0, stop_ids=(free.ids[2],)))
    assert (len(free.ids), free.finish, stopped.ids, stopped.finish) == (6, "length", free.ids[:3], "stop")


@pytest.mark.parametrize("arch", ["llama", "qwen3_5"])
async def test_a_reply_spans_a_publication_and_no_old_prefix_is_reused(models, tmp_path, arch):
    learner = actor(models(arch), lr=0.05)
    learner.step(forest())
    learner.export(tmp_path)
    request = Request(PROMPT, 60, 0)
    async with running(network(models(arch))) as engine:
        reply = asyncio.create_task(engine.generate(request))
        while engine.decoder.computed_tokens < len(PROMPT) + 3:
            await asyncio.sleep(0)
        weights = learner.publish(1, [await engine.begin()])
        assert await engine.commit(weights) == weights.hash
        completion = await reply
    (_, old), (version, new) = completion.versions
    assert (version, old + new) == (1, 60)
    before, after = (expected(reference(folder), request, completion) for folder in (models(arch), tmp_path))
    assert completion.logprobs == pytest.approx(before[:old] + after[old:], abs=1e-4)
    assert before[old:] != pytest.approx(after[old:], abs=0.1)


async def test_a_bad_request_fails_alone_and_a_broken_model_stops_the_run(models):
    engine = Engine(network(models()), Compute())
    with pytest.raises(EpisodeFailure, match="beyond the model's 259 tokens"):
        await engine.generate(Request([999], 1, 0))
    engine.network.parameters()["model.norm.weight"].data.fill_(torch.nan)
    waiting = asyncio.create_task(engine.generate(Request(PROMPT, 1, 0)))
    with pytest.raises(RunError, match="not finite"):
        await engine.run()
    waiting.cancel()


def draws(count, **settings):
    sequences = [Sequence(Request([1], 1, seed, **settings)) for seed in range(count)]
    sample_next_tokens([sequences], torch.tensor([[2.0, 1.0, 0.0]]), 0)
    return sequences


@given(st.integers(1, 700), st.integers(0, 999), st.lists(st.floats(2**-53, 1), min_size=1, max_size=4))
def test_the_search_by_stretches_finds_the_token_of_a_plain_running_sum(size, seed, shares):
    # Whole numbers add up exactly, and most are zero.
    weights = (torch.randint(-20, 4, (2, size), generator=torch.Generator().manual_seed(seed))).clamp(min=0).float()
    weights[:, seed % size] = 1
    shares, ends = torch.tensor([shares] * 2), weights.cumsum(-1)
    found, targets = _inverse_cdf(weights, shares), shares * ends[:, -1:]
    assert (weights.gather(1, found) > 0).all()
    assert (ends.gather(1, found) >= targets - 1e-3).all() and (
        (ends - weights).gather(1, found) <= targets + 1e-3
    ).all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
async def test_packed_weights_follow_each_publication(models, monkeypatch, precision):
    monkeypatch.setattr(packed, "SMALLEST", 0)
    learner, request = actor(models("qwen3"), precision, lr=0.05), Request(list(range(3, 203)), 6, 0)
    async with running(learner.network) as engine:
        for version in (1, 2):
            reply = await engine.generate(request)
            [scores] = learner.score([sample(request.prompt_ids + reply.ids, range(200, 206))])
            assert reply.logprobs == pytest.approx(scores, abs=1e-4 if precision == "fp32" else 0.1)
            assert learner.network.packed._copies or precision == "bf16" or platform.machine() != "x86_64"
            learner.step(forest())
            await engine.commit(learner.publish(version, [await engine.begin()]))


def test_logprobs_are_taken_after_temperature():
    assert next(s for s in draws(20, temperature=0.5) if s.ids == [0]).logprobs == pytest.approx([-0.1429], abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.665, 0.245, 0.090]),
        ({"temperature": 0.5}, [0.867, 0.117, 0.016]),
        ({"temperature": 0}, [1, 0, 0]),
        ({"top_k": 2}, [0.731, 0.269, 0]),
        ({"top_p": 0.7}, [0.731, 0.269, 0]),
        ({"top_p": 0.6}, [1, 0, 0]),
    ],
)
def test_tokens_follow_the_distribution(settings, shares):
    counts = collections.Counter(s.ids[0] for s in draws(4000, **settings))
    assert [counts[token] / 4000 for token in range(3)] == pytest.approx(shares, abs=0.025)
