import asyncio
import json

import pytest

from atoll.core.sampling import Request
from atoll.model.hardware import Hardware
from atoll.model.network import Network
from tests.sample.test_engine import running
from tests.support.models import tiny_model
from tests.support.tensors import actor, flat_logprobs, reference, sample

ORIGINAL = 16
SHORT_FACTORS, LONG_FACTORS = [1.0, 1.1, 1.2, 1.3], [2.0, 4.0, 8.0, 16.0]
SHORT, LONG = sample(range(3, 13), range(1, 10)), sample(range(20, 70), range(1, 50))


def longrope(folder, model_type, short=SHORT_FACTORS, long=LONG_FACTORS, **options):
    rope = {"rope_type": "longrope", "short_factor": short, "long_factor": long, **options}
    original = {"original_max_position_embeddings": ORIGINAL}
    sizes = {"max_position_embeddings": 64, "num_local_experts": 2}
    return tiny_model(folder, model_type, rope_parameters=rope | original, **original, **sizes)


def expected(folder, row):
    return pytest.approx(flat_logprobs(reference(folder), row.ids, row.positions).tolist(), abs=1e-4)


@pytest.mark.parametrize("model_type", ["phi3", "phimoe", "llama"])  # Llama has the CPU kernels
@pytest.mark.parametrize(("context", "is_long"), [(ORIGINAL, False), (ORIGINAL + 1, True), (None, True)])
async def test_longrope_has_the_factors_of_the_context_whatever_shares_a_pass(tmp_path, model_type, context, is_long):
    factors, scale = (LONG_FACTORS, 1.3) if is_long else (SHORT_FACTORS, 1.1)
    scales = {"short_mscale": 1.1, "long_mscale": 1.3} if model_type == "phimoe" else {}
    folder = longrope(tmp_path / "model", model_type, **scales)
    # transformers is the reference, on the same weights with no choice left to make.
    fixed = longrope(tmp_path / "fixed", model_type, factors, factors, **dict.fromkeys(scales, scale))

    learner = actor(folder, context=context)
    assert learner.score([SHORT]) == [expected(fixed, SHORT)]
    assert learner.score([SHORT, LONG]) == [expected(fixed, SHORT), expected(fixed, LONG)]

    requests = [Request(row.ids, 3, seed=0) for row in (SHORT, LONG)]
    async with running(Network.for_sampling(folder, Hardware("cpu", "fp32"), context=context)) as engine:
        replies = [await engine.generate(requests[0]), *await asyncio.gather(*map(engine.generate, requests))]
    for request, reply in zip([requests[0], *requests], replies, strict=True):
        ids = request.prompt_ids + reply.ids
        assert reply.logprobs == expected(fixed, sample(ids, range(len(request.prompt_ids), len(ids))))


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_dynamic_scaling_does_not_follow_the_longest_row(tmp_path, model_type):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    options = {"rope_parameters": rope}
    if model_type == "gemma3_text":  # it has frequencies for each type of layer
        by_layer = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}, "full_attention": rope}
        options = {"rope_parameters": by_layer, "layer_types": list(by_layer)}
    folder = tiny_model(tmp_path, model_type, max_position_embeddings=ORIGINAL, **options)
    assert actor(folder).score([SHORT, LONG])[0] == expected(folder, SHORT)


def test_the_exported_model_keeps_both_sets_of_factors(tmp_path):
    folder = longrope(tmp_path / "base", "phimoe", short_mscale=1.1, long_mscale=1.3)
    actor(folder).export(tmp_path / "trained")
    before, after = (json.loads((each / "config.json").read_text()) for each in (folder, tmp_path / "trained"))
    assert after["rope_parameters"] == before["rope_parameters"]
