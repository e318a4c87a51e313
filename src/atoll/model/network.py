"""`Network` is a transformers model as the sampler and the learner use it, with its weights, adapter and kernels."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from atoll.core.errors import UserError
from atoll.core.vision import VisionSettings
from atoll.model import allocator, gpu, loading, rotary
from atoll.model.architecture import configure_attention, configure_routers
from atoll.model.hardware import Hardware
from atoll.model.lora import Adapter, original_name
from atoll.model.native import modules
from atoll.model.native.library import KernelsUnavailable, Library
from atoll.model.packed import PackedWeights
from atoll.model.transformer import Transformer
from atoll.model.weights import Part


class Network(Transformer):
    """A model that has no weights until `load` is called, so that a learner can first drop layers or shard it.

    `kernel` is the recipe's `model.attention`, until a learner on a GPU replaces `auto` with its choice.
    `adapt` adds a LoRA adapter to the transformers model.
    `context` is the recipe's `sampling.context`, from which rotary frequencies that depend on length are chosen.
    `frozen_share` is the recipe's `model.frozen_share`.
    """

    def __init__(
        self,
        folder: Path,
        hardware: Hardware,
        kernel: str = "auto",
        adapt: Callable[[Any], Adapter] | None = None,
        vision: VisionSettings | None = None,
        context: int | None = None,
        frozen_share: float | None = None,
    ) -> None:
        super().__init__(folder, hardware, vision, frozen_share)
        self.frozen: set[str] = set()  # the names of the parameters that the recipe freezes
        if self.tower or frozen_share is not None:
            self.frozen = {name for name, weight in self.parameters().items() if not weight.requires_grad}
        self.kernel = kernel
        self.uses_fla = True  # a learner turns this off if flash-linear-attention fails its test
        self.packed = PackedWeights()
        self.native: Library | None = None  # the CPU kernels, if `load` finds that they can be used
        rotary.fix_frequencies(self.body, context)
        self.routers = configure_routers(self)
        support = configure_attention(self, kernel)
        self.shares_prefixes = support.shares_prefixes
        self.accepts_attend = support.accepts_attend
        self.shares_linear_state = support.shares_linear_state
        if hardware.device == "cuda":
            gpu.speed_up(self.body)
        self.adapter = adapt(self.model) if adapt else None
        if self.adapter and self.tower and vision and not vision.frozen:
            adapted_in_body = sum(".lora_" in name for name, _ in self.body.named_parameters())
            if adapted_in_body == len(self.adapter.shapes):
                raise UserError("vision.frozen = false has no effect: lora.targets names no layer of the vision tower")

    @classmethod
    def for_sampling(
        cls,
        folder: Path,
        hardware: Hardware,
        adapt: Callable[[Any], Adapter] | None = None,
        vision: VisionSettings | None = None,
        context: int | None = None,
        frozen_share: float | None = None,
    ) -> Self:
        network = cls(folder, hardware, adapt=adapt, vision=vision, context=context, frozen_share=frozen_share)
        network.load()
        return network

    @property
    def trains_on_trees(self) -> bool:
        """Whether a learner can compute a shared prefix only once."""
        return self.shares_prefixes or self.shares_linear_state

    def saved_buffers(self) -> dict[str, Tensor]:
        """Return the buffers that are part of a saved model."""
        saved = self.model.state_dict(keep_vars=True)
        return {name: buffer for name, buffer in self.model.named_buffers() if name in saved}

    def trainable_parameters(self) -> dict[str, Tensor]:
        """Return the adapter's parameters if there is one, or else all that are not frozen."""
        parameters = self.parameters()
        names = self.adapter.shapes if self.adapter else parameters.keys() - self.frozen
        return {name: parameter for name, parameter in parameters.items() if name in names}

    def dtype(self, name: str) -> torch.dtype:
        """Return the type in which the model computes with this parameter."""
        fp32_modules = [*(getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()), "value_head"]
        return torch.float32 if any(module in name for module in fp32_modules) else self.hardware.dtype

    def initial_weights(self, split: Mapping[str, Any] | None = None, skipped: Collection[str] = ()) -> Iterator[Part]:
        """Yield the initial value of every parameter in fp32, about a layer at a time. Also fill the saved buffers.

        `split` has a device mesh for each weight of which this rank needs only its own rows. See `read_layers`.
        The parameters named in `skipped` are left out, and are not read from the files.
        """
        split = {original_name(name): mesh for name, mesh in (split or {}).items()}
        buffers = self.saved_buffers()
        parameters = self.parameters()
        added = {name for name in parameters if name.startswith("value_head.") or ".lora_" in name}
        # The keys are the names in the files, and the values are the names in the model.
        missing = {original_name(name): name for name in [*parameters, *buffers] if name not in added}
        unread = {original_name(name) for name in skipped if name not in added}
        missing = {stored: name for stored, name in missing.items() if stored not in unread}
        self.model._weight_conversions = []
        for layer in loading.read_layers(self.folder, self.model._weight_conversions, self.vision, split, unread):
            part = {missing.pop(name): tensor for name, tensor in layer.items() if name in missing}
            for name in buffers.keys() & part.keys():
                buffers[name].copy_(part.pop(name))
            self._require_finite(part)
            yield part
        if missing:
            raise UserError(f"model {self.folder} lacks {len(missing)} of its weights, such as {min(missing)}")
        for name in sorted(added.difference(skipped)):
            if self.adapter and ".lora_" in name:
                yield {name: self.adapter.initial_weight(name)}
            else:
                yield {name: torch.zeros(parameters[name].shape)}

    def stored_weights(self, names: Collection[str]) -> Iterator[Part]:
        """Yield these weights in fp32 as the model's files have them, about a layer at a time."""
        if not names:
            return
        others = self.parameters().keys() - names
        for layer in loading.read_layers(self.folder, [], self.vision, skipped=others):
            yield {name: tensor for name, tensor in layer.items() if name in names}

    def _require_finite(self, part: Part) -> None:
        for name, tensor in part.items():
            if not tensor.sum().isfinite():
                raise UserError(f"model {self.folder}: {original_name(name)} is not finite, so its weights are damaged")

    def load(self, trained: Collection[str] = (), master_device: torch.device | None = None) -> dict[str, Tensor]:
        """Load all weights into this process, and return fp32 master weights for the `trained` ones.

        A master weight shares its parameter's memory if the two have the same type and device.
        """
        parameters = self.parameters()
        masters = {}
        for part in self.initial_weights():
            for name, tensor in part.items():
                if name in trained:
                    masters[name] = tensor.to(master_device or self.device, copy=True)
                    weight = masters[name].to(self.device, self.dtype(name))
                else:
                    weight = tensor.to(self.device, self.dtype(name), copy=True)
                torch.utils.swap_tensors(parameters[name], nn.Parameter(weight, requires_grad=name in trained))
        if self.hardware.device == "cpu":
            self._speed_up_on_cpu()
        return {name: masters[name] for name in trained}

    def _speed_up_on_cpu(self) -> None:
        # A step touches few rows of the embeddings, and a dense gradient would clear and add up all of them.
        self.model.get_input_embeddings().sparse = True
        self.packed.attach(self.model)
        with suppress(KernelsUnavailable):
            self.native = Library(self.body, self.hardware.precision)
            modules.attach(self.native, self.body)
            allocator.keep_freed_memory()
