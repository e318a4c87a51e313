"""The kernels that a GPU gets by default, as far as a CPU can run them."""

import functools
import importlib
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import flex_attention as torch_flex

from atoll.core.errors import RunError, UserError
from atoll.learn.pack import pack_trees
from atoll.model import flex, gpu, kernels, linear_attention
from atoll.model.kernels import choose_for_gpu, make_attention
from tests.support import gpu_kernels
from tests.support.gpu_kernels import use_fla, use_flex, visible_pairs
from tests.support.ranks import Case
from tests.support.tensors import forest, gradients, sample, skeleton
from tests.support.waits import as_on_a_gpu


def fork(size):
    """Return the ends and positions of a prompt and two replies, each about a third of `size`."""
    third = size // 3
    ends = np.repeat([size, 2 * third, size], [third, third, size - 2 * third])
    return ends, np.concatenate([np.arange(2 * third), np.arange(third, size - third)])


def block_mask(monkeypatch, ends, positions, window=0, spans=None):
    masks = []
    use_flex(monkeypatch, lambda query, *_, block_mask, **options: masks.append(block_mask) or query)
    queries = sum(map(len, spans)) if spans else len(ends)
    keys = torch.zeros(1, len(ends), 1)
    flex.FlexAttention(ends, positions, spans)(0, keys[:, :queries], keys, keys, 1.0, window)
    return masks[0]


