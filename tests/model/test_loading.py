import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from atoll.core.errors import UserError
from atoll.learn import publication
from atoll.model import saving
from atoll.model.settings import LoraSettings
from tests.support.models import tiny_model
from tests.support.tensors import Keeper, actor, flat_logprobs, forest, network, reference, shake


def edited(source, folder, change, **config):
    shutil.copytree(source, folder)
    save_file(change(load_file(source / "model.safetensors")), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def with_vision(source, folder):
    """Laid out as the released Qwen3.5 is."""

    def nest(tensors):
        nested = {name.replace("model.", "model.language_model."): tensor for name, tensor in tensors.items()}
        return nested | {"model.visual.blocks.0.norm1.weight": torch.ones(4)}

    edited(source, folder, nest)
    text = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    return folder


@pytest.mark.parametrize("arch", ["llama", "qwen3_moe", "qwen3_5"])
def test_a_server_gets_the_files_names_and_layout_in_bounded_parts(models, tmp_path, monkeypatch, arch):
    monkeypatch.setattr(publication, "PART_BYTES", 20_000)
    monkeypatch.setattr(saving, "FILE_BYTES", 50_000)
    folder = with_vision(models(arch), tmp_path / "base") if arch == "qwen3_5" else models(arch)
    learner, keeper = actor(folder), Keeper()
    assert learner.publish(0, [keeper]).hash == learner.publish(0).hash
    files = load_file(folder / "model.safetensors")
    torch.testing.assert_close(keeper.tensors, files, atol=0, rtol=0)
    assert all(len(part) == 1 or sum(files[name].nbytes for name in part) <= 20_000 for part in keeper.parts)

    learner.export(tmp_path / "out")
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 1
    assert actor(tmp_path / "out").publish(0).hash == learner.publish(0).hash
    torch.testing.assert_close(reference(tmp_path / "out").state_dict(), reference(folder).state_dict())


def test_an_adapter_on_a_nested_model_is_named_for_each_reader(models, tmp_path):
    learner, row = shake(actor(with_vision(models("qwen3_5"), tmp_path / "base"), lora=LoraSettings())), forest()[0]
    learner.publish(0, [keeper := Keeper()])
    assert all(name.startswith("base_model.model.model.language_model.layers.") for name in keeper.tensors)
    learner.export(tmp_path / "out")
    opened = flat_logprobs(reference(tmp_path / "out"), row.ids, row.positions).tolist()
    assert learner.score([row]) == [pytest.approx(opened, abs=1e-4)]


def test_tied_embeddings_stay_one_weight(tmp_path):
    folder = tiny_model(tmp_path / "base", tie_word_embeddings=True)
    learner, row = actor(folder, lr=1e-2), forest()[0]
    learner.step(forest())
    learner.export(tmp_path / "out")
    assert "lm_head.weight" not in learner.shapes()
    opened = flat_logprobs(reference(tmp_path / "out"), row.ids, row.positions).tolist()
    assert learner.score([row]) == [pytest.approx(opened, abs=1e-4)]


@pytest.mark.parametrize("arch", ["qwen3", "qwen3_moe"])
def test_fp8_loads_as_transformers_dequantises_it_and_exports_plain(models, tmp_path, arch):
    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            blocks = tensors[name].unflatten(1, (-1, 16)).unflatten(0, (-1, 8))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            tensors[name] = (blocks / scales).flatten(2).flatten(0, 1).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
        return tensors

    stated = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [8, 16]}
    folder = edited(models(arch), tmp_path / "fp8", quantise, quantization_config=stated | {"dequantize": True})
    learner = actor(folder)
    learner.export(tmp_path / "out")
    loaded = learner.read(list(learner.shapes()))
    torch.testing.assert_close(loaded, reference(folder).state_dict())
    torch.testing.assert_close(loaded, reference(models(arch)).state_dict(), rtol=0.07, atol=1e-4)
    torch.testing.assert_close(loaded, reference(tmp_path / "out").state_dict(), rtol=0, atol=0)
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    assert learner.step(forest()).skipped is None


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (lambda t: {n: w for n, w in t.items() if "1.mlp.up" not in n}, {}, "lacks 1 of its weights"),
        (lambda t: t | {"model.norm.weight": torch.full([32], torch.nan)}, {}, "weights are damaged"),
        (dict, {"intermediate_size": 48}, "does not have the shape"),
        (dict, {"tie_word_embeddings": True}, "but they differ"),
        (dict, {"quantization_config": {"quant_method": "awq"}}, r"quantised \(awq\)"),
        (dict, {"model_type": "unheard_of"}, "does not load"),
        (lambda t: {n: w.to(torch.float8_e4m3fn) for n, w in t.items()}, {}, "has no block scales"),
    ],
)
def test_a_bad_checkpoint_is_refused(models, tmp_path, change, config, message):
    with pytest.raises(UserError, match=message):
        network(edited(models(), tmp_path / "bad", change, **config))
