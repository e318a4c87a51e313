"""A checkpoint or an adapter becomes the very model that was trained, or is refused."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from atoll.config.models import find_model
from atoll.core.errors import UserError
from tests.support.models import tiny_model


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "README.md"}


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("arch", ["qwen3_moe", "qwen3_5", "tied", "seer"])
def test_the_last_checkpoint_is_the_saved_model(project, models, seers, arch, lora):
    if arch == "tied":
        base = tiny_model(project.folder / "base", tie_word_embeddings=True)
    else:
        base = seers() if arch == "seer" else models(arch)
    project.train(f"model.name={base}", "steps=1", *(["lora.rank=2", "lora.merge=true"] if lora else []))
    saved = files(project.out / ("merged" if lora else "model"))
    assert saved["model.safetensors"] != (base / "model.safetensors").read_bytes()
    for name in ("", "/checkpoints/step-1", "/model"):
        assert files(find_model(f"{project.out}{name}").folder) == saved


def test_a_run_that_stopped_early_is_its_latest_checkpoint(project):
    project.train("steps=1")

    def stop(event, _):
        if event["type"] == "checkpoint":
            raise KeyError

    older = files(project.out / "model")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyError):
        patch.setattr("atoll.run.saving.Saver.export", None)
        project.train("steps=3", "checkpoint.every=1", watcher=stop)
    found = find_model(str(project.out))
    assert found.source.step == 2 and files(found.folder) != older == files(project.out / "model")


@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]])
def test_a_base_model_that_has_changed_or_gone_is_refused(project, lora):
    base = tiny_model(project.folder / "base")
    project.train(f"model.name={base}", "steps=1", *lora)
    name = str(project.out if lora else project.out / "checkpoints/step-1")
    tiny_model(base, seed=1)
    with pytest.raises(UserError, match="which has changed since"):
        find_model(name)
    shutil.rmtree(base)
    with pytest.raises(UserError, match="needs its base model"):
        find_model(name)


def peft_adapter(base, folder, **options):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], **{"init_lora_weights": False} | options)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    "options", [{"lora_dropout": 0.1}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}}, {"layers_to_transform": 0}]
)
def test_an_adapter_that_peft_saved_gives_pefts_logits(models, tmp_path, options):
    theirs, ids = peft_adapter(models(), tmp_path / "adapter", **options), torch.arange(3, 12)[None]
    ours = AutoModelForCausalLM.from_pretrained(find_model(str(tmp_path / "adapter")).folder)
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"modules_to_save": ["norm"]}])
def test_a_variant_of_lora_is_refused(models, tmp_path, options):
    peft_adapter(models(), tmp_path / "adapter", **options)
    with pytest.raises(UserError, match=f"has {next(iter(options))} = "):
        find_model(str(tmp_path / "adapter"))


def test_an_adapter_that_lacks_a_weight_or_is_its_own_base_is_refused(models, tmp_path):
    peft_adapter(models(), folder := tmp_path / "adapter")
    weights = load_file(folder / "adapter_model.safetensors")
    save_file(dict(list(weights.items())[1:]), folder / "adapter_model.safetensors")
    with pytest.raises(UserError, match="is absent there"):
        find_model(str(folder))
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(folder)}))
    with pytest.raises(UserError, match="its own base model"):
        find_model(str(folder))