@settings(max_examples=60)
@given(
    branches=st.lists(st.tuples(st.integers(0, 20), st.integers(1, 20)), min_size=1, max_size=5),
    window=st.integers(0, 14),
    in_spans=st.booleans(),
)
def test_on_any_tree_both_passes_attend_to_exactly_the_ancestors_in_the_window(branches, window, in_spans):
    rows = [[0] * shared + [number + 1] * (own + 1) for number, (shared, own) in enumerate(branches)]
    (pack,) = pack_trees([sample(row, [len(row) - 1]) for row in rows], 1000)
    keys = np.arange(len(pack.ids))
    spans = [range(len(keys) // 3), range(len(keys) // 2, len(keys))] if in_spans else [range(len(keys))]
    queries = np.array([token for span in spans for token in span])[:, None]
    expected = (keys <= queries) & (queries < pack.ends)
    expected &= pack.positions[queries] - pack.positions < (window or len(keys))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex, "BLOCK", 4)
        mask = block_mask(patch, pack.ends, pack.positions, window, spans)
    for backward in (False, True):
        visible = visible_pairs(mask, backward).numpy()
        assert (visible[: len(queries), : len(keys)] == expected).all()
        assert visible.any(1).all() and not visible[:, len(keys) :].any()


@pytest.mark.parametrize("window", [0, 300])
def test_hardly_more_blocks_are_computed_than_an_exact_search_finds(monkeypatch, window):
    mask = block_mask(monkeypatch, *fork(1280), window)
    exact = torch_flex.create_block_mask(mask.mask_mod, None, None, 1280, 1280, "cpu")
    assert mask.full_kv_num_blocks.equal(exact.full_kv_num_blocks)
    assert mask.kv_num_blocks.sum() <= 1.1 * exact.kv_num_blocks.sum()


def test_the_mask_of_a_long_tree_takes_little_memory():
    attend = flex.FlexAttention(*fork(131_072))
    tracemalloc.start()
    attend._make_mask(0, torch.device("cpu"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 300 * 131_072


@pytest.mark.slow
def test_one_compilation_gives_the_right_gradients_for_trees_of_every_size(monkeypatch):
    """This traces PyTorch's own FlexAttention, and runs its reference code in place of a generated kernel."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda *function, **options: compile_(*function, **{"backend": backend} | options)
    )
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)  # it refuses gradients on a CPU
    compiled = flex._compiled.__wrapped__()
    monkeypatch.setattr(flex, "_compiled", lambda: compiled)
    generator = torch.Generator().manual_seed(0)
    for size, window, spans in (256, 0, None), (5, 0, None), (700, 90, None), (520, 0, [range(130), range(390, 520)]):
        queries = sum(map(len, spans)) if spans else size
        shapes = (4, queries, 16), (2, size, 16), (2, size, 16)
        inputs = [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]
        results = []
        for kernel in ("flex_attention", "unfused"):
            output = make_attention(*fork(size), kernel, spans)(0, *inputs, 0.3, window)
            results.append([output, *torch.autograd.grad(output.sin().sum(), inputs)])
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1


def test_flex_attention_never_runs_uncompiled(monkeypatch):
    monkeypatch.setattr(flex, "_compiled", lambda: flex._attend_if_compiled)
    with pytest.raises(RunError, match="quadratic memory"):
        flex.FlexAttention(*fork(9))(0, *torch.zeros(3, 1, 9, 16), 1.0, 0)


@pytest.mark.parametrize("arch", ["qwen3", "mistral", "qwen3_5"])
def test_the_path_of_a_gpu_gives_the_same_gradient(models, monkeypatch, arch):
    use_flex(monkeypatch)
    use_fla(monkeypatch)
    monkeypatch.setattr(flex, "BLOCK", 4)
    plain, fused = (Case(models(arch), kernel=kernel).build() for kernel in ("unfused", "flex_attention"))
    plain.step(forest())
    with as_on_a_gpu():
        fused.step(forest())
    torch.testing.assert_close(gradients(fused), gradients(plain), atol=2e-6, rtol=1e-4)


def test_auto_takes_flex_attention_if_it_passes(models, monkeypatch):
    use_flex(monkeypatch)
    network = skeleton(models("mistral"))
    assert choose_for_gpu(network).startswith("flex_attention ran forward and backward")
    assert network.kernel == "flex_attention"


def wrong_gradient(query, *arguments, **options):
    return gpu_kernels.flex_attention(query.detach() + (query - query.detach()) * 2, *arguments, **options)


def without_full_blocks(*inputs, block_mask, **options):
    block_mask.full_kv_num_blocks = torch.zeros_like(block_mask.full_kv_num_blocks)
    return gpu_kernels.flex_attention(*inputs, block_mask=block_mask, **options)


@pytest.mark.parametrize("broken", [wrong_gradient, without_full_blocks, lambda *_, **options: 1 / 0])
def test_auto_passes_over_a_kernel_that_fails_and_a_named_one_is_refused(models, monkeypatch, broken):
    use_flex(monkeypatch, broken)
    network = skeleton(models("mistral"))
    summary = choose_for_gpu(network)
    assert network.kernel == "flash" and summary.startswith("flash ran") and "flex_attention fails" in summary
    with pytest.raises(UserError, match='"flex_attention" fails'):
        choose_for_gpu(skeleton(models("mistral"), kernel="flex_attention"))


def test_auto_keeps_attention_in_blocks_if_no_fused_kernel_passes(models, monkeypatch):
    monkeypatch.setattr(kernels, "GPU_KERNELS", ("fused",))
    network = skeleton(models())
    assert choose_for_gpu(network).startswith("auto ran") and network.kernel == "auto"


def test_flash_linear_attention_gets_one_call_for_each_level_of_the_tree(models, monkeypatch):
    calls = []

    def kernel(*inputs, **options):
        calls.append((options["cu_seqlens"].tolist(), options["chunk_indices"].tolist()))
        return gpu_kernels.chunk_gated_delta_rule(*inputs, **options)

    use_fla(monkeypatch, kernel)
    learner = Case(models("qwen3_5")).build()
    with as_on_a_gpu():
        learner.score([sample([3] * 70 + [4 + length] * (length + 1), [70 + length]) for length in (2, 30, 65)])
    prompt = [0, 70], [[0, 0], [0, 1]]
    replies = [0, 2, 32, 97], [[0, 0], [1, 0], [2, 0], [2, 1]]
    assert calls == [prompt, replies] * 2  # the model has two such layers


def test_flash_linear_attention_is_replaced_if_no_gradient_flows_through_its_states(models, monkeypatch):
    def detaching(*inputs, **options):
        output, states = gpu_kernels.chunk_gated_delta_rule(*inputs, **options)
        return output, states.detach()

    use_flex(monkeypatch)
    network = skeleton(models("qwen3_5"))
    with as_on_a_gpu():
        monkeypatch.setattr(linear_attention, "fla_kernel", lambda: None)
        assert choose_for_gpu(network).endswith("transformers' own kernel")
        use_fla(monkeypatch)
        assert "flash-linear-attention ran on a tree" in choose_for_gpu(network)
        use_fla(monkeypatch, detaching)
        assert "differ from those on separate rows" in choose_for_gpu(network)
    assert not network.uses_fla


def test_a_hybrid_trains_where_flash_linear_attention_fails(models, monkeypatch):
    """transformers calls the package too once it is installed, so the learner must get round that."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    @functools.wraps(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    def refusing(*inputs, **options):
        raise RuntimeError("please upgrade Triton")

    use_flex(monkeypatch)
    learner = Case(models("qwen3_5")).build()
    samples = [sample([3] * 70 + [4 + length] * (length + 1), [70 + length]) for length in (2, 30)]
    expected = learner.score(samples)
    use_fla(monkeypatch, refusing)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", refusing)
    with as_on_a_gpu():
        assert "please upgrade Triton" in choose_for_gpu(learner.network)
        torch.testing.assert_close(learner.score(samples), expected)
        assert learner.step(samples).grad_norm


@pytest.mark.parametrize("name", gpu.PLAIN_NORMS)
def test_a_fused_norm_gives_the_results_of_the_models_own_and_cudnn_is_turned_off(name):
    family = name.removesuffix("RMSNorm").lower().replace("moe", "_moe")
    norm = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)(16, eps=0.1)
    generator = torch.Generator().manual_seed(0)
    norm.weight.data.normal_(generator=generator)
    hidden = torch.randn(3, 16, generator=generator)
    expected = norm(hidden)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):  # this restores the switches
        gpu.speed_up(norm)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert "forward" in vars(norm)
    torch.testing.assert_close(norm(hidden), expected)
