"""Compile the C kernels for this processor and one model's sizes, and call them."""

import ctypes
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# The kernels support the models whose body has one of these classes.
BODIES = ("LlamaModel", "Qwen2Model", "Qwen3Model", "GraniteModel", "GraniteMoeHybridModel")
COMPILE = ["gcc", "-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-fopenmp"]


class KernelsUnavailable(Exception):
    """The kernels cannot be used with this model on this machine. The message says why."""


class Library:
    """The kernels, compiled for the language model `body`."""

    def __init__(self, body: Any, precision: str) -> None:
        if platform.machine() != "x86_64":
            raise KernelsUnavailable("they need an x86 processor")
        _require_supported_layers(body)
        config = body.config
        attention = body.layers[0].self_attn
        widths = {
            "WIDTH": config.hidden_size,
            "INNER": getattr(config, "shared_intermediate_size", config.intermediate_size),
            "SIZE": attention.head_dim,
            "VOCABULARY": config.vocab_size,
        }
        if any(width % 32 for width in widths.values()):
            raise KernelsUnavailable("the model's widths and vocabulary are not all multiples of 32")
        self.sizes = widths | {"HEADS": config.num_attention_heads, "KEY_HEADS": config.num_key_value_heads}
        macros = self.sizes | {
            "EPSILON": config.rms_norm_eps,
            "SCALE": attention.scaling,
            "RESIDUAL": getattr(body.layers[0], "residual_multiplier", 1),
            "BF16": int(precision == "bf16"),
        }
        self._code = _compiled(*COMPILE, *(f"-D{name}={value}" for name, value in macros.items()))
        self.lanes = ctypes.c_int.in_dll(self._code, "lanes").value  # the floats in one SIMD vector

    def __call__(self, name: str, *arguments: Tensor | int) -> None:
        """Call a kernel. It gets each tensor's address, and the number of threads as a last argument."""
        assert all(isinstance(argument, int) or argument.is_contiguous() for argument in arguments)
        values = [argument if isinstance(argument, int) else argument.data_ptr() for argument in arguments]
        values.append(torch.get_num_threads())
        self._code[name](*(ctypes.c_int64(value) for value in values))


def _require_supported_layers(body: Any) -> None:
    config = body.config
    if type(body).__name__ not in BODIES or config.hidden_act != "silu" or getattr(config, "sliding_window", None):
        raise KernelsUnavailable("they take only the layers of Llama, Qwen2, Qwen3 and Granite, with no window")
    if getattr(config, "num_local_experts", 0) or any(layer.self_attn is None for layer in body.layers):
        raise KernelsUnavailable("they take no experts and no Mamba layers")
    if body.rotary_emb is None:
        raise KernelsUnavailable("they need rotary positions")


@cache
def _compiled(*command: str) -> ctypes.CDLL:
    """Compile and load the kernels, which takes about a second.

    The result is not kept on disk, so another processor can never be given code that was compiled for this one.
    """
    sources = Path(__file__).parent
    includes = "".join(f'#include "{path.name}"\n' for path in sorted(sources.glob("*.c")))
    try:
        with tempfile.TemporaryDirectory() as folder:
            output = f"{folder}/native.so"
            arguments = ["-shared", "-fPIC", f"-I{sources}", "-xc", "-", "-o", output, "-lm"]
            subprocess.run([*command, *arguments], input=includes, check=True, capture_output=True, text=True)
            return ctypes.CDLL(output)
    except subprocess.CalledProcessError as error:
        cause = next((line for line in error.stderr.splitlines() if "error" in line), error)
        raise KernelsUnavailable(f"gcc failed: {cause}") from None
    except OSError as error:
        raise KernelsUnavailable(f"they need gcc: {error}") from None
