"""Write a whole model from its base model and a checkpoint or an adapter, with one layer in memory at a time."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from atoll.core.errors import UserError, describe
from atoll.core.vision import OPTIONAL_VISION, VisionSettings, read_json
from atoll.learn import checkpoint
from atoll.model.hardware import Hardware
from atoll.model.loading import read_layers, replaced_parameters
from atoll.model.lora import Adapter, original_name
from atoll.model.network import Network
from atoll.model.saving import copy_side_files, peft_name, write_model
from atoll.model.settings import LoraSettings
from atoll.model.weights import Part

CPU = Hardware("cpu", "fp32")


def from_checkpoint(
    base: Path,
    actor: Path,
    lora: LoraSettings | None,
    vision: VisionSettings | None,
    frozen_share: float | None,
    folder: Path,
) -> None:
    """`actor` is the actor's folder in a checkpoint, which any number of ranks may have written."""
    adapt = partial(Adapter, settings=lora) if lora else None
    network = Network(base, CPU, adapt=adapt, vision=vision, frozen_share=frozen_share)
    shapes = {name: tuple(weight.shape) for name, weight in network.trainable_parameters().items()}
    checkpoint.verified_keys(actor, shapes)

    def trained(names: Iterable[str]) -> Part:
        part = {name: torch.empty(shapes[name]) for name in names if name in shapes}
        if part:
            checkpoint.read(actor, part)
        return part

    if network.adapter:
        _write_merged(network, trained(shapes), folder)
    else:
        write_model(network, ({**layer, **trained(layer)} for layer in _base_layers(network)), folder)


def from_adapter(base: Path, adapter: Path, folder: Path) -> None:
    """`adapter` is a folder in peft's format. Its tokenizer and chat template, if it has any, replace the base's."""
    try:
        stored = load_file(adapter / "adapter_model.safetensors")
    except (OSError, SafetensorError) as error:
        raise UserError(f"the adapter {adapter} has no usable adapter_model.safetensors: {describe(error)}") from None
    # Where the vision tower is optional, the names of the weights show whether it was loaded in training.
    has_tower = any(".language_model." in name or ".visual." in name for name in stored)
    is_optional = read_json(base / "config.json").get("model_type") in OPTIONAL_VISION
    vision = VisionSettings() if is_optional and has_tower else None
    config = json.loads((adapter / "adapter_config.json").read_bytes())
    network = Network(base, CPU, adapt=partial(Adapter, settings=config), vision=vision)
    assert network.adapter

    # peft would only warn of a weight that it lacks or cannot place, and the result would be partly the base model.
    wanted = {peft_name(name): tuple(shape) for name, shape in network.adapter.shapes.items()}
    found = {name: tuple(weight.shape) for name, weight in stored.items()}
    for name in sorted(wanted.keys() | found.keys()):
        if wanted.get(name) != found.get(name):
            raise UserError(
                f"the adapter {adapter} is not plain LoRA for the model {base}: "
                f"{name} is {found.get(name, 'absent')} there, and should be {wanted.get(name, 'absent')}"
            )
    _write_merged(network, {name: stored[peft_name(name)].float() for name in network.adapter.shapes}, folder)
    if "chat_template" in read_json(adapter / "tokenizer_config.json"):
        (folder / "chat_template.jinja").unlink(missing_ok=True)  # the base model's, which would take precedence
    copy_side_files(adapter, folder)


def _write_merged(network: Network, adapter_weights: Part, folder: Path) -> None:
    adapter = network.adapter
    assert adapter
    name_in_model = {original_name(name): name for name in network.parameters()}

    def merged(layer: Part) -> Part:
        # For fused experts, peft computes on the device of the base weight, which must therefore be in the model.
        parameters = {name_in_model[name]: weight for name, weight in layer.items() if name in name_in_model}
        with replaced_parameters(network.model, parameters):
            return adapter.merged({**layer, **adapter_weights})

    write_model(network, map(merged, _base_layers(network)), folder)


def _base_layers(network: Network) -> Iterator[Part]:
    # Saving undoes the conversions that loading applies, and those are known only after a whole pass over the files.
    for _ in network.initial_weights():
        pass
    return read_layers(network.folder, [], network.vision)
