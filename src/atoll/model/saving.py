"""Turn weights back into the names, layout and files that transformers and peft open."""

import copy
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion

from atoll.core.vision import read_json
from atoll.model.network import Network
from atoll.model.settings import SIDE_FILES
from atoll.model.weights import Part
from atoll.store.exports import CONFIGS

FILE_BYTES = 2**32
PEFT_PREFIX = "base_model.model."


def as_saved(network: Network, part: Part) -> dict[str, Tensor]:
    """Give a layer's weights the names and layout of the model's files, which is what vLLM and SGLang expect."""
    if not network.adapter:
        return _undo_conversions(network, part)
    names = list(part)
    for conversion in reversed(network.model._weight_conversions):
        if isinstance(conversion, WeightRenaming):
            undo = conversion.reverse_transform()
            names = [undo.rename_source_key(name)[0] for name in names]
    return {peft_name(name): tensor for name, tensor in zip(names, part.values(), strict=True)}


def split_by_size(tensors: Iterable[tuple[str, Tensor]], max_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors in parts of at most `max_bytes`. A tensor that is larger gets a part of its own."""
    part: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if part and size + tensor.nbytes > max_bytes:
            yield part
            part = {}
            size = 0
        part[name] = tensor
        size += tensor.nbytes
    if part:
        yield part


def write_model(network: Network, layers: Iterable[Part], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = (
        (name, tensor.to("cpu", copy=True))
        for layer in layers
        for name, tensor in _undo_conversions(network, layer).items()
    )
    _write_weight_files(tensors, folder)
    config = copy.deepcopy(network.model.config)
    config.architectures = [type(network.model).__name__.removeprefix("FSDP")]
    config.save_pretrained(folder)
    _write_side_files(network, folder)


def write_adapter(network: Network, layers: Iterable[Part], folder: Path) -> None:
    assert network.adapter
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {peft_name(name): tensor.cpu() for layer in layers for name, tensor in layer.items()}
    _write_side_files(network, folder)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(network.adapter.config, indent=1))


def name_base_model(adapter: Path, base: Path) -> None:
    """Make a saved adapter name this folder as its base model."""
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(read_json(file) | {"base_model_name_or_path": str(base)}, indent=1))


def _write_weight_files(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, part in enumerate(split_by_size(tensors, FILE_BYTES), 1):
        file = f"model-{number:05d}.safetensors"
        save_file(part, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(part, file)
        total_size += sum(tensor.nbytes for tensor in part.values())
        part.clear()  # frees these tensors before those of the next file are gathered
    if number == 1:
        (folder / file).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


def _undo_conversions(network: Network, part: Part) -> dict[str, Tensor]:
    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(network.model, dict(part)).items()}


def peft_name(name: str) -> str:
    """Return the name that an adapter's weight has in peft's file."""
    return PEFT_PREFIX + name.replace(".default.", ".")


def copy_side_files(source: Path, folder: Path) -> None:
    """Copy the tokenizer, the chat template and the like: every file that does not describe the weights."""
    for pattern in SIDE_FILES:
        for file in source.glob(pattern):
            if file.name not in CONFIGS and not file.name.endswith(".index.json"):
                shutil.copyfile(file, folder / file.name)


def _write_side_files(network: Network, folder: Path) -> None:
    copy_side_files(network.folder, folder)
    if network.tower and network.vision and network.vision.max_size:
        _set_image_size(folder, network.tower.layout.size)


def _set_image_size(folder: Path, size: dict[str, int]) -> None:
    """Make the saved processor scale images as they were scaled in training."""
    for file in (folder / "preprocessor_config.json", folder / "processor_config.json"):
        config = read_json(file)
        image_config = config if file.name == "preprocessor_config.json" else config.get("image_processor")
        if image_config:
            image_config.pop("min_pixels", None)
            image_config.pop("max_pixels", None)
            image_config["size"] = size
            file.write_text(json.dumps(config, indent=1))
