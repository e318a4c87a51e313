"""Images in the sampler and the learner, against transformers' own processors and forward passes."""

import asyncio
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atoll.algorithms.sft import cross_entropy
from atoll.core.errors import RunError, UserError
from atoll.core.images import Image, ImageSpan
from atoll.core.records import Sample
from atoll.core.sampling import Request
from atoll.core.vision import Layout, VisionSettings
from atoll.learn.pack import pack_trees
from atoll.model import tower
from atoll.model.settings import LoraSettings
from atoll.sample import tree
from tests.sample.test_engine import running
from tests.support.ranks import Case
from tests.support.seeing import SEERS, Reference, gallery, noise, prompt, seeing, table
from tests.support.tensors import actor, gradients, shake

THAWED = VisionSettings(frozen=False)


@pytest.fixture(autouse=True)
def no_features_from_other_tests():
    tower._FROZEN_CACHES.clear()


@pytest.mark.slow
@pytest.mark.parametrize("arch", SEERS)
async def test_sampler_and_learner_give_transformers_logprobs(seers, monkeypatch, arch):
    monkeypatch.setattr(tree, "PREFILL_TOKENS", 13)  # so that passes end inside images
    folder, vision = seers(arch), table(arch)
    learner, reference = actor(folder, vision=vision), Reference(folder)
    assert learner.shares_prefixes
    samples = gallery(seeing(folder, vision))[::2]
    requests = [Request(s.ids[: s.positions[0]], 3, seed=1, images=s.images) for s in samples]
    async with running(learner.network) as engine:
        completions = [await engine.generate(requests[0]), *await asyncio.gather(*map(engine.generate, requests[1:]))]
    samples = [replace(s, ids=r.prompt_ids + c.ids) for s, r, c in zip(samples, requests, completions, strict=True)]
    for sample, completion, scores in zip(samples, completions, learner.score(samples), strict=True):
        expected = reference.logprobs(sample.ids, sample.images, sample.positions).tolist()
        assert completion.logprobs == pytest.approx(expected, abs=2e-5)
        assert scores == pytest.approx(expected, abs=2e-5)
    assert requests[0].prompt_ids == requests[1].prompt_ids
    assert completions[0].logprobs != pytest.approx(completions[1].logprobs, abs=1e-3)
    assert learner.network.tower.encoded == 3


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["idefics3", "qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize(("budget", "recompute"), [(4096, False), (1, True)])
def test_the_gradient_is_that_of_separate_rows_down_to_the_tower(seers, arch, budget, recompute):
    folder = seers(arch)
    samples, reference = gallery(seeing(folder, THAWED)), Reference(folder)
    learner = actor(folder, vision=THAWED, budget=budget, recompute=recompute, loss=cross_entropy, clip=1e9)
    update = learner.step(samples := [replace(s, targets=[1.0] * len(s.positions)) for s in samples])
    (-torch.cat([reference.logprobs(s.ids, s.images, s.positions) for s in samples]).mean()).backward()
    expected = {name: weight.grad for name, weight in reference.model.named_parameters()}
    torch.testing.assert_close(gradients(learner), expected, atol=1e-5 * update.grad_norm, rtol=1e-3)
    assert budget == 1 or learner.network.tower.encoded == 3


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, LoraSettings(rank=2)], ids=["full", "lora"])
@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("arch", ["idefics3", "qwen2_5_vl"])
async def test_what_is_sampled_and_saved_after_a_step_is_what_was_trained(seers, tmp_path, arch, frozen, lora):
    folder, vision = seers(arch), VisionSettings(frozen=frozen, max_size=32)
    learner, samples = shake(actor(folder, vision=vision, lora=lora, lr=1e-2)), gallery(seeing(folder, vision))
    request = Request(samples[0].ids[:-3], 3, seed=1, images=samples[0].images)
    async with running(learner.network) as engine:
        await engine.generate(request)
        learner.step(samples)
        weights = learner.publish(1, [await engine.begin()])
        assert await engine.commit(weights) == weights.hash
        completion = await engine.generate(request)
    assert learner.network.tower.encoded == (3 if frozen else 5)

    learner.export(tmp_path, merged=True)
    saved, before = Reference(tmp_path), Reference(folder).model.state_dict()
    expected = saved.logprobs(request.prompt_ids + completion.ids, request.images, samples[0].positions)
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=2e-5)
    changed = [name for name, weight in saved.model.state_dict().items() if not weight.equal(before[name])]
    assert any("visual" in name or "vision" in name or "connector" in name for name in changed) != frozen
    assert Layout.of(tmp_path, None) == Layout.of(folder, vision)


