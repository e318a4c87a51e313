"""Expert and pipeline parallelism, on four ranks, against one process."""

import functools
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from atoll.core.errors import UserError
from atoll.core.vision import VisionSettings
from atoll.learn.stages import layers_by_stage, stages_of_weights
from atoll.model.settings import LoraSettings
from tests.support import ranks
from tests.support.mixtures import disagreement, mixture, routed
from tests.support.models import ARCHITECTURES, tiny_model
from tests.support.parallel import experts_read, stored_weights_read
from tests.support.ranks import Case, fail_on_one_rank, hand_over, observe, train
from tests.support.seeing import gallery, seeing
from tests.support.tensors import forest, sample, skeleton

slow = pytest.mark.slow

# With two of either, the other factor of two is FSDP's.
EP2, EP4 = {"expert_parallel": 2}, {"expert_parallel": 4}
PP2, PP4 = {"pipeline_parallel": 2}, {"pipeline_parallel": 4}
TP, CP = {"tensor_parallel": 2}, {"context_parallel": 2}
RECOMPUTE = {"gradient_checkpointing": True}
SMALL = {"micro_batch_tokens": 20}
CRAMPED = SMALL | {"offload_optimizer": True, "offload_activations": True}
LORA = LoraSettings(rank=3)
EXPERTS = LoraSettings(rank=3, targets=["o_proj", "experts.gate_up_proj", "experts.down_proj"])
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "mixture": ("qwen3_moe", {"num_hidden_layers": 4, "tie_word_embeddings": True}),
    "two experts": ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 1}),
    # Its first layer is dense, and the others have a shared expert and a buffer that steers the router.
    "shared": (
        "glm4_moe",
        ROUTED | {"num_hidden_layers": 3, "n_routed_experts": 4, "first_k_dense_replace": 1, "n_shared_experts": 1},
    ),
    "hybrid": (
        "qwen3_5_moe_text",
        ARCHITECTURES["qwen3_5"][1] | ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    ),
    "late attention": (
        "qwen3_5",
        {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2},
    ),
    # It trains on separate rows, and its experts have biases.
    "rows": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5}),
    "scaled": ("granite", {"embedding_multiplier": 3.0, "residual_multiplier": 0.5}),
}


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    with ranks.start(tmp_path_factory.mktemp("ranks"), 4) as call:
        yield call


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(
        lambda name: tiny_model(tmp_path_factory.mktemp("model"), MODELS[name][0], **MODELS[name][1])
    )


def same_as_alone(four, case, samples):
    found, expected = four(observe, case, samples), observe(case.alone, samples)
    torch.testing.assert_close(found, expected, atol=1e-5 * float(expected["totals"][1]) + 1e-5, rtol=1e-4)


@slow
@pytest.mark.parametrize(
    ("name", "settings", "critic", "lora"),
    [
        ("mixture", EP4, False, None),
        ("mixture", EP2 | SMALL | RECOMPUTE, True, None),
        ("mixture", PP4 | SMALL, False, None),
        ("mixture", PP2 | SMALL | RECOMPUTE, False, None),
        ("mixture", PP2 | EP2 | CRAMPED, False, EXPERTS),
        ("mixture", EP4 | TP, False, EXPERTS),
        ("mixture", EP2 | CP, False, None),
        ("mixture", PP2 | EP2 | TP, False, None),
        ("mixture", PP2 | EP2 | CP | RECOMPUTE, True, LORA),
        ("shared", PP2 | EP2 | SMALL, False, None),
        ("hybrid", PP2 | EP2 | RECOMPUTE, False, None),
        ("late attention", PP2, False, LoraSettings(rank=3, targets=["q_proj"])),  # the first stage trains nothing
        ("rows", PP2 | EP2, False, None),
        ("scaled", PP2, True, None),
    ],
    ids=str,
)
def test_four_ranks_give_the_single_process_gradient(four, model, name, settings, critic, lora):
    same_as_alone(four, Case(model(name), critic, lora, settings), forest())


@slow
@pytest.mark.parametrize("settings", [PP4 | SMALL, PP2 | EP2 | RECOMPUTE, TP | CP], ids=str)
def test_so_does_a_model_whose_lower_layers_are_frozen(four, model, settings):
    same_as_alone(four, Case(model("mixture"), settings=settings, frozen_share=0.5), forest())


