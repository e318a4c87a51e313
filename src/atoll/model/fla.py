"""flash-linear-attention has the GPU kernels for a hybrid's linear-attention layers. This module imports no torch.

transformers uses the package whenever it can be imported, on any device, and otherwise has slow kernels of its own.
"""

import importlib.util
import sys
from pathlib import Path

from atoll.core.records import Check
from atoll.model.settings import is_hybrid

INSTALL = "Install it from atoll's folder: pip install '.[gpu]'"


def checks(folder: Path, device: str) -> list[Check]:
    """Say so if a hybrid on CUDA lacks the kernels. The check passes, since the run is then only slower."""
    if device != "cuda" or not is_hybrid(folder) or importlib.util.find_spec("fla"):
        return []
    return [Check("linear attention", True, f"many times slower without flash-linear-attention. {INSTALL}")]


def hide_unless_cuda(device: str) -> None:
    """Keep transformers from finding the kernels, which fail on any other device. Call this before a model is built."""
    if device != "cuda":
        sys.modules.setdefault("fla", None)  # type: ignore[arg-type]  # an import of it now raises ImportError
