"""A model's vision tower, and the inputs that it gives to the language model.

An image replaces the embeddings of its placeholder tokens. In Qwen-VL it also changes the tokens' positions.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from atoll.core.errors import RunError
from atoll.core.images import Image, ImageSpan
from atoll.core.vision import Layout
from atoll.model.hardware import Hardware

CACHE_BYTES = 2**29


class TokenRange(NamedTuple):
    """The tokens from `start` to `stop` of a sequence, whose `ids` and `images` are given whole.

    The range may reach beyond `ids` at either end, for padding or for sampled tokens.
    """

    ids: Sequence[int]
    images: Sequence[ImageSpan]
    start: int
    stop: int


@dataclass(frozen=True)
class ImageInputs:
    """What images change in the tokens of one forward pass."""

    is_image: Tensor  # [tokens]: True where an image replaces the embedding
    features: Tensor | None  # [image tokens, levels, width]: the embedding, then what Qwen3-VL adds to early layers
    positions: Tensor | None  # [3, tokens]: time, row and column

    def select(self, tokens: Tensor) -> "ImageInputs":
        """Return the inputs of the tokens with these indices. An index past the end stands for padding."""
        clamped = tokens.clamp(max=len(self.is_image) - 1)
        is_image = self.is_image[clamped] & (tokens == clamped)
        feature_rows = (self.is_image.cumsum(0) - 1)[clamped[is_image]]
        features = None if self.features is None else self.features.index_select(0, feature_rows)
        positions = None if self.positions is None else self.positions[:, clamped]
        return ImageInputs(is_image, features, positions)


class FeatureCache:
    """The features of the most recently used images, from one version of a tower's weights."""

    def __init__(self) -> None:
        self._features: dict[str, Tensor] = {}  # by the image's hash, least recently used first
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, image: Image, encode: Callable[[Image], Tensor]) -> Tensor:
        with self._lock:
            features = self._features.pop(image.hash, None)
            if features is None:
                features = encode(image)
                self._bytes += features.nbytes
            while self._features and self._bytes > CACHE_BYTES:
                oldest = next(iter(self._features))
                self._bytes -= self._features.pop(oldest).nbytes
            self._features[image.hash] = features
            return features


# A frozen tower is the same in a process's actor, sampler, reference model and critic, so they share one cache.
_FROZEN_CACHES: WeakValueDictionary[tuple[Any, ...], FeatureCache] = WeakValueDictionary()


class VisionTower:
    def __init__(self, model: Any, folder: Path, layout: Layout, hardware: Hardware, frozen: bool) -> None:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self.model = model
        self.layout = layout
        self.device = torch.device(hardware.device)
        self.processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        self.encoded = 0  # counts the images that have been encoded
        self._frozen_cache: FeatureCache | None = None
        if frozen:
            modified_times = sorted(file.stat().st_mtime_ns for file in folder.glob("*.safetensors"))
            self._frozen_cache = _FROZEN_CACHES.setdefault((folder, *modified_times, layout, hardware), FeatureCache())

    def cache(self) -> FeatureCache:
        """Return a cache that is valid until the weights next change."""
        return self._frozen_cache or FeatureCache()

    def image_inputs(self, ranges: Sequence[TokenRange], cache: FeatureCache) -> ImageInputs | None:
        """Return the inputs for the concatenated ranges, or None if their sequences have no images."""
        if not any(tokens.images for tokens in ranges):
            return None
        is_image = np.zeros(sum(tokens.stop - tokens.start for tokens in ranges), dtype=bool)
        features = []
        encoded: dict[Image, Tensor] = {}  # keeps this pass's features, even if the cache drops them
        offset = 0  # where the current range begins in the concatenation
        for ids, images, start, stop in ranges:
            for shown in images:
                if shown.start >= stop or shown.end <= start:
                    continue
                if shown.image not in encoded:
                    encoded[shown.image] = cache.get(shown.image, self._encode)
                placeholders = self._placeholders(ids, shown, len(encoded[shown.image]))
                first, last = np.searchsorted(placeholders, [start, stop])
                is_image[placeholders[first:last] - start + offset] = True
                features.append(encoded[shown.image][first:last])
            offset += stop - start
        positions = None
        if not self.layout.per_tile:
            host_positions = np.concatenate([self._positions(tokens) for tokens in ranges], axis=1)
            positions = torch.from_numpy(host_positions).to(self.device)
        return ImageInputs(
            is_image=torch.from_numpy(is_image).to(self.device),
            features=torch.cat(features) if features else None,
            positions=positions,
        )

    def _placeholders(self, ids: Sequence[int], shown: ImageSpan, expected: int) -> np.ndarray:
        """Return the indices of an image's placeholder tokens."""
        # We look only inside the image's span. A placeholder that the model sampled is a token like any other.
        indices = shown.start + np.flatnonzero(np.array(ids[shown.start : shown.end]) == self.layout.placeholder)
        if len(indices) != expected:
            raise RunError(f"an image has {len(indices)} placeholder tokens, but this model gives it {expected}")
        return indices

    def _positions(self, tokens: TokenRange) -> np.ndarray:
        """Return the M-RoPE positions (Wang et al. 2024) as [3, tokens]: time, row and column.

        An image's tokens share one time, and have their own rows and columns. The text after the image continues from
        the largest of these.
        """
        index = np.arange(tokens.start, tokens.stop)
        positions = np.tile(index.clip(min=0), (3, 1))
        shift = 0  # how far the earlier images have put the positions behind the indices
        for shown in tokens.images:
            rows, columns = self.layout.grid(shown.image.width, shown.image.height)
            inside = (index >= shown.start) & (index < shown.end)
            cells = index[inside] - shown.start
            grid = np.stack([np.zeros_like(cells), cells // columns, cells % columns])
            positions[:, inside] = shown.start - shift + grid
            image_shift = rows * columns - max(rows, columns)
            positions[:, index >= shown.end] -= image_shift
            shift += image_shift
        return positions

    def _encode(self, image: Image) -> Tensor:
        """Return features of [image tokens, levels, width]. Each image goes alone, so no other can affect them."""
        inputs = self.processor(images=[image.pixels()], size=self.layout.size, return_tensors="pt")
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._frozen_cache):
            output = self.model.get_image_features(**inputs.to(self.device), return_dict=True)
        self.encoded += 1
        width = self.model.config.get_text_config().hidden_size
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([torch.cat(list(level)).reshape(-1, width) for level in levels], dim=1)
