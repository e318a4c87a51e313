"""`doctor`'s estimates of memory, against what the learner keeps and against sums worked out from a model's sizes."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from atoll.cli.doctor.checks import _check_disk
from atoll.cli.doctor.memory import estimate, layer_activations
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.config.plan import Plan
from atoll.model.hardware import Hardware
from atoll.model.kernels import make_network_attention
from tests.support.models import tiny_model, tokenizer
from tests.support.tensors import skeleton

SIZES = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 192}
MIXTURE = {"num_experts": 8, "num_experts_per_tok": 6, "moe_intermediate_size": 16}
LINEAR = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}


@pytest.mark.parametrize(("arch", "sizes"), [("qwen3", {}), ("qwen3_moe", MIXTURE), ("qwen3_5", LINEAR)])
def test_a_layers_activations_are_near_what_autograd_keeps(tmp_path, arch, sizes):
    network = skeleton(tiny_model(tmp_path, arch, **SIZES | sizes), "bf16", kernel="flash")
    network._speed_up_on_cpu = lambda: None  # neither a GPU nor a sharded learner has those kernels
    network.load(list(network.parameters()))
    tokens, kept = 128, {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    positions = torch.arange(tokens)
    attend = make_network_attention(network, torch.full([tokens], tokens), positions)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network.hidden(positions + 3, positions, attend)
    for weight in network.parameters().values():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    layers = range(network.config.num_hidden_layers)
    estimated = sum(layer_activations(network.config, layer, 2, native=False) for layer in layers)
    assert estimated == pytest.approx(sum(kept.values()) / tokens, rel=0.2)


def estimated(project, kind, sizes, words=""):
    folder = project.folder / "config"
    AutoConfig.for_model(kind, **sizes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    recipe = load(project.path, parse_overrides([f"model.name={folder}", "sampling.context=4096", *words.split()]))
    return estimate(Plan.make(recipe, ("train",), weights=False), Hardware("cuda", "bf16"), trains=True, native=False)


def test_a_rank_is_charged_for_its_stage_and_for_the_experts_that_it_gathers(project):
    sizes = {"num_hidden_layers": 4, "hidden_size": 1024, "moe_intermediate_size": 4096, "num_experts": 64}
    sizes |= {"vocab_size": 320}
    layer = 64 * 3 * 1024 * 4096  # all other weights are under 1% of the experts

    def state(words):
        return estimated(project, "qwen3_moe", sizes, words).state / layer

    # A shard takes 16 bytes for each value. Two layers are gathered in bf16, and one's gradient in bf16 and fp32.
    assert state("cluster.learner_ranks=16") == pytest.approx(4 + 10, rel=0.02)
    assert state("cluster.learner_ranks=16 learner.expert_parallel=8") == pytest.approx(4 + 10 / 8, rel=0.02)
    # The first of three stages has two of the four layers.
    assert state("cluster.learner_ranks=12 learner.pipeline_parallel=3") == pytest.approx(2 * 4 + 10, rel=0.02)
    # With more ranks than experts, a rank still has one whole expert of each layer.
    assert state("cluster.learner_ranks=128 learner.expert_parallel=64") == pytest.approx(1 + 10 / 64, rel=0.05)


def test_the_first_stage_keeps_as_many_activations_as_a_whole_model(project):
    sizes = {"num_hidden_layers": 4, "vocab_size": 320}
    words = "cluster.learner_ranks=4 learner.gradient_checkpointing=false"
    whole = estimated(project, "qwen3", sizes, words).activations
    first_stage = estimated(project, "qwen3", sizes, f"{words} learner.pipeline_parallel=4").activations
    assert first_stage == whole - 16 * 320 * 8192  # the logits are on the last stage


def test_a_gpu_holds_one_chunk_of_logits(project, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    small, large = (
        estimated(project, "qwen3", {"num_hidden_layers": 2, "vocab_size": size}).activations for size in (320, 2**17)
    )
    # The large vocabulary takes a sixteenth of 80 GiB. With the small one, a whole micro-batch is less than that.
    assert large - small == 5 * 2**30 - 16 * 320 * 8192


def test_a_hybrids_sampler_keeps_keys_only_for_its_attention_layers(project):
    sizes = {"num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 32}
    memory = estimated(project, "qwen3_5_text", sizes)
    keys_and_values, states = 2 * 2 * 256 * 2 * 4096, 3 * 32 * 128 * 128 * 4
    assert memory.sampler - 2 * memory.parameters == keys_and_values + states


@pytest.mark.parametrize(("words", "gigabytes"), [("", 37), ("islands.count=2", 122)])
def test_the_disk_check_counts_each_local_islands_vectors(project, words, gigabytes):
    recipe = load(project.path, parse_overrides(["checkpoint.keep=2", *words.split()]))
    check = _check_disk(recipe, SimpleNamespace(checkpoint=12e9, export=1e9), project.folder)
    assert f"up to {gigabytes}.0 GB" in check.detail
