"""`model.frozen_share` leaves the embeddings and the lower layers as they are."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import BloomConfig

import atoll
from atoll.cli.save import save_model
from atoll.model.loading import empty_model
from atoll.model.settings import LoraSettings
from atoll.model.size import count
from tests.support.models import tiny_model
from tests.support.ranks import Case, observe
from tests.support.tensors import forest

EXPERTS = LoraSettings(rank=2, targets=["o_proj", "experts.down_proj"])


def layers_of(names):
    return {int(name.split(".")[2]) for name in names if ".layers." in name}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("share", "trained"), [(0, {0, 1, 2, 3}), (0.5, {2, 3}), (0.99, {3})])
def test_the_upper_layers_have_the_gradient_that_they_have_in_the_whole_model(tmp_path, share, trained, recompute):
    folder = tiny_model(tmp_path, num_hidden_layers=4)
    whole = Case(folder, settings={"gradient_checkpointing": recompute})
    found = observe(replace(whole, frozen_share=share), forest())["gradient"]
    expected = observe(whole, forest())["gradient"]
    assert layers_of(found) == trained and "model.embed_tokens.weight" not in found
    torch.testing.assert_close(found, {name: expected[name] for name in found})
    assert count(folder, None, frozen_share=share)[1] == sum(weight.numel() for weight in found.values())


@pytest.mark.parametrize(("kind", "lora"), [("llama", LoraSettings(rank=2)), ("qwen3_moe", EXPERTS)])
def test_frozen_layers_get_no_adapter(tmp_path, kind, lora):
    folder = tiny_model(tmp_path, kind, num_hidden_layers=4)
    assert layers_of(Case(folder, lora=lora, frozen_share=0.5).build().shapes()) == {2, 3}


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["max_lag=1"], ["lora={rank=2, merge=true}"], ["algorithm.name=sao"]], ids=str)
def test_a_resumed_run_and_its_checkpoint_give_the_same_whole_model(project, words):
    warm = ["algorithm.critic={layers=1, warmup_steps=0}"] if "algorithm.name=sao" in words else []
    for steps in (2, 3):
        project.train("model.frozen_share=0.5", f"steps={steps}", *words, *warm)
    save_model(str(project.out / "checkpoints/step-3"), project.folder / "saved")
    base = load_file(f"{project.values['model']['name']}/model.safetensors")
    exported = load_file(next(project.out.glob("m*/model.safetensors")))
    torch.testing.assert_close(load_file(project.folder / "saved/model.safetensors"), exported)
    changed = [name for name in base if not torch.equal(base[name], exported[name])]
    assert layers_of(changed) == {1} and "model.embed_tokens.weight" not in changed


def test_whatever_feeds_the_lowest_layer_is_frozen_too(tmp_path):
    config = BloomConfig(vocab_size=64, hidden_size=16, n_layer=2, n_head=2)  # it normalises its embeddings
    config.save_pretrained(tmp_path)
    model = empty_model(tmp_path, frozen_share=0.5)
    trained = {name.split(".")[1] for name, weight in model.named_parameters() if weight.requires_grad}
    assert trained == {"h", "ln_f"}


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_an_export_from_bf16_has_the_frozen_weights_of_the_files(tmp_path, kind):
    folder = tiny_model(tmp_path / "base", kind)
    Case(folder, precision="bf16", frozen_share=0.5).build().export(tmp_path / "out")
    base, exported = (load_file(each / "model.safetensors") for each in (folder, tmp_path / "out"))
    torch.testing.assert_close(exported, base, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("trained", "given"), [(0.5, None), (None, 0.5)])
def test_a_checkpoint_is_evaluated_whatever_share_the_recipe_has(project, trained, given):
    project.hold_out(2)
    project.train(*[f"model.frozen_share={trained}"] * bool(trained))
    overrides = {"model.frozen_share": given} if given else {}
    assert atoll.evaluate(project.path, overrides, checkpoint=project.out).after is not None
