"""The compiled kernels against transformers' own modules."""

import asyncio
import math
import platform
import random
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from atoll.algorithms.surrogate import clipped
from atoll.cli.doctor.checks import examine
from atoll.config.load import load
from atoll.core.sampling import Request
from atoll.model.attention import TreeAttention
from atoll.model.compute import Compute
from atoll.model.kernels import why_not_native
from atoll.model.native import library
from atoll.model.native.functions import Logprobs
from atoll.model.native.modules import tree_attention
from atoll.model.settings import LoraSettings
from atoll.model.tower import ImageInputs
from atoll.sample.engine import Engine
from atoll.sample.kv_cache import KVCache, Span
from atoll.sample.native import NativeForward
from tests.support.models import ARCHITECTURES, tiny_model
from tests.support.tensors import actor, flat_logprobs, forest, gradients, network, reference, sample, shake

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are for x86")

SIZES = {"vocab_size": 1056, "head_dim": 32, "hidden_size": 64, "intermediate_size": 96}
YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}
GRANITE = {"embedding_multiplier": 3, "residual_multiplier": 0.3, "attention_multiplier": 0.1, "logits_scaling": 4}
GRANITE_4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
GRANITE_4 |= GRANITE | {"shared_intermediate_size": 160, "mamba_n_heads": 4}
MODELS = {
    "granite": ("granite", GRANITE | {"mlp_bias": True, "attention_bias": True}),
    "granite4": ("granitemoehybrid", GRANITE_4),
    "llama": ("llama", {"num_attention_heads": 6, "head_dim": 64, "hidden_size": 96, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"num_key_value_heads": 4}),
    "qwen3": ("qwen3", YARN | {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128}),
}
FLAGS = info.read_text() if (info := Path("/proc/cpuinfo")).exists() else ""
# Each width of vector, and each precision, that this processor can run.
VARIANTS = [("llama", "x86-64", "fp32"), *[("llama", "haswell", "fp32")] * ("avx2" in FLAGS)]
VARIANTS += [(name, "native", "fp32") for name in MODELS] + [("llama", "native", "bf16")] * ("avx512_bf16" in FLAGS)


def model(folder, name="llama", **config):
    arch, own = MODELS[name]
    tiny_model(folder, arch, **SIZES | own | config)
    weights = load_file(folder / "model.safetensors")
    for weight in weights.values():
        if weight.ndim == 1:  # norms start at one, and biases at zero
            weight += torch.randn_like(weight) / 5
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    for arch in ("qwen2", "granite", "granitemoehybrid"):
        monkeypatch.setitem(ARCHITECTURES, arch, (arch, {}))
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=VARIANTS, ids="-".join)
def variant(request, tmp_path, monkeypatch):
    name, processor, precision = request.param
    monkeypatch.setattr(library, "COMPILE", [*library.COMPILE, f"-march={processor}"])
    return model(tmp_path, name), precision


def without_kernels(monkeypatch):
    monkeypatch.setattr(library, "COMPILE", ["no-such-compiler"])


def assert_same_gradients(found, expected, tolerance):
    assert found.keys() == expected.keys()
    whole = torch.nn.utils.get_total_norm(list(expected.values()))
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= tolerance * max(gradient.norm(), whole / 1000), name


