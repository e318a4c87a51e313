import asyncio
import copy

import numpy as np
import pytest
import torch

from atoll.core.sampling import Request
from atoll.model.compute import Compute
from atoll.model.weights import Weights
from atoll.sample import tree
from atoll.sample.engine import Engine
from tests.sample.test_engine import PROMPT, running
from tests.support.mixtures import mixture, own_experts
from tests.support.tensors import network, reference

DECODERS = {"qwen3_moe": "TreeDecoder", "qwen3_5_moe_text": "HybridDecoder", "gpt_oss": "RowDecoder"}


@pytest.fixture(scope="module", params=DECODERS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory, family):
    return mixture(tmp_path_factory.mktemp(family), family)


async def test_each_token_has_its_experts_whether_computed_or_cached(folder, family, monkeypatch):
    monkeypatch.setattr(tree, "PREFILL_TOKENS", 16)
    model = reference(folder)

    async def ask(ids, seed, start):
        completion = await engine.generate(Request(ids, 2 + seed, seed, experts_from=start))
        if start is None:
            assert completion.experts is None
        else:
            assert completion.experts.dtype == np.uint8
            assert np.array_equal(completion.experts, own_experts(model, ids + completion.ids)[start:])
        return ids + completion.ids

    async with running(network(folder)) as engine:
        assert type(engine.decoder).__name__ == DECODERS[family]
        first, *_ = await asyncio.gather(ask(PROMPT, 0, None), ask(PROMPT, 1, 0), ask(PROMPT[:9], 2, 8))
        before = engine.decoder.computed_tokens
        await asyncio.gather(ask([*first, 60, 61], 1, 0), ask(PROMPT, 2, 20))
        assert family == "gpt_oss" or engine.decoder.computed_tokens - before < 20


async def test_tokens_keep_the_experts_that_sampled_them_when_the_weights_change(folder):
    old = reference(folder)
    new = copy.deepcopy(old)
    changed = {name: weight for name, weight in new.named_parameters() if name.endswith(("r.weight", ".gate.weight"))}
    with torch.no_grad():
        for name in changed:
            changed[name].neg_()

    async with running(network(folder)) as engine:
        reply = asyncio.create_task(engine.generate(Request(PROMPT, 12, 0, experts_from=0)))
        while not engine.decoder.computed_tokens:
            await asyncio.sleep(0)
        (await engine.begin())(changed)
        await engine.commit(Weights(1, "", []))
        completion = await reply

    (_, early), (_, late) = completion.versions
    ids, cut = PROMPT + completion.ids, len(PROMPT) + early - 1
    assert np.array_equal(completion.experts[:cut], own_experts(old, ids)[:cut])
    assert np.array_equal(completion.experts[cut:], own_experts(new, ids)[cut:]) and late
    assert not np.array_equal(own_experts(old, ids)[:cut], own_experts(new, ids)[:cut])


def test_nothing_is_recorded_with_replay_off(folder):
    assert Engine(network(folder), Compute(), routing_replay=False).decoder.routers is None