@slow
@pytest.mark.parametrize("settings", [EP4, EP4 | TP, PP2 | EP2], ids=str)
def test_so_does_one_token_which_leaves_ranks_with_no_pack_and_experts_with_no_token(four, model, settings):
    same_as_alone(four, Case(model("mixture"), settings=settings), [sample([5, 6], [1])])


@slow
def test_so_does_a_round_in_which_only_one_pack_is_large_enough_to_be_computed_again(four, model):
    samples = [sample(range(5, 45), [38, 39]), sample([7, 8, 9], [2]), sample([9, 8, 7, 6], [3])]
    same_as_alone(four, Case(model("mixture"), settings=EP2 | SMALL), samples)


@slow
def test_so_do_images_with_expert_parallelism(four, seers):
    folder = seers("qwen3_vl_moe")
    same_as_alone(four, Case(folder, settings=EP2, vision=VisionSettings(frozen=False)), gallery(seeing(folder))[3:])


@slow
def test_bf16_is_as_near_to_one_process_as_it_allows(four, model):
    case = Case(model("two experts"), settings=PP2 | EP2, precision="bf16")
    found, expected = (
        torch.cat([each.flatten() for each in result["gradient"].values()])
        for result in (four(observe, case, forest()), observe(case.alone, forest()))
    )
    assert (found - expected).norm() < 0.05 * expected.norm()


@slow
@pytest.mark.parametrize("name", ["shared", "scaled"])  # a teacher need not have experts
def test_a_teacher_gives_the_same_top_tokens(four, model, name):
    case = Case(model(name), settings=PP2 | EP2 | SMALL)
    torch.testing.assert_close(four(ranks.teach, case, forest()), ranks.teach(case.alone, forest()))


@slow
@pytest.mark.parametrize(
    ("name", "lora", "layouts"),
    [
        ("mixture", None, [PP4, EP4, None, PP2 | EP2]),
        ("two experts", None, [EP2, PP2 | TP]),  # half of the ranks have empty shards of the experts
        ("two experts", EXPERTS, [PP2 | EP2, {}]),
    ],
    ids=str,
)
def test_a_checkpoint_resumes_under_other_layouts(four, model, tmp_path, name, lora, layouts):
    """Each layout takes one step from the checkpoint of the one before. None stands for a single process."""
    case, source = Case(model(name), lora=lora), None
    for step, layout in enumerate(layouts):
        target = tmp_path / str(step)
        target.mkdir()
        arguments = (replace(case, settings=layout or {}), [step], source, target)
        found = train(*arguments) if layout is None else four(train, *arguments)
        source = target / "all"
        source.mkdir()
        for file in target.glob("[0-9]/*"):
            shutil.copy(file, source)
        torch.testing.assert_close(train(case, [], source), found, atol=0, rtol=0)
    # A step moves a weight by about 1e-3, and by another amount if Adam's state was lost.
    expected = train(case, range(len(layouts)))
    assert max((found[key] - expected[key]).abs().mean() for key in expected) < 1e-5


@slow
@pytest.mark.parametrize(
    ("name", "lora", "settings"), [("shared", None, PP2 | EP2), ("mixture", EXPERTS, PP4), ("mixture", EXPERTS, EP2)]
)
def test_the_first_rank_publishes_and_exports_what_one_process_does(four, model, tmp_path, name, lora, settings):
    case = Case(model(name), lora=lora, settings=settings)
    found, expected = four(hand_over, case, tmp_path / "four"), hand_over(case.alone, tmp_path / "one")
    assert found.pop("hash") == expected.pop("hash")
    assert found.pop("held") < 0.4 * expected.pop("held")
    torch.testing.assert_close(found, expected)
    ours, theirs = ({f.relative_to(root): f.read_bytes() for f in root.glob("*/*")} for root in tmp_path.iterdir())
    assert ours == theirs


@slow
def test_a_rank_reads_only_its_own_experts(four, model):
    assert four(experts_read, Case(model("mixture"), lora=EXPERTS, settings=EP4)) == [1] * 8


