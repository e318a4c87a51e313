"""Read a transformers checkpoint a layer at a time, so that no process needs memory for all of it."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from atoll.core.errors import UserError, describe
from atoll.core.vision import Layout, VisionSettings

SCALES_SUFFIX = "_scale_inv"  # an FP8 weight's scales are stored under its name with this suffix
# These are the names that transformers gives to the norm after a model's last layer.
LAST_NORMS = {"norm", "ln_f", "norm_f", "final_norm", "final_layernorm", "final_layer_norm"}


def empty_model(folder: Path, vision: VisionSettings | None = None, frozen_share: float | None = None) -> Any:
    """Build the model from its config.json alone, with fp32 parameters on the meta device.

    The parameters of a frozen vision tower require no gradient, and neither do those that `frozen_share` covers.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with _as_user_error(folder):
        _fp8_block_size(folder)  # refuses any other kind of quantisation
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        vars(config).pop("quantization_config", None)
        vars(config.get_text_config()).pop("quantization_config", None)
        has_vision = bool(Layout.of(folder, vision))
        auto_class = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
        if has_vision and (vision or VisionSettings()).frozen:
            model.base_model.requires_grad_(False)
            model.get_decoder().requires_grad_(True)
        _initialise_buffers(model)
    if frozen_share is not None:
        freeze_lower_layers(model, frozen_share)
    # The model is never in training mode. With dropout, the learner would not score the policy that sampled.
    return model.eval()


def layer_numbers(model: Any) -> dict[str, int]:
    """Return the number of the layer that each weight is in, for those in the layers of the language model."""
    in_language_model = {id(weight) for weight in model.get_decoder().parameters()}
    numbers = {}
    for name, weight in model.named_parameters():
        number = re.search(r"\.(\d+)\.", name)
        if number and id(weight) in in_language_model:
            numbers[name] = int(number[1])
    return numbers


def freeze_lower_layers(model: Any, share: float) -> None:
    """Make the embeddings and this share of the layers require no gradient, so that backward stops above them."""
    count = int(share * model.config.get_text_config().num_hidden_layers)
    numbers = layer_numbers(model)
    in_language_model = {id(weight) for weight in model.get_decoder().parameters()}
    for name, weight in model.named_parameters():
        # Of the weights outside the layers, only the last norm is above them. The others make the embeddings.
        is_below = numbers[name] < count if name in numbers else LAST_NORMS.isdisjoint(name.split("."))
        if is_below and id(weight) in in_language_model:
            weight.requires_grad_(False)


def _initialise_buffers(model: Any) -> None:
    """Have the model's own initialiser compute the buffers that no file holds, such as rotary frequencies."""
    for module in model.modules():
        buffers = dict(module.named_buffers(recurse=False))
        for name, buffer in buffers.items():
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        module._is_hf_initialized = not buffers
    model.initialize_weights()


def by_layer(names: Iterable[str]) -> list[list[str]]:
    """Group the names of weights by their layer. Those that are in no layer form one group."""
    groups: dict[str, list[str]] = {}
    for name in names:
        layer = re.match(r".*?\.\d+\.", name)
        groups.setdefault(layer[0] if layer else "", []).append(name)
    return list(groups.values())