def test_peft_opens_the_adapter_and_the_base_is_the_reference(seers, tmp_path):
    from peft import PeftModel

    learner, sample = shake(actor(seers(), lora=LoraSettings(rank=2))), gallery(seeing(seers()))[0]
    reference, row = Reference(seers()), (sample.ids, sample.images, sample.positions)
    assert learner.score_base([sample])[0] == pytest.approx(reference.logprobs(*row).tolist(), abs=2e-5)
    learner.export(tmp_path)
    PeftModel.from_pretrained(reference.model, tmp_path)
    assert learner.score([sample])[0] == pytest.approx(reference.logprobs(*row).tolist(), abs=2e-5)


def test_a_critic_sees_and_shares_a_frozen_towers_features(seers):
    samples, policy, critic = gallery(seeing(seers())), actor(seers()), Case(seers(), critic=True, device="cpu").build()
    policy.score(samples)
    values = critic.score(samples)
    assert values[0] != pytest.approx(values[2], abs=1e-4) and critic.step(samples).grad_norm > 0
    assert (policy.network.tower.encoded, critic.network.tower.encoded) == (3, 0)


def test_a_full_cache_changes_no_score(seers, monkeypatch):
    samples, learner = gallery(seeing(seers())), actor(seers(), budget=4096)
    monkeypatch.setattr(tower, "CACHE_BYTES", 1)
    scores = learner.score(samples)
    assert learner.network.tower.encoded == 3 and len(learner.network.tower.cache()._features) == 1
    assert learner.score(samples) == scores


@pytest.mark.parametrize("arch", ["idefics3", "qwen3_vl"])
async def test_a_placeholder_outside_an_image_is_a_token_like_any_other(seers, arch):
    renderer, learner = seeing(seers(arch)), actor(seers(arch))
    ids, images = prompt(renderer, noise(0), "a")
    ids += [renderer.layout.placeholder] * 2
    async with running(learner.network) as engine:
        completion = await engine.generate(Request(ids, 3, seed=0, images=images))
    sample = replace(gallery(renderer)[0], ids=ids + completion.ids, positions=[len(ids) + n for n in range(3)])
    assert learner.score([sample])[0] == pytest.approx(completion.logprobs, abs=2e-5)


def test_an_image_that_a_model_cannot_take_is_refused(seers, models):
    sample = gallery(seeing(seers()))[0]
    with pytest.raises(RunError, match="takes text only"):
        actor(models()).score([sample])
    with pytest.raises(RunError, match="28 placeholder tokens, but this model gives it 12"):
        actor(seers(), vision=VisionSettings(max_size=32)).score([gallery(seeing(seers()))[0]])
    with pytest.raises(UserError, match="frozen = false has no effect"):
        actor(seers(), vision=THAWED, lora=LoraSettings(targets=["o_proj"]))


@given(st.lists(st.lists(st.sampled_from(["a", "b", 1, 2]), min_size=1, max_size=4), min_size=1, max_size=6))
def test_a_tree_shares_a_token_only_behind_the_same_images(rows):
    """A letter is an image of two placeholders, and a number is a token."""
    samples = []
    for row in rows:
        ids, images = [], []
        for part in row:
            images += [ImageSpan(len(ids), len(ids) + 2, Image(part * 32, 1, 1, b""))] if isinstance(part, str) else []
            ids += [1, 1] if isinstance(part, str) else [part]
        samples.append(Sample([*ids, 0], [len(ids)], [], [], [], images=tuple(images)))
    (pack,) = pack_trees(samples, 1000)
    prefixes = {tuple(row[: n + 1]) for row in rows for n in range(len(row))}
    assert pack.ids.size == sum(1 + isinstance(prefix[-1], str) for prefix in prefixes) and pack.ids.min() > 0
    assert len({int(nodes[0]) for nodes in pack.nodes}) == len(set(map(tuple, rows)))
