"""How large a model is, without its weights."""

from pathlib import Path

from atoll.model.loading import skeleton
from atoll.model.lora import Adapter
from atoll.model.settings import LoraSettings


def count(folder: Path, lora: LoraSettings | None) -> tuple[int, int]:
    """All its parameters, an adapter's included, and those that train."""
    model = skeleton(folder)
    adapter = Adapter(model, lora) if lora else None
    total = sum(weight.numel() for weight in model.parameters())
    return total, sum(shape.numel() for shape in adapter.shapes.values()) if adapter else total