@pytest.mark.slow
def test_a_step_has_the_gradient_of_flat_rows(variant):
    folder, precision = variant
    learner = actor(folder, precision, temperature=0.7, clip=math.inf, loss=partial(clipped, bounds=(0, math.inf)))
    samples, flat = forest(prompt=150), reference(folder)
    assert learner.network.native
    expected = [flat_logprobs(flat, each.ids, each.positions, 0.7) for each in samples]
    for each, logprobs in zip(samples, expected, strict=True):
        each.logprobs[:] = logprobs.tolist()
    update = learner.step(samples)
    (-sum(row.sum() * each.targets[0] for each, row in zip(samples, expected, strict=True)) / update.tokens).backward()
    tolerance = 1e-4 if precision == "fp32" else 0.1
    assert update.scores[4] == pytest.approx(expected[4].tolist(), abs=tolerance)
    assert_same_gradients(gradients(learner), {name: each.grad for name, each in flat.named_parameters()}, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {"lora": LoraSettings()}),
        ({}, {"recompute": True, "budget": 20}),
        ({}, {"entropy": True}),
        ({"attention_bias": True, "mlp_bias": True}, {}),
    ],
)
def test_they_change_no_other_feature(tmp_path, monkeypatch, config, options):
    with_kernels = shake(actor(model(tmp_path, **config), **options))
    without_kernels(monkeypatch)
    plain = shake(actor(tmp_path, **options))
    assert with_kernels.network.native and not plain.network.native
    assert with_kernels.step(forest()).loss == pytest.approx(plain.step(forest()).loss, abs=1e-5)
    assert_same_gradients(gradients(with_kernels), gradients(plain), 1e-4)


def test_attention_over_random_trees(variant):
    net, rng = network(*variant), random.Random(0)
    heads, shared, size = (net.native.sizes[name] for name in ("HEADS", "KEY_HEADS", "SIZE"))
    for count in (1, 2, 15, 16, 17, 63, 64, 65, 200, 401):
        positions = [0]
        while len(positions) < count:
            positions.append(positions[-1] + 1 if rng.random() < 0.96 else rng.randint(0, positions[-1]))
        ends = [next((j for j in range(i + 1, count) if positions[j] <= positions[i]), count) for i in range(count)]
        ends, positions = torch.tensor(ends), torch.tensor(positions)
        *inputs, weights = (
            2 * torch.randn(n, count, size).to(net.hardware.dtype) for n in (heads, shared, shared, heads)
        )
        results = []
        for attend, dtype in (tree_attention(net.native, ends), weights.dtype), (TreeAttention(ends, positions), float):
            own = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
            output = attend(0, *own, net.body.layers[0].self_attn.scaling, 0)
            results.append([output, *torch.autograd.grad((output * weights).sum(), own)])
        for found, expected in zip(*results, strict=True):
            assert (found - expected).norm() < (1e-5 if variant[1] == "fp32" else 0.02) * (
                weights.norm() + expected.norm()
            )


def test_a_likely_token_keeps_its_small_gradient(variant):
    net = network(*variant)
    logits = torch.randn(3, SIZES["vocab_size"]).to(net.hardware.dtype)
    logits[0, 7], logits[1, :5] = 14, -math.inf
    places = torch.tensor([[7], [7], [1060], [1070]])
    found = Logprobs.apply(net.native, logits.requires_grad_(), places, 1.0)
    expected = logits.double().log_softmax(-1).flatten()[places]
    torch.testing.assert_close(found.double(), expected, atol=1e-6, rtol=1e-6)
    slopes = [torch.autograd.grad(each.sum(), logits)[0] for each in (found, expected)]
    torch.testing.assert_close(*slopes, atol=0, rtol=0.01)


