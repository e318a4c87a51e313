"""Count a model's parameters without loading its weights."""

from pathlib import Path
from typing import NamedTuple

import torch

from atoll.core.vision import VisionSettings
from atoll.model.loading import empty_model, layer_numbers
from atoll.model.lora import Adapter
from atoll.model.settings import LoraSettings


class Weight(NamedTuple):
    shape: torch.Size
    trains: bool
    layer: int | None  # the layer of the language model that it is in
    is_expert: bool  # it has a row for each of a layer's routed experts
    is_embedding: bool
    is_head: bool  # tied embeddings are both


def list_weights(
    folder: Path, lora: LoraSettings | None, vision: VisionSettings | None = None, frozen_share: float | None = None
) -> list[Weight]:
    """Describe all parameters, including an adapter's."""
    model = empty_model(folder, vision, frozen_share)
    if lora:
        Adapter(model, lora)
    layers = layer_numbers(model)
    weights = []
    for name, weight in model.named_parameters():
        weights.append(
            Weight(
                weight.shape,
                trains=".lora_" in name if lora else weight.requires_grad,
                layer=layers.get(name),
                is_expert=".experts." in name and ".lora_" not in name,
                is_embedding=weight is model.get_input_embeddings().weight,
                is_head=weight is model.get_output_embeddings().weight,
            )
        )
    return weights


def count(
    folder: Path, lora: LoraSettings | None, vision: VisionSettings | None = None, frozen_share: float | None = None
) -> tuple[int, int]:
    """Return the number of all parameters, including an adapter's, and the number of those that train."""
    weights = list_weights(folder, lora, vision, frozen_share)
    total = sum(weight.shape.numel() for weight in weights)
    return total, sum(weight.shape.numel() for weight in weights if weight.trains)
