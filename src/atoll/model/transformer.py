"""The forward pass of a transformers model, in two stages: hidden states, and then logits.

Logits are large, so callers compute them only for the tokens that need them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from atoll.core.errors import RunError, UserError
from atoll.core.vision import Layout, VisionSettings
from atoll.model import fla
from atoll.model.attention import Attend
from atoll.model.hardware import Hardware
from atoll.model.linear_attention import HybridAttention
from atoll.model.loading import empty_model
from atoll.model.routing import checkpoint_contexts
from atoll.model.settings import is_hybrid
from atoll.model.tower import FeatureCache, ImageInputs, TokenRange, VisionTower


class Transformer:
    """A model's modules and its forward pass. The subclass `Network` adds the weights.

    `model` is the whole transformers model. `body` is its language model without the output layer, and `config` is the
    configuration of that. In a vision-language model, `tower` encodes images for the body.
    """

    def __init__(
        self, folder: Path, hardware: Hardware, vision: VisionSettings | None, frozen_share: float | None = None
    ) -> None:
        self.folder = folder
        self.hardware = hardware
        self.device = torch.device(hardware.device)
        self.vision = vision
        if is_hybrid(folder):
            fla.hide_unless_cuda(hardware.device)
        self.model = empty_model(folder, vision, frozen_share)
        self.tower: VisionTower | None = None
        if layout := Layout.of(folder, vision):
            self.body = self.model.get_decoder()
            self.config = self.body.config
            self.tower = VisionTower(self.model, folder, layout, hardware, (vision or VisionSettings()).frozen)
        else:
            self.body = self.model.base_model
            self.config = self.model.config.get_text_config()
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))

    def parameters(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters())

    def layers(self) -> list[nn.Module]:
        return [module for module in self.body.modules() if isinstance(module, GradientCheckpointingLayer)]

    def expert_blocks(self) -> list[nn.Module]:
        """Return the module with each layer's routed experts, or the adapter that wraps it."""
        return [module for name, module in self.body.named_modules() if name.endswith(".experts")]

    def layer_list(self) -> nn.ModuleList | None:
        """Return the module that holds all of the body's layers, if there is one."""
        for module in self.body.modules():
            if isinstance(module, nn.ModuleList) and len(module) == self.config.num_hidden_layers:
                return module
        return None

    def keep_layers(self, count: int) -> None:
        """Drop all but the first `count` layers."""
        layers = self.layer_list()
        if not layers:
            raise UserError(f"model {self.folder}: its layers are not one stack, so some cannot be dropped")
        del layers[count:]

    def image_inputs(self, ranges: Sequence[TokenRange], cache: FeatureCache | None = None) -> ImageInputs | None:
        """Encode the images among these tokens, or return None if there are none. `cache` must come from `tower`."""
        if self.tower:
            return self.tower.image_inputs(ranges, cache or self.tower.cache())
        if any(tokens.images for tokens in ranges):
            raise RunError(f"model {self.folder} takes text only, and was given an image")
        return None

    def inputs(self, ids: Tensor, positions: Tensor | None, images: ImageInputs | None) -> dict[str, Any]:
        """Return the body's keyword arguments for `ids` and `positions` of shape [rows, length]."""
        inputs: dict[str, Any] = {"input_ids": ids}
        if images and images.positions is not None:
            inputs["position_ids"] = images.positions.view(3, *ids.shape)
        elif positions is not None:
            inputs["position_ids"] = positions
        if images and images.features is not None:
            text_embeddings = self.model.get_input_embeddings()(inputs.pop("input_ids"))
            is_image = images.is_image.view_as(ids)
            image_embeddings, *deepstack = images.features.to(text_embeddings.dtype).unbind(1)
            inputs["inputs_embeds"] = text_embeddings.masked_scatter(is_image[..., None], image_embeddings)
            if deepstack:
                inputs["visual_pos_masks"] = is_image
                inputs["deepstack_visual_embeds"] = deepstack
        return inputs

    def hidden(self, ids: Tensor, positions: Tensor, attend: Attend, images: ImageInputs | None = None) -> Tensor:
        """Return the last hidden states, [tokens, width], for `ids` and `positions` of shape [tokens]."""
        inputs = self.inputs(ids[None], positions[None], images)
        if isinstance(attend, HybridAttention):
            # A hybrid keeps transformers' masks for its sampler. Here they would go unused, and take quadratic memory.
            inputs["attention_mask"] = dict.fromkeys(self.config.layer_types)
        return self.body(**inputs, use_cache=False, attend=attend).last_hidden_state[0]

    def hidden_rows(self, ids: Tensor, attend: Attend | None = None, images: ImageInputs | None = None) -> Tensor:
        """Return the last hidden states, [rows × length, width], for `ids` of shape [rows, length].

        The rows are padded on the right, where no real token can see the padding, so they need no mask.
        """
        inputs = self.inputs(ids, None, images)
        if attend:
            inputs["attend"] = attend
        return self.body(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)

    @property
    def logit_scale(self) -> float:
        """The factor by which the model multiplies the output of its last linear layer."""
        multiplier = getattr(self.config, "logit_scale", None) or 1
        divisor = getattr(self.config, "logits_scaling", None) or 1
        return multiplier / divisor

    def logits(self, hidden: Tensor) -> Tensor:
        """Turn hidden states of [tokens, width] into fp32 logits of [tokens, vocabulary]."""
        logits = self.model.get_output_embeddings()(hidden).float()
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        cap = getattr(self.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits

    @contextmanager
    def gradient_checkpointing(self) -> Iterator[None]:
        """Keep only each layer's input for the backward pass. transformers' own switch works only in training mode."""
        layers = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, context_fn=checkpoint_contexts)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward
