"""A transformers model, split into hidden states and logits so that both can be computed only where needed."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from atoll.core.errors import UserError, describe
from atoll.model import attention
from atoll.model.hardware import Hardware
from atoll.model.settings import SIDE_FILES

FEW_ROWS = 256


class Network:
    """Loads in fp32. `shares_prefixes` says whether a tree of tokens can go through it in one pass."""

    def __init__(self, folder: Path, hardware: Hardware) -> None:
        self.folder, self.hardware, self.device = folder, hardware, torch.device(hardware.device)
        # Never in training mode: with dropout, the learner would not score the policy that sampled.
        self.model = _load(folder).to(self.device).eval()
        self.body = self.model.base_model
        self.config = self.model.config.get_text_config()
        if hardware.device == "cpu":
            # A step touches few of its rows, and a dense gradient would clear and add up all of them.
            self.model.get_input_embeddings().sparse = True
        if hardware == Hardware("cpu", "fp32"):
            for layer in self.model.modules():
                if type(layer) is torch.nn.Linear and layer.bias is None:
                    layer.forward = partial(_linear, layer)
        with torch.no_grad():
            self.shares_prefixes = self._probe()

    @classmethod
    def for_sampling(cls, folder: Path, hardware: Hardware) -> "Network":
        """Without the fp32 weights that only a learner needs."""
        network = cls(folder, hardware)
        network.lower_precision()
        return network

    def keep_layers(self, count: int) -> None:
        """Drop all but the first `count` layers."""
        for stack in self.body.modules():
            if isinstance(stack, torch.nn.ModuleList) and len(stack) == self.config.num_hidden_layers:
                del stack[count:]
                return
        raise UserError(f"model {self.folder}: its layers are not one stack, so some cannot be dropped")

    def parameters(self) -> dict[str, Tensor]:
        return dict(self.model.named_parameters())

    def lower_precision(self) -> dict[str, Tensor]:
        """Compute in the hardware's precision from now on. Returns the fp32 weights, which in fp32 are no copy."""
        masters = {name: parameter.data for name, parameter in self.parameters().items()}
        keep = getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()
        for name, parameter in self.parameters().items():
            if not any(part in name for part in keep):
                parameter.data = parameter.data.to(self.hardware.dtype)
        return masters

    def hidden(self, ids: Tensor, positions: Tensor, attend: attention.Attend) -> Tensor:
        """[tokens, width] for one flat row of tokens."""
        output = self.body(input_ids=ids[None], position_ids=positions[None], use_cache=False, attend=attend)
        return output.last_hidden_state[0]

    def hidden_rows(self, ids: Tensor) -> Tensor:
        """[rows × length, width] for rows padded on the right, which no earlier token can see."""
        return self.body(input_ids=ids, use_cache=False).last_hidden_state.flatten(0, 1)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.model.get_output_embeddings()(hidden).float()
        scale = (getattr(self.config, "logit_scale", None) or 1) / (getattr(self.config, "logits_scaling", None) or 1)
        if scale != 1:
            logits = logits * scale
        cap = getattr(self.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits

    @contextmanager
    def checkpointing(self, enabled: bool) -> Iterator[None]:
        """Keep only each layer's input for the backward pass. transformers' own switch needs training mode."""
        layers = [m for m in self.body.modules() if enabled and isinstance(m, GradientCheckpointingLayer)]
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward

    def save(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        """Write a model that transformers opens, with `tensors` as its weights."""
        parameters = self.parameters()
        held = {name: parameter.data for name, parameter in parameters.items()}
        try:
            for name, parameter in parameters.items():
                parameter.data = tensors[name]
            self.model.save_pretrained(folder)
        finally:
            for name, parameter in parameters.items():
                parameter.data = held[name]
        for pattern in SIDE_FILES:
            for file in self.folder.glob(pattern):
                if file.name != "config.json" and not file.name.endswith(".index.json"):
                    shutil.copyfile(file, folder / file.name)

    def _probe(self) -> bool:
        """Check our logits, and then a small tree, against the model's own forward pass."""
        rows = torch.tensor([[3, 4, 5, 6], [3, 4, 7, 8]], device=self.device)
        expected = self.model(input_ids=rows, use_cache=False).logits.flatten(0, 1)

        def agrees(hidden: Tensor) -> bool:
            return bool((self.logits(hidden) - expected).abs().max() <= 1e-3 * expected.abs().max())

        if not expected.isfinite().all():
            raise UserError(f"model {self.folder}: its output is not finite, so its weights are damaged")
        if not agrees(self.hidden_rows(rows)):
            raise UserError(f"model {self.folder}: {type(self.model).__name__} shapes its logits in an unknown way")
        kinds = set(getattr(self.config, "layer_types", None) or ())
        if kinds - {"full_attention", "sliding_attention"} or not self.model._supports_attention_backend:
            return False
        own = self.config._attn_implementation
        self.model.set_attn_implementation(attention.NAME)
        ids, positions, ends = torch.tensor(
            [[3, 4, 5, 6, 7, 8], [0, 1, 2, 3, 2, 3], [6, 6, 4, 4, 6, 6]], device=self.device
        )
        try:
            if agrees(self.hidden(ids, positions, attention.TreeAttention(ends, positions))[[0, 1, 2, 3, 0, 1, 4, 5]]):
                return True
        except (NotImplementedError, KeyError, AttributeError):
            pass
        self.model.set_attn_implementation(own)
        return False


def _linear(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    """With few rows, as in decoding, a CPU is a third faster with the weight on the left and the rows in eights."""
    count = inputs.numel() // layer.in_features
    if torch.is_grad_enabled() or not 0 < count <= FEW_ROWS:
        return torch.nn.functional.linear(inputs, layer.weight)
    rows = torch.nn.functional.pad(inputs.reshape(count, -1), (0, 0, 0, -count % (4 if count <= 4 else 8)))
    return (layer.weight @ rows.T).T[:count].contiguous().view(*inputs.shape[:-1], layer.out_features)


def _load(folder: Path) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:
        raise UserError(f"model {folder} does not load: {describe(error).splitlines()[0]}") from error
    if missing := sorted(info["missing_keys"]):
        raise UserError(f"model {folder} lacks {len(missing)} of its weights, such as {missing[0]}")
    # A training run ignores these defaults, and odd ones would stop the save at its very end.
    model.generation_config = transformers.GenerationConfig.from_model_config(model.config)
    return model
