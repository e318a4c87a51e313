import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from atoll.core.errors import UserError
from atoll.core.vision import VisionSettings
from atoll.learn import rebuild
from atoll.learn.pack import pack_rounds, pack_rows, pack_trees
from atoll.model.settings import LoraSettings
from tests.support import ranks
from tests.support.losses import actor_options, dressed
from tests.support.models import tiny_model, tokenizer
from tests.support.ranks import Case, fail_on_one_rank, hand_over, observe, train
from tests.support.seeing import gallery, seeing
from tests.support.tensors import forest, sample

pytestmark = pytest.mark.slow

FSDP, TP, CP = {}, {"tensor_parallel": 2}, {"context_parallel": 2}
LORA = LoraSettings(rank=3)
EXPERTS = LoraSettings(rank=3, targets=["o_proj", "experts.gate_up_proj", "experts.down_proj"])
CRAMPED = {"micro_batch_tokens": 12, "offload_optimizer": True, "offload_activations": True}


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with ranks.start(tmp_path_factory.mktemp("ranks"), 2) as call:
        yield call


def same_as_alone(two, case, samples):
    found, expected = two(observe, case, samples), observe(case.alone, samples)
    torch.testing.assert_close(found, expected, atol=1e-5 * float(expected["totals"][1]) + 1e-5, rtol=1e-4)


def merged(folder):
    files = list(folder.glob("*/*"))
    assert len({file.name for file in files}) == len(files) and {file.suffix for file in files} == {".safetensors"}
    (folder / "all").mkdir()
    for file in files:
        shutil.copy(file, folder / "all")
    return folder / "all"


@pytest.mark.parametrize(
    ("arch", "settings"),
    [(arch, each) for arch in ("qwen3", "qwen3_moe", "qwen3_5") for each in (FSDP, TP, CP)][:-1],
    ids=str,
)
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("critic", [False, True], ids=["actor", "critic"])
def test_two_ranks_give_the_single_process_gradient(two, models, arch, settings, lora, critic):
    same_as_alone(two, Case(models(arch), critic, lora, settings), forest()[3:8])


@pytest.mark.parametrize(("settings", "frozen"), [(FSDP, False), (FSDP, True), (TP, False), (CP, False)], ids=str)
def test_so_do_images_of_which_one_rank_may_have_none(two, seers, settings, frozen):
    folder, vision = seers("qwen2_5_vl" if settings == TP else "qwen3_vl"), VisionSettings(frozen=frozen)
    same_as_alone(two, Case(folder, settings=settings, vision=vision), gallery(seeing(folder))[3:])


@pytest.mark.parametrize("settings", [FSDP, TP, CP], ids=str)
def test_so_does_one_token_and_so_do_many_small_passes(two, models, tmp_path, settings):
    folder = tiny_model(tmp_path, tie_word_embeddings=True, attention_bias=True, mlp_bias=True)
    same_as_alone(two, Case(folder, settings=settings), [sample([5, 6], [1])])
    same_as_alone(two, Case(folder, settings=settings | CRAMPED), forest())
    same_as_alone(two, Case(models("qwen3_moe"), lora=EXPERTS, settings=settings | CRAMPED), forest()[3:6])


@pytest.mark.parametrize("kernel", ["unfused", "flash" if ranks.DEVICE == "cpu" else "fused"])
def test_context_ranks_use_the_chosen_kernel_and_keep_to_a_window(two, models, kernel):
    same_as_alone(two, Case(models("mistral"), settings=CP, kernel=kernel), forest())


@pytest.mark.parametrize("settings", [FSDP, TP], ids=str)
def test_bf16_ranks_are_as_near_to_one_process_as_bf16_allows(two, models, settings):
    case = Case(models("qwen3"), True, LORA if settings else None, settings, "bf16")
    found, expected = (
        torch.cat([each.flatten() for each in result["gradient"].values()])
        for result in (two(observe, case, forest()), observe(case.alone, forest()))
    )
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(("critic", "lora", "settings"), [(False, None, FSDP), (True, None, TP), (False, LORA, TP)])
def test_a_checkpoint_goes_from_two_ranks_to_one_and_back(two, models, tmp_path, critic, lora, settings):
    case = Case(models("qwen3_moe"), critic, lora, settings)
    for name in "abc":
        (tmp_path / name).mkdir()
    first = two(train, case, [0], None, tmp_path / "a")
    saved = merged(tmp_path / "a")
    torch.testing.assert_close(train(case.alone, [], saved, tmp_path / "b"), first, atol=0, rtol=0)
    if not critic:  # as `atoll serve` reads it
        rebuild.from_checkpoint(case.folder, saved, lora, None, None, tmp_path / "rebuilt")
        alone = case.alone.build(trains=False)
        alone.load(saved, weights_only=True)
        alone.export(tmp_path / "exported", merged=True)
        rebuilt, exported = (tmp_path / name / "model.safetensors" for name in ("rebuilt", "exported"))
        torch.testing.assert_close(load_file(rebuilt), load_file(exported), atol=1e-6, rtol=0)
    # Equal after a further step only if Adam's state made the journey too.
    torch.testing.assert_close(two(train, case, [1], tmp_path / "b/0"), two(train, case, [0, 1]), atol=0, rtol=0)

    min(saved.iterdir()).unlink()
    with pytest.raises(UserError, match="a rank's file is missing"):
        train(case.alone, [], saved)
    save_file({name: weight + 1 for name, weight in first.items()}, tmp_path / "c/weights.safetensors")
    torch.testing.assert_close(
        two(train, case, [], tmp_path / "c", None, True), {name: each + 1 for name, each in first.items()}
    )