@slow
@pytest.mark.parametrize("lora", [None, EXPERTS])
def test_a_stage_reads_only_its_own_layers(four, model, lora):
    by_rank = four(stored_weights_read, Case(model("mixture"), lora=lora, settings=PP4))
    assert by_rank == [{"embed_tokens", "layers.0"}, {"layers.1"}, {"layers.2"}, {"layers.3", "norm", "embed_tokens"}]


@slow
def test_a_stage_with_nothing_to_train_takes_part_in_early_passes(four, model):
    case, samples = Case(model("late attention"), lora=LoraSettings(rank=3, targets=["q_proj"]), settings=PP2), forest()
    found = four(observe, case, samples, [samples[:3]])
    torch.testing.assert_close(found, observe(case.alone, samples), atol=1e-4, rtol=1e-4)


@slow
def test_stages_together_count_one_processs_disagreement(four, tmp_path):
    case, samples = Case(mixture(tmp_path), settings=PP2 | CP), routed(forest())
    assert four(disagreement, case, samples) == pytest.approx(disagreement(case.alone, samples))


@slow
def test_a_failure_on_one_rank_leaves_none_waiting(four, model):
    case = Case(model("two experts"), settings=PP2 | EP2)
    (loss, receiver), norm = four(fail_on_one_rank, case)
    assert "seven" in loss and receiver == "full"
    assert norm == pytest.approx(case.alone.build(loss=lambda rows: -rows.logprobs).step(forest()).grad_norm, 1e-4)


@slow
def test_what_cannot_be_divided_is_refused(four, model, seers):
    for case, message in [
        (Case(model("two experts"), settings=EP4), "does not divide the model's 2 experts"),
        (Case(model("two experts"), settings=PP4), "more than the 2 layers"),
        (Case(model("mixture"), settings=PP2 | EP4), "no multiple of learner.expert_parallel × learner.pipeline"),
        (Case(seers("qwen3_vl_moe"), settings=PP2), "cannot train a vision model"),
    ]:
        with pytest.raises(UserError, match=message):
            four(train, case, [])


@pytest.mark.parametrize(
    ("layers", "stages", "sizes"), [(4, 4, [1, 1, 1, 1]), (3, 2, [2, 1]), (94, 4, [24, 23, 24, 23])]
)
def test_stages_have_every_layer_once_and_the_last_has_fewest(layers, stages, sizes):
    by_stage = layers_by_stage(layers, stages)
    assert [layer for own in by_stage for layer in own] == list(range(layers))
    assert [len(own) for own in by_stage] == sizes


def test_a_model_with_other_weights_in_its_body_is_not_cut_into_stages(tmp_path):
    with pytest.raises(UserError, match="cannot cut GPT2LMHeadModel"):  # it has embeddings of positions
        stages_of_weights(skeleton(tiny_model(tmp_path, "gpt2")), 2)


def test_nor_is_one_whose_layers_see_more_than_the_layer_before_gives_them(models):
    network = skeleton(models())
    assert stages_of_weights(network, 2)["model.layers.1.mlp.up_proj.weight"] == [1]
    embedded = []
    network.body.embed_tokens.register_forward_hook(lambda _, __, output: embedded.append(output))
    network.layers()[1].mlp.register_forward_hook(lambda _, __, output: output + embedded[-1])
    with pytest.raises(UserError, match="cannot cut LlamaForCausalLM"):
        stages_of_weights(network, 2)


@slow
@pytest.mark.parametrize("settings", [SMALL, PP2 | EP2 | RECOMPUTE], ids=str)
def test_replayed_experts_and_early_passes_give_the_single_process_gradient(four, model, settings):
    case = Case(model("mixture"), settings=settings)
    routers = skeleton(case.folder).routers
    # Each token takes the experts that follow from its id, so that equal prefixes are still shared.
    samples = [
        replace(
            each, experts=np.tile((np.c_[each.ids[:-1]] + [0, 1])[:, None] % routers.experts, (1, routers.layers, 1))
        )
        for each in forest()
    ]
    expected = observe(case.alone, samples)
    assert not torch.allclose(expected["totals"], observe(case.alone, forest())["totals"])
    for early in ([samples[:2], samples[4:6]], [samples], [forest(1)]):
        found = four(observe, case, samples, early)
        torch.testing.assert_close(found, expected, atol=1e-5 * float(expected["totals"][1]) + 1e-5, rtol=1e-4)
