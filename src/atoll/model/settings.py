"""The `[model]` and `[lora]` tables, and the model folder that a recipe names.

This module does not import torch, so that mistakes in a recipe are reported at once.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from atoll.core.errors import UserError, describe
from atoll.core.settings import Free, Input, MaybePath, Settings, is_url, locate
from atoll.store.download import local

# These match a model's files other than its weights: the configuration, the tokenizer and the chat template.
SIDE_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")
Kernel = Literal[
    "auto", "flash", "fused", "unfused", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4"
]


class ModelSettings(Settings):
    name: Free[Input[MaybePath]] = Field(min_length=1)
    """The model: a name on the Hugging Face hub, a folder, a folder's URL, a LoRA adapter, a run, or a checkpoint."""
    device: Free[Literal["auto", "cpu", "cuda", "mps"]] = "auto"
    """Where the model runs. `auto` prefers CUDA, then MPS if a short test finds it correct and faster, then the CPU."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The precision of the computation. Master weights are always fp32. `auto` uses bf16 only where it is faster."""
    frozen_share: float | None = Field(default=None, ge=0, lt=1)
    """Freeze the embeddings and this share of the layers, starting from the lowest. By default, nothing is frozen."""
    attention: Free[Kernel] = "auto"
    """The learner's attention kernel. On a GPU, `auto` prefers `flex_attention`. A named kernel is never replaced."""
    allowed_attention: list[Kernel] | None = Field(default=None, min_length=1)
    """The kernels that this recipe works with. Any other `attention` is refused."""

    @model_validator(mode="after")
    def _attention_is_allowed(self) -> Self:
        if self.allowed_attention and self.attention not in self.allowed_attention:
            allowed = " or ".join(f'"{kernel}"' for kernel in self.allowed_attention)
            raise ValueError(f'attention = "{self.attention}", but this recipe needs {allowed} (allowed_attention)')
        return self

    @field_validator("name", mode="before")
    @classmethod
    def _folder_or_hub_name(cls, name: Any, info: ValidationInfo) -> Any:
        return folder_or_hub_name(name, info)


def folder_or_hub_name(name: Any, info: ValidationInfo) -> Any:
    """Resolve `name` as a path if it is a folder or looks like a path. Leave a hub name or a URL as it is."""
    if not isinstance(name, str) or not name or is_url(name):
        return name
    path = locate(name, info)
    looks_like_path = name.startswith((".", "~")) or name.count("/") > 1
    return path if looks_like_path or os.path.isdir(path) else str(name)


class LoraSettings(Settings):
    rank: int = Field(default=16, ge=1)
    """The adapter's rank."""
    alpha: float | None = Field(default=None, gt=0)
    """The adapter's output is scaled by `alpha / rank`. By default, twice the rank."""
    targets: list[str] | None = Field(default=None, min_length=1)
    """Suffixes of the names of the layers to adapt. By default, every linear layer but the output layer and routers."""
    merge: Free[bool] = False
    """Also save the model with the adapter merged in, as `merged/` in the run folder."""


def fetch(name: str, weights: bool = True) -> Path:
    """Return the local folder of a model or a LoRA adapter, after downloading it if necessary."""
    folder = local(name) if os.path.isabs(name) or is_url(name) else _download(name, weights)
    if not folder.is_dir():
        raise UserError(f"model {name}: no such folder")
    if (folder / "adapter_config.json").is_file():
        return folder
    if not (folder / "config.json").is_file():
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model" / "config.json").is_file() else ""
        raise UserError(f"model {name}: there is no config.json, so it is not a transformers model{hint}")
    if weights and not any(folder.glob("*.safetensors")):
        raise UserError(f"model {name}: there are no .safetensors weights, and atoll loads no other kind")
    return folder


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [*SIDE_FILES, "*.safetensors"] if weights else list(SIDE_FILES)
    files: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": ["*/*", "consolidated*"]}
    # The cache comes first, so that a resume needs no network and is not upset by a newer revision.
    with suppress(Exception):
        cached = Path(snapshot_download(name, local_files_only=True, **files))
        if _is_complete(cached, weights):
            return cached
    try:
        return Path(snapshot_download(name, **files))
    except Exception as error:
        cause = describe(error).splitlines()[0]
        raise UserError(f"model {name!r} is not a folder, and the hub did not give it ({cause})") from error


def _is_complete(folder: Path, with_weights: bool) -> bool:
    index = folder / "model.safetensors.index.json"
    weights = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
    required = {"config.json", "tokenizer.json", "tokenizer_config.json"}
    if with_weights:
        required.update(weights)
    return all((folder / name).exists() for name in required)


def context_length(folder: Path) -> int | None:
    """Return the longest sequence that the model was made for, if its configuration says."""
    return _config_value(folder, "max_position_embeddings", "n_positions")


def layer_count(folder: Path) -> int | None:
    return _config_value(folder, "num_hidden_layers", "n_layer")


def key_value_heads(folder: Path) -> int | None:
    return _config_value(folder, "num_key_value_heads", "num_attention_heads")


def expert_count(folder: Path) -> int | None:
    """Return the number of routed experts in a layer, or None if the model is not a mixture."""
    count = _config_value(folder, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return count[0] if isinstance(count, list) else count  # Hunyuan has one for each layer


def experts_per_token(folder: Path) -> int:
    """Return how many experts a token takes in a layer, or 0 if the configuration does not have the usual key."""
    return (_config_value(folder, "num_experts_per_tok") or 0) if expert_count(folder) else 0


def is_hybrid(folder: Path) -> bool:
    """Return True if some of the model's layers use linear attention."""
    return "linear_attention" in (_config_value(folder, "layer_types") or ())


def is_quantised(folder: Path) -> bool:
    return "quantization_config" in json.loads((folder / "config.json").read_bytes())


def _config_value(folder: Path, *names: str) -> Any:
    """Return the value of the first of these keys that the language model's configuration sets."""
    try:
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        config = config.get("text_config") or config
    except (ValueError, AttributeError) as error:
        raise UserError(f"{folder / 'config.json'} is not a JSON object: {error}") from error
    return next((config[name] for name in names if config.get(name)), None)
