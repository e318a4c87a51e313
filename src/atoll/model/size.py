"""Count a model's parameters without loading its weights."""

from pathlib import Path

from atoll.core.vision import VisionSettings
from atoll.model.loading import empty_model
from atoll.model.lora import Adapter
from atoll.model.settings import LoraSettings


def count(folder: Path, lora: LoraSettings | None, vision: VisionSettings | None = None) -> tuple[int, int]:
    """Return the number of all parameters, including an adapter's, and the number of those that train."""
    model = empty_model(folder, vision)
    if lora:
        trained_shapes = list(Adapter(model, lora).shapes.values())
    else:
        trained_shapes = [weight.shape for weight in model.parameters() if weight.requires_grad]
    total = sum(weight.numel() for weight in model.parameters())
    return total, sum(shape.numel() for shape in trained_shapes)
