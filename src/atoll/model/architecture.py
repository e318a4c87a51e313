"""Find out which of our kinds of attention an architecture supports, by trying them.

The trials use a few layers with random weights, so they take only the memory of one matrix.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from atoll.core.errors import UserError
from atoll.model import attention, fla, linear_attention
from atoll.model.loading import replaced_parameters
from atoll.model.routing import Routers, attach, find_routers
from atoll.model.transformer import Transformer

STANDARD_LAYER_TYPES = {"full_attention", "sliding_attention"}
SMALL_VOCABULARY = 64
# The trials compute these two rows, and the tree into which they merge.
ROWS = [[3, 4, 5, 6], [3, 4, 7, 8]]
TREE_IDS = [3, 4, 5, 6, 7, 8]
TREE_POSITIONS = [0, 1, 2, 3, 2, 3]
TREE_ENDS = [6, 6, 4, 4, 6, 6]
NODES = [0, 1, 2, 3, 0, 1, 4, 5]  # where each token of the rows is in the tree


class AttentionSupport(NamedTuple):
    shares_prefixes: bool  # the model can compute a tree of tokens with any `Attend`, since all its layers call it
    accepts_attend: bool  # its layers call the `Attend` that we pass, even if only for separate rows
    shares_linear_state: bool = False  # it is a hybrid that can compute a tree with a `HybridAttention`


@torch.no_grad()
def configure_attention(transformer: Transformer, kernel: str) -> AttentionSupport:
    """Set the model's attention implementation to the best one that reproduces its own logits."""
    model, config = transformer.model, transformer.config
    class_name = type(model).__name__
    text_model = transformer.body if transformer.tower else model  # a vision tower keeps its own attention
    if getattr(config, "attn_logit_softcapping", None):
        text_model.set_attn_implementation("eager")  # SDPA would leave the cap out
    default_implementation = config._attn_implementation
    unusual_layers = set(getattr(config, "layer_types", None) or ()) - STANDARD_LAYER_TYPES
    # Chunked attention, for example, has a mask that a trial on four tokens would not reveal.
    has_unusual_mask = any("attention" in kind for kind in unusual_layers - {"linear_attention"})
    # This must reach every layer, and the small model below has only the first few.
    is_hybrid = unusual_layers == {"linear_attention"} and linear_attention.attach(transformer.body)

    with trial_model(transformer):
        trial = _Trial(transformer)
        if not trial.matches(transformer.hidden_rows(trial.rows)):
            raise UserError(f"model {transformer.folder}: {class_name} shapes its logits in an unknown way")
        # Another version of transformers may give the linear-attention layers other parts, or other arguments.
        with suppress(NotImplementedError, KeyError, AttributeError, TypeError):
            if is_hybrid:
                text_model.set_attn_implementation(attention.ROWS_IMPLEMENTATION)
                if trial.tree_matches(is_hybrid=True):
                    return AttentionSupport(shares_prefixes=False, accepts_attend=True, shares_linear_state=True)
        with suppress(NotImplementedError, KeyError, AttributeError):
            if text_model._supports_attention_backend and not unusual_layers:
                text_model.set_attn_implementation(attention.TREE_IMPLEMENTATION)
                if trial.tree_matches():
                    return AttentionSupport(shares_prefixes=True, accepts_attend=True)
            if kernel != "auto" and default_implementation == "sdpa" and not has_unusual_mask:
                text_model.set_attn_implementation(attention.ROWS_IMPLEMENTATION)
                if trial.rows_match():
                    return AttentionSupport(shares_prefixes=False, accepts_attend=True)

    if kernel not in ("auto", "unfused"):
        raise UserError(
            f'model.attention = "{kernel}" cannot compute the attention of {class_name}, which has a soft cap, sinks,'
            ' a bias or a form of its own: set model.attention = "auto" or "unfused"'
        )
    text_model.set_attn_implementation("eager" if kernel == "unfused" else default_implementation)
    return AttentionSupport(shares_prefixes=False, accepts_attend=False)


@torch.no_grad()
def configure_routers(transformer: Transformer) -> Routers | None:
    """Prepare a mixture's routers for replay. Return None if the model has none, or if they cannot be replayed."""
    layers = transformer.layer_list() or nn.ModuleList()
    routers = find_routers(layers)
    if not routers:
        return None
    rows = torch.tensor(ROWS, device=transformer.device)
    count = len(layers)  # the small model has fewer
    with trial_model(transformer):
        return attach(routers, count, lambda: transformer.hidden_rows(rows))


