"""The GPU recipes, through `doctor`, on configurations of their models' published sizes. No weights are needed."""

import re

import pytest
from transformers import AutoConfig

from atoll import recipes
from atoll.cli.doctor.checks import examine
from atoll.config.load import load
from tests.support.models import tokenizer

QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "tie_word_embeddings": False}
# The GPUs that it says it takes, its billions of parameters, and its model.
RECIPES = {
    "gpu-terminal-bench": (
        (1, 0.75, "qwen3_5_text"),
        {"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
        | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
        | {"tie_word_embeddings": True},
    ),
    "gpu-8b": (
        (8, 8.19, "qwen3"),
        QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8},
    ),
    "gpu-30b-moe": (
        (16, 30.53, "qwen3_moe"),
        QWEN3 | {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48, "num_key_value_heads": 4},
    ),
}


@pytest.mark.parametrize("name", [name for name in recipes.names() if name.startswith("gpu-")])
def test_it_fits_the_gpus_that_it_names(name, tmp_path):
    (gpus, billions, kind), sizes = RECIPES[name]
    AutoConfig.for_model(kind, max_position_embeddings=2**18, **sizes).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    assert load(name).gpus_needed == gpus
    recipe = load(name, {"model.name": tmp_path, "out": tmp_path / "run", "envs.0": {"kind": "answer"}})
    checks = {check.name: check.detail for check in examine(recipe)}
    millions = re.search(r"([\d,.]+)M", checks["model"])[1].replace(",", "")
    assert float(millions) / 1e3 == pytest.approx(billions, abs=0.01)
    for part in ("learner", "sampler"):
        gigabytes = sum(map(float, re.findall(r"([\d.]+) GB(?! in all)", checks[f"{part} memory"])))
        assert 2 * billions / gpus < gigabytes < 72
    assert checks["tasks"] == "there are none: set envs.0.tasks"
