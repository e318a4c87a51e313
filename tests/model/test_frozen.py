"""`model.frozen_share` leaves the embeddings and the lower layers as they are."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from atoll.cli.save import save_model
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
