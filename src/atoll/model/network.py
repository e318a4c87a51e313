"""A transformers model, split into hidden states and logits so that both can be computed only where needed."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from atoll.core.errors import RunError, UserError
from atoll.core.vision import Layout, VisionSettings
from atoll.model import allocator, attention, loading
from atoll.model.hardware import Hardware
from atoll.model.lora import Adapter, plain
from atoll.model.native import modules
from atoll.model.native.library import Library, Unfit
from atoll.model.packed import Packed
from atoll.model.probe import probe
from atoll.model.tower import Features, ImageInputs, Run, Tower
from atoll.model.weights import Part


class Network:
    """It has no weights until `load`, so that a learner can first cut it or shard it.

    `shares_prefixes` says whether a tree of tokens can go through it in one pass. `kernel` is `model.attention`.
    In a model that sees, `body` is the language model alone, and `tower` encodes images for it.
    """

    def __init__(
        self,
        folder: Path,
        hardware: Hardware,
        kernel: str = "auto",
        adapt: Callable[[Any], Adapter] | None = None,
        vision: VisionSettings | None = None,
    ) -> None:
        self.folder, self.hardware, self.device = folder, hardware, torch.device(hardware.device)
        self.model, self.vision, layout = loading.skeleton(folder, vision), vision, Layout.of(folder, vision)
        self.body = self.model.get_decoder() if layout else self.model.base_model
        self.config = self.body.config if layout else self.model.config.get_text_config()
        self.frozen = {name for name, weight in self.parameters().items() if layout and not weight.requires_grad}
        self.tower = Tower(self.model, folder, layout, hardware, bool(self.frozen)) if layout else None
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))
        self.kernel, self.packed = kernel, Packed()
        self.native: Library | None = None
        self.shares_prefixes, self.takes_kernel = probe(self)
        self.adapter = adapt(self.model) if adapt else None
        in_body = sum(".lora_" in name for name, _ in self.body.named_parameters())
        if self.adapter and layout and not self.frozen and in_body == len(self.adapter.shapes):
            raise UserError("vision.frozen = false has no effect: lora.targets names no layer of the vision tower")

    @classmethod
    def for_sampling(
        cls,
        folder: Path,
        hardware: Hardware,
        adapt: Callable[[Any], Adapter] | None = None,
        vision: VisionSettings | None = None,
    ) -> Self:
        network = cls(folder, hardware, adapt=adapt, vision=vision)
        network.load()
        return network

    def stack(self) -> nn.ModuleList | None:
        lists = (module for module in self.body.modules() if isinstance(module, nn.ModuleList))
        return next((each for each in lists if len(each) == self.config.num_hidden_layers), None)

    def keep_layers(self, count: int) -> None:
        """Drop all but the first `count` layers."""
        if not (stack := self.stack()):
            raise UserError(f"model {self.folder}: its layers are not one stack, so some cannot be dropped")
        del stack[count:]

    def layers(self) -> list[nn.Module]:
        return [module for module in self.body.modules() if isinstance(module, GradientCheckpointingLayer)]

    def parameters(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters())

    def buffers(self) -> dict[str, Tensor]:
        """Those that checkpoints hold."""
        saved = self.model.state_dict(keep_vars=True)
        return {name: buffer for name, buffer in self.model.named_buffers() if name in saved}

    def published(self) -> dict[str, Tensor]:
        """The parameters that training can change: the adapter's, if there is one, and none of a frozen tower."""
        parameters = self.parameters()
        names = self.adapter.shapes if self.adapter else parameters.keys() - self.frozen
        return {name: each for name, each in parameters.items() if name in names}

    def dtype(self, name: str) -> torch.dtype:
        """What a parameter computes in."""
        keep = [*(getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()), "value_head"]
        return torch.float32 if any(part in name for part in keep) else self.hardware.dtype

    def initial(self) -> Iterator[Part]:
        """The first value of every parameter, in fp32, about a layer at a time. Buffers are filled on the way."""
        buffers, parameters = self.buffers(), self.parameters()
        new = {name for name in parameters if name.startswith("value_head.") or ".lora_" in name}
        missing = {plain(name): name for name in [*parameters, *buffers] if name not in new}
        self.model._weight_conversions = []
        for layer in loading.read(self.folder, self.model._weight_conversions, self.vision):
            part = {missing.pop(name): tensor for name, tensor in layer.items() if name in missing}
            for name in buffers.keys() & part.keys():
                buffers[name].copy_(part.pop(name))
            if damaged := [name for name, tensor in part.items() if not tensor.sum().isfinite()]:
                raise UserError(f"model {self.folder}: {plain(damaged[0])} is not finite, so its weights are damaged")
            yield part
        if missing:
            raise UserError(f"model {self.folder} lacks {len(missing)} of its weights, such as {min(missing)}")
        for name in sorted(new):
            adapter = self.adapter if ".lora_" in name else None
            yield {name: adapter.initial(name) if adapter else torch.zeros(parameters[name].shape)}

    def load(self, exact: Collection[str] = (), home: torch.device | None = None) -> dict[str, Tensor]:
        """Fill it in this process. Returns the fp32 weights of `exact`, on `home`: the same tensors, if they can be."""
        parameters, masters = self.parameters(), {}
        for part in self.initial():
            for name, tensor in part.items():
                if name in exact:
                    tensor = masters[name] = tensor.to(home or self.device, copy=True)
                weight = tensor.to(self.device, self.dtype(name), copy=name not in exact)
                torch.utils.swap_tensors(parameters[name], nn.Parameter(weight, requires_grad=name in exact))
        if self.hardware.device == "cpu":
            # A step touches few of its rows, and a dense gradient would clear and add up all of them.
            self.model.get_input_embeddings().sparse = True
            self.packed.attach(self.model)
            with suppress(Unfit):
                self.native = Library(self.body, self.hardware.precision)
                modules.attach(self.native, self.body)
                allocator.keep_freed_memory()
        return {name: masters[name] for name in exact}

    def sight(self, runs: Sequence[Run], cache: Features | None = None) -> ImageInputs | None:
        """What images change in these tokens. A `cache` is from the tower's own `cache`."""
        if self.tower:
            return self.tower.sight(runs, cache or self.tower.cache())
        if any(run.images for run in runs):
            raise RunError(f"model {self.folder} takes text only, and was given an image")
        return None

    def inputs(self, ids: Tensor, positions: Tensor | None, sight: ImageInputs | None) -> dict[str, Any]:
        """The body's arguments for a table of ids."""
        inputs: dict[str, Any] = {"input_ids": ids} | ({} if positions is None else {"position_ids": positions})
        if sight and sight.positions is not None:
            inputs["position_ids"] = sight.positions.view(3, *ids.shape)
        if sight and sight.features is not None:
            text, where = self.model.get_input_embeddings()(inputs.pop("input_ids")), sight.where.view_as(ids)
            first, *deeper = sight.features.to(text.dtype).unbind(1)
            inputs["inputs_embeds"] = text.masked_scatter(where[..., None], first)
            inputs |= {"visual_pos_masks": where, "deepstack_visual_embeds": deeper} if deeper else {}
        return inputs

    def hidden(
        self, ids: Tensor, positions: Tensor, attend: attention.Attend, sight: ImageInputs | None = None
    ) -> Tensor:
        """[tokens, width] for one flat row of tokens."""
        inputs = self.inputs(ids[None], positions[None], sight)
        return self.body(**inputs, use_cache=False, attend=attend).last_hidden_state[0]

    def hidden_rows(
        self, ids: Tensor, attend: attention.Attend | None = None, sight: ImageInputs | None = None
    ) -> Tensor:
        """[rows × length, width] for rows padded on the right, which no earlier token can see."""
        options = {"attend": attend} if attend else {}
        return self.body(**self.inputs(ids, None, sight), use_cache=False, **options).last_hidden_state.flatten(0, 1)

    @property
    def logit_scale(self) -> float:
        """What the model multiplies the output of its last linear layer by."""
        return (getattr(self.config, "logit_scale", None) or 1) / (getattr(self.config, "logits_scaling", None) or 1)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.model.get_output_embeddings()(hidden).float()
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        cap = getattr(self.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits

    @contextmanager
    def checkpointing(self, enabled: bool) -> Iterator[None]:
        """Keep only each layer's input for the backward pass. transformers' own switch needs training mode."""
        layers = [m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer)] if enabled else []
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward
