"""Compile the kernels for this processor and one model's sizes, and call them."""

import ctypes
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

BODIES = ("LlamaModel", "Qwen2Model", "Qwen3Model", "GraniteModel", "GraniteMoeHybridModel")
COMPILE = ["gcc", "-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-fopenmp"]


class Unfit(Exception):
    """Says why the kernels cannot be used."""


class Library:
    def __init__(self, body: Any, precision: str) -> None:
        config = body.config
        if platform.machine() != "x86_64":
            raise Unfit("they need an x86 processor")
        _require_plain_layers(body)
        attention = body.layers[0].self_attn
        inner = getattr(config, "shared_intermediate_size", config.intermediate_size)
        self.sizes = {"WIDTH": config.hidden_size, "INNER": inner, "SIZE": attention.head_dim}
        self.sizes["VOCABULARY"] = config.vocab_size
        if any(size % 32 for size in self.sizes.values()):
            raise Unfit("the model's widths and vocabulary are not all multiples of 32")
        self.sizes |= {"HEADS": config.num_attention_heads, "KEY_HEADS": config.num_key_value_heads}
        defined = self.sizes | {
            "EPSILON": config.rms_norm_eps,
            "SCALE": attention.scaling,
            "RESIDUAL": getattr(body.layers[0], "residual_multiplier", 1),
            "BF16": int(precision == "bf16"),
        }
        self._code = _compiled(*COMPILE, *(f"-D{name}={value}" for name, value in defined.items()))
        self.lanes = ctypes.c_int.in_dll(self._code, "lanes").value

    def __call__(self, name: str, *arguments: Tensor | int) -> None:
        """Each function takes the number of threads last."""
        assert all(isinstance(each, int) or each.is_contiguous() for each in arguments)
        words = (each if isinstance(each, int) else each.data_ptr() for each in (*arguments, torch.get_num_threads()))
        self._code[name](*map(ctypes.c_int64, words))


def _require_plain_layers(body: Any) -> None:
    config = body.config
    if type(body).__name__ not in BODIES or config.hidden_act != "silu" or getattr(config, "sliding_window", None):
        raise Unfit("they take only the layers of Llama, Qwen2, Qwen3 and Granite, with no window")
    if getattr(config, "num_local_experts", 0) or any(layer.self_attn is None for layer in body.layers):
        raise Unfit("they take no experts and no Mamba layers")
    if body.rotary_emb is None:
        raise Unfit("they need rotary positions")


@cache
def _compiled(*command: str) -> ctypes.CDLL:
    """It takes about a second. Nothing is stored, so no other processor can be handed this one's code."""
    source = "".join(f'#include "{path.name}"\n' for path in sorted(Path(__file__).parent.glob("*.c")))
    try:
        with tempfile.TemporaryDirectory() as folder:
            rest = ["-shared", "-fPIC", f"-I{Path(__file__).parent}", "-xc", "-", "-o", f"{folder}/native.so", "-lm"]
            subprocess.run([*command, *rest], input=source, check=True, capture_output=True, text=True)
            return ctypes.CDLL(f"{folder}/native.so")
    except subprocess.CalledProcessError as error:
        lines = error.stderr.splitlines()
        raise Unfit(f"gcc failed: {next((line for line in lines if 'error' in line), error)}") from None
    except OSError as error:
        raise Unfit(f"they need gcc: {error}") from None
