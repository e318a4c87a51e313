"""flash-linear-attention has the GPU kernels for a hybrid's linear-attention layers. This module imports no torch.

transformers uses the package whenever it can be imported, on any device, and otherwise has slow kernels of its own.
"""

import importlib.util
import inspect
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from atoll.core.records import Check
from atoll.model.settings import is_hybrid

INSTALL = "Install it from atoll's folder: pip install '.[gpu]'"
# In a model's module, each of these wraps transformers' own kernel, and calls the package's if it can.
WRAPPERS = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


def checks(folder: Path, device: str) -> list[Check]:
    """Say so if a hybrid on CUDA lacks the kernels. The check passes, since the run is then only slower."""
    if device != "cuda" or not is_hybrid(folder) or importlib.util.find_spec("fla"):
        return []
    return [Check("linear attention", True, f"many times slower without flash-linear-attention. {INSTALL}")]


def hide_unless_cuda(device: str) -> None:
    """Keep transformers from finding the kernels, which fail on any other device. Call this before a model is built."""
    if device != "cuda":
        sys.modules.setdefault("fla", None)  # type: ignore[arg-type]  # an import of it now raises ImportError


@contextmanager
def unused_by(model: Any, wrappers: Collection[str] = WRAPPERS) -> Iterator[None]:
    """Temporarily make the model call transformers' own kernels in place of these `wrappers`.

    It patches transformers' module, so it also affects any other model of the same architecture in this process.
    """
    with ExitStack() as restore:
        for module in {sys.modules[type(layer).__module__] for layer in model.modules()}:
            for name in wrappers:
                wrapper = vars(module).get(name)
                if hasattr(wrapper, "__wrapped__"):
                    restore.callback(setattr, module, name, wrapper)
                    setattr(module, name, inspect.unwrap(vars(module)[name]))
        yield