class _Trial:
    """Compares our ways to compute `ROWS` with the model's own forward pass."""

    def __init__(self, transformer: Transformer) -> None:
        self.transformer = transformer
        self.rows = torch.tensor(ROWS, device=transformer.device)
        self.expected = transformer.model(input_ids=self.rows, use_cache=False).logits.flatten(0, 1)

    def matches(self, hidden: Tensor) -> bool:
        error = (self.transformer.logits(hidden) - self.expected).abs().max()
        return bool(error <= 1e-3 * self.expected.abs().max())

    def tree_matches(self, is_hybrid: bool = False) -> bool:
        ids, positions, ends = torch.tensor([TREE_IDS, TREE_POSITIONS, TREE_ENDS], device=self.transformer.device)
        attend: attention.Attend = attention.TreeAttention(ends, positions)
        if is_hybrid:
            attend = linear_attention.HybridAttention(attend, ends, positions, self.transformer.config, uses_fla=False)
        hidden = self.transformer.hidden(ids, positions, attend)
        return self.matches(hidden[NODES])

    def rows_match(self) -> bool:
        attend = attention.TreeAttention(*attention.rows_as_tree(self.rows))
        hidden = self.transformer.hidden_rows(self.rows, attend)
        was_called = bool(attend.masks)  # a model that ignored it would match too
        return self.matches(hidden) and was_called


@contextmanager
def trial_model(transformer: Transformer) -> Iterator[None]:
    """Temporarily make the model small, random and fp32, to compare two ways of computing it.

    flash-linear-attention is left out. It would tune its kernels for fp32, which takes minutes, and it rounds to TF32.
    """
    with small_random_model(transformer, torch.float32), fla.unused_by(transformer.model):
        yield


@contextmanager
def small_random_model(transformer: Transformer, dtype: torch.dtype) -> Iterator[None]:
    """Temporarily give the model few layers, random weights and a small vocabulary."""
    embedding = transformer.model.get_input_embeddings()
    padding_id = embedding.padding_idx
    embedding.padding_idx = None
    try:
        with _few_layers(transformer), replaced_parameters(transformer.model, _random_weights(transformer, dtype)):
            yield
    finally:
        embedding.padding_idx = padding_id


@contextmanager
def _few_layers(transformer: Transformer) -> Iterator[None]:
    """Temporarily keep only enough of the first layers to have one of every kind, and at least two."""
    layers = transformer.layer_list() or nn.ModuleList()
    layer_types = getattr(transformer.config, "layer_types", None) or [None] * len(layers)
    kinds = [
        (layer_type, {type(module) for module in layer.modules()})
        for layer_type, layer in zip(layer_types, layers, strict=False)
    ]
    count = max([2, *(kinds.index(kind) + 1 for kind in kinds)])
    removed = list(layers)[count:]
    del layers[count:]
    try:
        yield
    finally:
        layers.extend(removed)


def _random_weights(transformer: Transformer, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return a value for every parameter. To save memory, they are overlapping views of one pool of numbers."""
    shapes = _shapes_with_small_vocabulary(transformer)
    stride = 64  # between the starts of two views
    pool_size = max(shape.numel() for shape in shapes.values()) + stride * len(shapes)
    numbers = torch.randn(100_003, generator=torch.Generator().manual_seed(0)) * transformer.config.hidden_size**-0.5
    pool = numbers.to(transformer.device, dtype).repeat(pool_size // len(numbers) + 1)
    weights = {}
    for index, (name, shape) in enumerate(shapes.items()):
        start = stride * index
        view = pool[start : start + shape.numel()].view(shape)
        is_norm_gain = view.ndim == 1 and "bias" not in name
        weights[name] = view + 1 if is_norm_gain else view
    return weights


def _shapes_with_small_vocabulary(transformer: Transformer) -> dict[str, torch.Size]:
    shapes = {name: parameter.shape for name, parameter in transformer.parameters().items()}
    embeddings = (transformer.model.get_input_embeddings(), transformer.model.get_output_embeddings())
    for module_name, module in transformer.model.named_modules():
        for name in (f"{module_name}.weight", f"{module_name}.bias"):
            if module in embeddings and name in shapes:
                shapes[name] = torch.Size([SMALL_VOCABULARY, *shapes[name][1:]])
    return shapes