def read_layers(
    folder: Path,
    conversions: list[Any],
    vision: VisionSettings | None = None,
    split: Mapping[str, Any] | None = None,
    skipped: Collection[str] = (),
) -> Iterator[dict[str, Tensor]]:
    """Yield each layer's weights in fp32, with the names and layout that they have in memory.

    At the end, add to `conversions` those that transformers applied to the files, so that saving can undo them.
    `split` has a device mesh for each weight of experts. If it can, this rank reads only its own, into a DTensor.
    The parameters named in `skipped` are not read, but their conversions are still found.
    """
    model = empty_model(folder, vision)
    load_config = LoadStateDictConfig(dtype=torch.float32, weight_mapping=get_model_conversion_mapping(model))
    if split and _can_read_own_experts(load_config.weight_mapping):
        for name, mesh in split.items():
            _expect_own_rows(model, name, mesh)
    _remove_parameters(model, skipped)
    placeholders = model.state_dict(keep_vars=True)
    block_size = _fp8_block_size(folder)
    with _as_user_error(folder), ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in weight_files(folder)]
        stored = {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118 (not a dict)
        for keys in by_layer(key for key in stored if not key.endswith(SCALES_SUFFIX)):
            stored_layer = {key: _dequantised(key, stored, block_size) for key in keys}
            report, _ = convert_and_load_state_dict_in_model(model, stored_layer, load_config)
            misshapen = [*report.conversion_errors, *(mismatch[0] for mismatch in report.mismatched_keys)]
            if misshapen:
                raise UserError(f"model {folder}: {min(misshapen)} does not have the shape that config.json gives it")
            layer = _take_loaded(model, placeholders)
            _drop_tied_aliases(layer, model.all_tied_weights_keys, folder)
            yield layer
    conversions += model._weight_conversions


def _can_read_own_experts(conversions: Any) -> bool:
    """Return True if transformers can read some of a layer's experts, and gets the same as by reading them all."""
    if not hasattr(core_model_loading, "DtensorShardOperation"):
        return False
    of_experts = [each for each in conversions if any("experts" in target for target in each.target_patterns)]
    operations = [operation for each in of_experts for operation in getattr(each, "operations", ())]
    # Others may depend on the whole shape. Qwen3-VL's, for one, transposes a weight unless it has the expected shape.
    safe = {("MergeModulelist", 0), ("Concatenate", 1)}
    return all((type(operation).__name__, getattr(operation, "dim", None)) in safe for operation in operations)


def _expect_own_rows(model: Any, name: str, mesh: Any) -> None:
    """Make a parameter a DTensor, of which transformers reads only the local part."""
    from torch.distributed.tensor import DTensor, Shard

    module_name, _, attribute = name.rpartition(".")
    rows = model.get_parameter(name).detach().chunk(mesh.size())[0]
    setattr(model.get_submodule(module_name), attribute, nn.Parameter(DTensor.from_local(rows, mesh, [Shard(0)])))


def _remove_parameters(model: nn.Module, names: Collection[str]) -> None:
    """Remove these parameters, and any that are tied to them. transformers reads only what has a place in the model."""
    removed = {id(model.get_parameter(name)) for name in names}
    for module in model.modules():
        for attribute, parameter in module._parameters.items():
            if id(parameter) in removed:
                module._parameters[attribute] = None


def _take_loaded(model: Any, placeholders: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors that were just loaded into the model, and put their placeholders back."""
    state = model.state_dict(keep_vars=True)
    loaded = {name: tensor.detach() for name, tensor in state.items() if tensor is not placeholders[name]}
    for name in loaded:
        module_name, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module_name), attribute, placeholders[name])
    return loaded


def _drop_tied_aliases(layer: dict[str, Tensor], ties: Mapping[str, str], folder: Path) -> None:
    """Keep each tied weight only under its main name, whichever of its names the files use."""
    for alias, name in ties.items():
        if alias not in layer:
            continue
        tensor = layer.pop(alias)
        layer.setdefault(name, tensor)
        if not layer[name].equal(tensor):
            raise UserError(f"model {folder}: config.json ties {alias} to {name}, but they differ")


@contextmanager
def replaced_parameters(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Temporarily put `tensors` in place of the parameters with those names, and of any that are tied to them."""
    replacements = {id(model.get_parameter(name)): tensor for name, tensor in tensors.items()}
    originals: list[Any] = [
        (module, attribute, parameter)
        for module in model.modules()
        for attribute, parameter in module._parameters.items()
        if id(parameter) in replacements
    ]
    for module, attribute, parameter in originals:
        module._parameters[attribute] = replacements[id(parameter)]
    try:
        yield
    finally:
        for module, attribute, parameter in originals:
            module._parameters[attribute] = parameter


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    return [folder / name for name in sorted(set(index["weight_map"].values()))]


def _fp8_block_size(folder: Path) -> list[int] | None:
    """Return how many rows and columns of an FP8 weight share a scale, or None if the model is not quantised."""
    config = json.loads((folder / "config.json").read_bytes())
    text_config = config.get("text_config") or {}
    quantisation = config.get("quantization_config") or text_config.get("quantization_config")
    if not quantisation:
        return None
    method = quantisation.get("quant_method")
    if method != "fp8" or not quantisation.get("weight_block_size"):
        raise UserError(f"model {folder} is quantised ({method}), and only block-scaled FP8 loads: use its original")
    return quantisation["weight_block_size"]


def _dequantised(key: str, stored: Mapping[str, Any], block_size: list[int] | None) -> Any:
    if not stored[key].get_dtype().startswith("F8"):
        return stored[key]
    if not block_size or key + SCALES_SUFFIX not in stored:
        raise ValueError(f"{key} is in FP8, and has no block scales")
    return _Fp8Weight(stored[key], stored[key + SCALES_SUFFIX], block_size)


class _Fp8Weight:
    """A stored FP8 weight, which is dequantised only if it is read. It stands in for a slice of safetensors."""

    def __init__(self, values: Any, block_scales: Any, block_size: list[int]) -> None:
        self.values = values
        self.block_scales = block_scales
        self.block_size = block_size

    def get_shape(self) -> list[int]:
        return self.values.get_shape()

    def __getitem__(self, index: Any) -> Tensor:
        weight = self.values[...].float()
        scales = self.block_scales[...].float()
        scales = scales.repeat_interleave(self.block_size[0], -2).repeat_interleave(self.block_size[1], -1)
        rows, columns = weight.shape[-2:]
        return weight.mul_(scales[..., :rows, :columns])[index]


@contextmanager
def _as_user_error(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"model {folder} does not load: {describe(error).splitlines()[0]}") from error
