"""Give a model one set of rotary frequencies for a whole run.

With LongRoPE or dynamic scaling, transformers chooses the frequencies in each pass, from the longest sequence in it. A
token's log-probability would then depend on what is computed beside it, and cached keys would go stale. So we choose
once, as for a sequence that fills the run's context. LongRoPE thus has its long factors if and only if the context
exceeds `original_max_position_embeddings`, which is also vLLM's rule.
"""

import copy
from typing import Any

from torch import nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

LENGTH_DEPENDENT = ("longrope", "dynamic")
FIXED = "fixed"  # transformers never updates the frequencies of a type that it does not know


def fix_frequencies(body: nn.Module, context: int | None) -> None:
    """Fix the frequencies of each rotary module in `body`. A `context` of None means the model's own limit."""
    modules: list[Any] = [module for module in body.modules() if hasattr(module, "rope_type")]
    for module in modules:
        if isinstance(module.rope_type, dict):  # each type of layer has its own frequencies
            for layer_type, rope_type in module.rope_type.items():
                if rope_type in LENGTH_DEPENDENT:
                    _set_frequencies(module, rope_type, context, layer_type)
                    module.rope_type[layer_type] = FIXED
        elif module.rope_type in LENGTH_DEPENDENT:
            _set_frequencies(module, module.rope_type, context, None)
            module.rope_type = FIXED


def _set_frequencies(module: Any, rope_type: str, context: int | None, layer_type: str | None) -> None:
    length = context or module.config.max_position_embeddings
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](module.config, seq_len=length, layer_type=layer_type)
    prefix = f"{layer_type}_" if layer_type else ""
    getattr(module, f"{prefix}inv_freq").copy_(frequencies)
    setattr(module, f"{prefix}attention_scaling", scale)
    if "long_mscale" in module.config.rope_parameters:
        _fix_phimoe(module, length)


def _fix_phimoe(module: Any, length: int) -> None:
    """PhiMoE's module computes its frequencies again in each pass, and chooses between two scales by itself."""
    module.rope_init_fn = lambda config: (module.inv_freq, module.attention_scaling)
    module.config = copy.deepcopy(module.config)  # the model's own is saved with it, and must not change
    parameters = module.config.rope_parameters
    is_long = length > parameters["original_max_position_embeddings"]
    scale = parameters["long_mscale" if is_long else "short_mscale"]
    parameters.update(long_mscale=scale, short_mscale=scale)