@pytest.mark.parametrize(("lora", "settings"), [(None, FSDP), (None, TP), (LORA, TP), (EXPERTS, FSDP)])
def test_the_first_rank_publishes_and_exports_what_one_process_does(two, models, tmp_path, lora, settings):
    case = Case(models("qwen3_moe"), lora=lora, settings=settings)
    found, expected = two(hand_over, case, tmp_path / "two"), hand_over(case.alone, tmp_path / "one")
    assert found.pop("hash") == expected.pop("hash")
    assert found.pop("held") < 0.55 * expected.pop("held")
    torch.testing.assert_close(found, expected)
    ours, theirs = ({f.relative_to(root): f.read_bytes() for f in root.glob("*/*")} for root in tmp_path.iterdir())
    assert ours == theirs


@pytest.mark.parametrize("name", ["kl and entropy", "dr_grpo", "dpo", "on-policy", "distill and entropy"])
@pytest.mark.parametrize(
    ("lora", "settings"), [(None, {"micro_batch_tokens": 30}), (LORA, TP)], ids=["fsdp", "lora tp"]
)
def test_each_kind_of_loss_gives_the_single_process_gradient(two, models, name, lora, settings):
    same_as_alone(two, Case(models(), lora=lora, settings=settings, options=actor_options(name)), dressed(name))


@pytest.mark.parametrize("settings", [FSDP, TP, CP], ids=str)
def test_a_sharded_teacher_gives_the_same_top_tokens(two, models, settings):
    case = Case(models(), settings=settings)
    for samples in (forest(), forest()[:1]):
        torch.testing.assert_close(two(ranks.teach, case, samples), ranks.teach(case.alone, samples))


@pytest.mark.parametrize("settings", [FSDP, TP, CP], ids=str)
def test_ranks_apply_each_tokens_own_mask(two, models, settings):
    rows = [sample([5, 6, *tokenizer().encode(text), 2], range(1, 7)) for text in ("n=12", "n=34", "n=35")]
    held = [replace(row, grammars=((2, 7, 'start: "n=" /[0-9]{2}/ <[2]>'),)) for row in rows]
    same_as_alone(two, Case(models(), settings=settings), [rows[0], *held])


def test_a_failure_on_one_rank_leaves_none_waiting(two, models):
    (loss, receiver), norm = two(fail_on_one_rank, Case(models()))
    assert "seven" in loss and receiver == "full"
    assert norm == pytest.approx(Case(models()).build(loss=lambda rows: -rows.logprobs).step(forest()).grad_norm, 1e-4)


def test_what_cannot_be_split_is_refused(two, models, tmp_path):
    for case, message in [
        (Case(models("qwen3_5"), settings=CP), "needs plain attention in every layer"),
        (Case(tiny_model(tmp_path, num_key_value_heads=1), settings=TP), "1 key-value heads"),
        (Case(models(), settings=TP | CP), r"learner_ranks = 2 is no multiple of .* = 4"),
    ]:
        with pytest.raises(UserError, match=message):
            two(train, case, [])


@given(st.lists(st.integers(2, 60), min_size=1, max_size=30), st.integers(1, 200), st.integers(2, 5), st.booleans())
def test_every_sample_is_packed_once_and_balance_adds_no_round(lengths, budget, data_size, trees):
    samples = [sample([index % 3] + [index] * (length - 1), [length - 1]) for index, length in enumerate(lengths)]
    pack = pack_trees if trees else pack_rows
    rounds = pack_rounds(pack, samples, budget, data_size)
    assert sorted(index for packs in rounds for each in packs for index in each.samples) == list(range(len(samples)))
    assert len(rounds) <= -(-len(list(pack(samples, budget))) // data_size)


def test_data_parallel_ranks_get_similar_numbers_of_tokens():
    samples = [sample([index] * length, [length - 1]) for index, length in enumerate([301] + [21] * 30)]
    assert [[pack.ids.size for pack in packs] for packs in pack_rounds(pack_trees, samples, 8192, 3)] == [
        [300, 300, 300]
    ]