@pytest.mark.parametrize("name", ["layers.0.self_attn.k_proj", "layers.1.mlp.gate_proj", "norm"])
def test_a_weight_that_is_not_finite_stops_the_update(tmp_path, name):
    learner = actor(model(tmp_path))
    learner.network.parameters()[f"model.{name}.weight"].data.view(-1)[0] = math.nan
    assert learner.step(forest()).skipped == "not finite"


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 7, 9, 17, 50, 64, 161])
def test_the_sampler_gives_the_logits_of_flat_rows(variant, count):
    net, flat, store = network(*variant), reference(variant[0]), KVCache(8)
    ids, slots = torch.randint(1000, (count + 3,)), torch.randperm(count + 3).numpy()
    images = ImageInputs(
        is_image=torch.arange(count + 3) < 2, features=torch.randn(2, 1, net.config.hidden_size), positions=None
    )
    with torch.inference_mode():
        inputs = net.inputs(ids[None], torch.arange(count + 3)[None], images)
        expected, found = flat(inputs_embeds=inputs["inputs_embeds"].float()).logits[0], []
        for start, stop in (0, count), (count, count + 3):
            part, spans = {name: each[:, start:stop] for name, each in inputs.items()}, [Span(slots[:stop], start)]
            found.append(NativeForward.build(net).logits(part, store, spans, stop + 3, [*range(stop - start)]))
    torch.testing.assert_close(torch.cat(found), expected, atol=1e-4 if variant[1] == "fp32" else 0.15, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("llama", None),
        ("llama", LoraSettings()),
        ("qwen3", LoraSettings(rank=1, alpha=5, targets=["v_proj", "down_proj"])),
        ("granite", LoraSettings(rank=20)),
        ("granite4", LoraSettings(rank=4)),
    ],
)
async def test_the_sampler_follows_each_update(tmp_path, name, lora):
    learner, rng = actor(model(tmp_path, name), lr=0.02, lora=lora), random.Random(0)
    prompts = [[*range(3, rng.randrange(4, 80)), rng.randrange(1000)] for _ in range(20)]
    with Compute() as compute:
        sampling = asyncio.create_task((engine := Engine(learner.network, compute, cache_mb=1)).run())
        assert engine.decoder.native
        for version in (1, 2):
            replies = await asyncio.gather(*(engine.generate(Request(ids, 3 + n, n)) for n, ids in enumerate(prompts)))
            for ids, reply in zip(prompts, replies, strict=True):
                [scores] = learner.score([sample(ids + reply.ids, range(len(ids), len(ids) + len(reply.ids)))])
                assert reply.logprobs == pytest.approx(scores, abs=1e-4)
            learner.step(forest())
            weights = learner.publish(version, [await engine.begin()])
            assert await engine.commit(weights) == weights.hash
        sampling.cancel()


async def test_a_kernel_that_keeps_an_old_adapter_does_not_acknowledge_the_new_one(tmp_path, monkeypatch):
    learner = actor(model(tmp_path), lr=1e-6, lora=LoraSettings(rank=4))
    with Compute() as compute:
        sampling = asyncio.create_task((engine := Engine(learner.network, compute, cache_mb=1)).run())
        await engine.generate(Request([3, 4], 1, 0))
        monkeypatch.setattr(NativeForward, "clear", lambda self: None)
        learner.step(forest())
        weights = learner.publish(1, [await engine.begin()])
        assert await engine.commit(weights) != weights.hash
        sampling.cancel()


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("llama", {"hidden_act": "gelu"}, "only the layers"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}, "no window"),
        ("llama", {"vocab_size": 1001}, "multiples of 32"),
        ("granite4", {"num_local_experts": 2, "num_experts_per_tok": 1}, "no experts"),
        ("granite4", {"layer_types": ["mamba", "attention"]}, "no Mamba"),
        ("granite4", {"position_embedding_type": None}, "rotary"),
    ],
)
def test_other_models_are_left_to_transformers(tmp_path, name, config, cause):
    net = network(model(tmp_path, name, **config))
    assert not net.native and not NativeForward.build(net)
    assert cause in why_not_native(tmp_path, net.hardware)


def test_doctor_says_which_parts_use_them_and_why_not(tmp_path, monkeypatch):
    def detail(**changes):
        values = {"model.name": tmp_path / "model", "out": tmp_path / "run", "envs.0": {"kind": "answer"}}
        checks = examine(load("quickstart", values | {"model.device": "cpu", "eval": None} | changes))
        [found] = [check for check in checks if check.name == "CPU kernels"]
        assert found.ok
        return found.detail

    model(tmp_path / "model", "granite4")
    assert detail(**{"lora.rank": 4}).endswith("with the adapter and under any constraint; the learner uses them")
    assert "except for attention" in detail(**{"model.attention": "unfused"})
    without_kernels(monkeypatch)
    assert detail().startswith("not used, so steps are slower: they need gcc")
