import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from atoll.learn.pack import pack_trees
from atoll.model import linear_attention
from atoll.model.kernels import make_network_attention
from atoll.model.linear_attention import HybridAttention
from tests.support.models import ARCHITECTURES, tiny_model
from tests.support.runs import Project
from tests.support.tensors import actor, flat_logprobs, forest, gradients, reference, sample, skeleton

# As in a real model, the pattern of layers repeats.
DEEP = ARCHITECTURES["qwen3_5"][1] | {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}


@pytest.fixture(scope="module")
def hybrid(models):
    """A network whose state decays slowly, so that a token far back still counts."""
    network = actor(models("qwen3_5")).network
    network.body.layers[0].linear_attn.A_log.data.fill_(-3)
    return network


def over_tree(network, pack):
    return make_network_attention(network, torch.tensor(pack.ends), torch.tensor(pack.positions))


@settings(max_examples=25)
@given(
    rows=st.lists(st.lists(st.integers(3, 4), min_size=2, max_size=24), min_size=1, max_size=6),
    longest=st.sampled_from([3, 256]),
)
def test_on_any_tree_a_layer_gives_the_outputs_and_gradients_of_its_own_code_on_rows(hybrid, rows, longest):
    layer = hybrid.body.layers[0].linear_attn
    (pack,) = pack_trees([sample(row, range(1, len(row))) for row in rows], 1000)
    hidden = torch.randn(len(pack.ids), 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear_attention, "CPU_SEGMENT", longest)
        in_tree = layer(hidden[None], attend=over_tree(hybrid, pack))[0]
    found = torch.cat([in_tree[nodes] for nodes in pack.nodes])
    expected = torch.cat([layer(hidden[nodes][None])[0] for nodes in pack.nodes])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    ours, theirs = (torch.autograd.grad(each.sin().sum(), [hidden, *layer.parameters()]) for each in (found, expected))
    for gradient, exact in zip(ours, theirs, strict=True):
        assert (gradient - exact).norm() <= 1e-4 * exact.norm() + 1e-5


@pytest.mark.parametrize(("kind", "sizes"), [("qwen3_5", {}), ("qwen3_5_moe_text", EXPERTS)])
def test_the_layers_that_the_trial_at_load_leaves_out_compute_trees_too(tmp_path, kind, sizes):
    folder = tiny_model(tmp_path, kind, **DEEP, **sizes)
    learner, model = actor(folder), reference(folder)
    assert learner.shares_prefixes
    for row, scores in zip(forest(), learner.score(forest()), strict=True):
        assert scores == pytest.approx(flat_logprobs(model, row.ids, row.positions).tolist(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["lora.rank=4", "learner.gradient_checkpointing=true"]])
def test_in_a_run_of_a_deep_hybrid_the_learner_agrees_with_the_sampler(tmp_path, words):
    project = Project(tmp_path, tiny_model(tmp_path / "model", "qwen3_5", **DEEP))
    project.train(*words)
    first, second = project.events("step")
    for step in (first, second):
        assert step["gap"]["0"]["max"] < 1e-4
        assert step["computed_tokens"] < step["flat_tokens"]


def test_a_hybrid_computes_a_groups_prompt_once(models):
    rows = [sample([*range(3, 103), 110 + index, 5], [100, 101]) for index in range(8)]
    assert actor(models("qwen3_5")).step(rows).computed_tokens == 108


def test_the_gradient_in_bf16_is_that_in_fp32_up_to_rounding(models):
    learners = [actor(models("qwen3_5"), precision) for precision in ("fp32", "bf16")]
    for learner in learners:
        learner.step(forest())
    exact, rounded = (torch.cat([each.flatten() for each in gradients(learner).values()]) for learner in learners)
    assert (rounded - exact).norm() < 0.1 * exact.norm()


def test_a_hybrid_that_fails_the_trial_at_load_gets_separate_rows(models, monkeypatch):
    def forgetful(self, layer, kernel, *inputs, delta_rule=HybridAttention._delta_rule):
        return delta_rule(self, layer, lambda *qkv, initial_state, **options: kernel(*qkv, **options), *inputs)

    monkeypatch.setattr(HybridAttention, "_delta_rule", forgetful)
    learner, model = actor(models("qwen3_5")), reference(models("qwen3_5"))
    assert not learner.shares_prefixes
    for row, scores in zip(forest(), learner.score(forest()), strict=True):
        assert scores == pytest.approx(flat_logprobs(model, row.ids, row.positions).tolist(), abs=1e-4)


def test_a_hybrid_with_mamba_layers_keeps_separate_rows(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "shared_intermediate_size": 32, "num_attention_heads": 4}
    mamba = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
    AutoConfig.for_model("granitemoehybrid", num_hidden_layers=2, **sizes, **mamba).save_pretrained(tmp_path)
    assert not skeleton(tmp_path).trains_on_trees


def test_no_mask_over_all_pairs_of_tokens_is_made(hybrid):
    (pack,) = pack_trees(forest(), 1000)
    masks = []
    attention = hybrid.body.layers[1].self_attn
    with attention.register_forward_pre_hook(lambda *call: masks.append(call[2]["attention_mask"]), with_kwargs=True):
        hybrid.hidden(torch.tensor(pack.ids), torch.tensor(pack.positions), over_tree(hybrid, pack))
    assert masks == [None]


@pytest.mark.slow
def test_the_backward_pass_allocates_in_proportion_to_the_length(tmp_path):
    """Allocations stand in for time, which a busy machine would blur."""
    network = actor(tiny_model(tmp_path, "qwen3_5", linear_key_head_dim=32, linear_value_head_dim=32)).network

    def allocated(length):
        (pack,) = pack_trees([sample([5] * (length + 1), [length])], length)
        output = network.body.layers[0].linear_attn(torch.randn(1, length, 32), attend=over_tree(network, pack))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            output.sum().backward()
        return sum(max(0, event.self_cpu_memory_usage) for event in profile.events())

    assert allocated(2560) < 11 * allocated(256)
