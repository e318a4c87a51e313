"""A LoRA adapter (Hu et al. 2021), which peft puts into the model."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from atoll.core.errors import UserError, describe
from atoll.model.loading import replaced_parameters
from atoll.model.settings import LoraSettings

# A mixture of experts has routers with these names. They are not adapted by default.
ROUTERS = {"gate", "router", "shared_expert_gate"}
# These keys of a saved adapter's configuration decide which weights it has, and how they are scaled.
MERGED_KEYS = {
    "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern",
}  # fmt: skip
# These mattered only in training, or only describe it. Any other key that is set makes it a variant of LoRA.
IGNORED_KEYS = {
    "base_model_name_or_path", "revision", "task_type", "peft_version", "auto_mapping", "inference_mode",
    "lora_dropout", "megatron_core", "qalora_group_size",
}  # fmt: skip


def original_name(name: str) -> str:
    """Return the name that a weight of the base model had before peft wrapped its layer."""
    return name.replace(".base_layer", "")


class Adapter:
    """An adapter, which the constructor adds in place to a model that has no weights yet.

    `settings` is a recipe's `[lora]`, or the content of a saved adapter_config.json.
    `base` is the name of the base model. It is saved with the adapter, for whoever opens it.
    """

    def __init__(
        self, model: Any, settings: LoraSettings | Mapping[str, Any], seed: int = 0, base: str | None = None
    ) -> None:
        import peft

        self.model = model
        self.seed = seed
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            try:
                config = _new_config(model, settings) if isinstance(settings, LoraSettings) else _saved_config(settings)
                peft.inject_adapter_in_model(config, model)
            except (ValueError, TypeError) as error:
                raise UserError(f"the adapter does not fit the model: {describe(error)}") from None
        model.eval()
        # This is the content of adapter_config.json. The trip through JSON turns peft's sets into sorted lists.
        self.config: dict[str, Any] = json.loads(json.dumps(config.to_dict(), default=sorted))
        self.config |= {"base_model_name_or_path": base, "inference_mode": True}
        self.shapes = {name: weight.shape for name, weight in model.named_parameters() if ".lora_" in name}
        self._layers = {
            name: layer for name, layer in model.named_modules() if isinstance(layer, peft.tuners.lora.LoraLayer)
        }

    def initial_weight(self, name: str) -> Tensor:
        """Initialise a weight as peft does, but from only the seed and its name, so all ranks and islands agree."""
        weight = torch.zeros(self.shapes[name])
        if ".lora_A." in name:
            generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{self.seed}/{name}".encode()))
            bound = weight.shape[1] ** -0.5
            weight.uniform_(-bound, bound, generator=generator)
        return weight

    @contextmanager
    def disabled(self) -> Iterator[None]:
        # peft's public switch would also change which weights take gradients.
        for layer in self._layers.values():
            layer._disable_adapters = True
        try:
            yield
        finally:
            for layer in self._layers.values():
                layer._disable_adapters = False

    @torch.no_grad()
    def merged(self, part: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Add the adapter weights in `part` to its base weights. Return those in fp32, under their original names."""
        adapter_weights = {name: tensor for name, tensor in part.items() if name in self.shapes}
        weights = {original_name(name): tensor.float() for name, tensor in part.items() if name not in self.shapes}
        with replaced_parameters(self.model, adapter_weights):
            for layer_name, layer in self._layers.items():
                attribute = getattr(layer, "parameter_name", "weight")
                name = original_name(f"{layer_name}.{attribute}")
                if name in weights:
                    weights[name] = weights[name] + layer.get_delta_weight("default").to(weights[name])
        return weights


def _new_config(model: Any, settings: LoraSettings) -> Any:
    import peft

    modules, experts = _targets(model, settings.targets)
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=modules,
        target_parameters=experts or None,
    )


def _saved_config(saved: Mapping[str, Any]) -> Any:
    """Refuse a variant such as DoRA or PiSSA, for which adding the product of A and B would give a wrong model."""
    import peft

    defaults = peft.LoraConfig().to_dict()
    for key, value in saved.items():
        is_plain = not value or value == defaults.get(key) or (key, value) == ("init_lora_weights", "gaussian")
        if not is_plain and key not in MERGED_KEYS | IGNORED_KEYS:
            raise UserError(f"the adapter has {key} = {value!r}, and atoll reads only plain LoRA: merge it with peft")
    return peft.LoraConfig(task_type="CAUSAL_LM", **{key: saved[key] for key in MERGED_KEYS & saved.keys()})


def _targets(model: Any, requested: list[str] | None) -> tuple[list[str], list[str]]:
    """Return peft's `target_modules` and `target_parameters`: the linear layers and the fused experts to adapt.

    peft matches names by their suffixes. Each target is given as its shortest suffix that matches nothing unwanted.
    """
    linears = _trainable_linear_layers(model)
    experts = [name for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name]
    candidates = linears + [name for name in experts if model.get_parameter(name).requires_grad]

    def suffixes(name: str) -> list[str]:
        words = name.split(".")
        # In a mixture of experts, peft takes a bare `up_proj` to mean that of the experts.
        shortest = 2 if experts and "attn" not in name else 1
        return [".".join(words[-count:]) for count in range(shortest, len(words) + 1)]

    chosen: set[str] = set()
    for target in requested or ():
        matches = {name for name in candidates if f".{name}".endswith(f".{target}")}
        if not matches:
            known = ", ".join(sorted({suffixes(name)[0] for name in candidates}))
            raise UserError(f"lora.targets: no layer's name ends in {target!r}; this model has {known}")
        chosen |= matches
    if not requested:
        chosen = {name for name in linears if ROUTERS.isdisjoint(name.split("."))}

    all_names = [name for name, _ in model.named_modules()] + experts
    unwanted = {suffix for name in all_names if name not in chosen for suffix in suffixes(name)}

    def shortest_suffix(name: str) -> str:
        return next(suffix for suffix in suffixes(name) if suffix not in unwanted)

    target_modules = {shortest_suffix(name) for name in linears if name in chosen}
    target_parameters = {shortest_suffix(name) for name in experts if name in chosen}
    return sorted(target_modules), sorted(target_parameters)


def _trainable_linear_layers(model: Any) -> list[str]:
    """Return the names of the linear layers, except for the output layer and those that are frozen."""
    head = model.get_output_embeddings()
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head and module.weight.requires_grad
    ]
