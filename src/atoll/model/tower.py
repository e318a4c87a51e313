"""A model's vision tower, and what images change in a row of tokens: some embeddings, and in Qwen-VL the positions."""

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
from atoll.core.images import Image, Shown
from atoll.core.vision import Layout
from atoll.model.hardware import Hardware

CACHE_BYTES = 2**29


class Run(NamedTuple):
    """Tokens `start` to `stop` of a sequence. Those outside it are padding."""

    ids: Sequence[int]
    images: Sequence[Shown]
    start: int
    stop: int


@dataclass(frozen=True)
class ImageInputs:
    """Of some runs, laid one after another."""

    where: Tensor  # [tokens]: whether an image replaces its embedding
    features: Tensor | None  # [those tokens, depth, width]: the embedding, then what Qwen3-VL adds to early layers
    positions: Tensor | None  # [3, tokens]: time, row and column

    def part(self, own: Tensor) -> "ImageInputs":
        """Of some of the tokens, or of padding after them."""
        inside = own.clamp(max=len(self.where) - 1)
        where = self.where[inside] & (own == inside)
        rows = (self.where.cumsum(0) - 1)[inside[where]]
        features = None if self.features is None else self.features.index_select(0, rows)
        return ImageInputs(where, features, None if self.positions is None else self.positions[:, inside])


class Features:
    """Those of the images used last, from one version of a tower."""

    def __init__(self) -> None:
        self._held: dict[str, Tensor] = {}
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, image: Image, encode: Callable[[Image], Tensor]) -> Tensor:
        with self._lock:
            if (features := self._held.pop(image.hash, None)) is None:
                features = encode(image)
                self._bytes += features.nbytes
            while self._held and self._bytes > CACHE_BYTES:
                self._bytes -= self._held.pop(next(iter(self._held))).nbytes
            self._held[image.hash] = features
            return features


# A frozen tower is the same in a process's actor, sampler, reference and critic.
_FROZEN: WeakValueDictionary[tuple[Any, ...], Features] = WeakValueDictionary()


class Tower:
    def __init__(self, model: Any, folder: Path, layout: Layout, hardware: Hardware, frozen: bool) -> None:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self.model, self.layout, self.device = model, layout, torch.device(hardware.device)
        self.processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        self.encoded = 0  # images so far
        written = sorted(file.stat().st_mtime_ns for file in folder.glob("*.safetensors"))
        self._frozen = _FROZEN.setdefault((folder, *written, layout, hardware), Features()) if frozen else None

    def cache(self) -> Features:
        """One that is good until the weights next change."""
        return self._frozen or Features()

    def sight(self, runs: Sequence[Run], cache: Features) -> ImageInputs | None:
        """None if the runs are like any text."""
        if not any(run.images for run in runs):
            return None
        where, features, used = np.zeros(sum(run.stop - run.start for run in runs), dtype=bool), [], 0
        encoded: dict[Image, Tensor] = {}  # whatever the cache drops meanwhile
        for ids, images, start, stop in runs:
            for shown in (shown for shown in images if shown.start < stop and shown.end > start):
                # Only here: a placeholder that the model sampled is a token like any other.
                places = shown.start + np.flatnonzero(np.array(ids[shown.start : shown.end]) == self.layout.placeholder)
                if shown.image not in encoded:
                    encoded[shown.image] = cache.get(shown.image, self._encode)
                if len(places) != (count := len(encoded[shown.image])):
                    raise RunError(f"an image has {len(places)} placeholder tokens, but this model gives it {count}")
                first, last = np.searchsorted(places, [start, stop])
                where[places[first:last] - start + used] = True
                features.append(encoded[shown.image][first:last])
            used += stop - start
        positions = None if self.layout.per_tile else np.concatenate([self._positions(run) for run in runs], axis=1)
        return ImageInputs(
            torch.from_numpy(where).to(self.device),
            torch.cat(features) if features else None,
            None if positions is None else torch.from_numpy(positions).to(self.device),
        )

    def _positions(self, run: Run) -> np.ndarray:
        """M-RoPE (Wang et al. 2024): an image's tokens have one time, and their own rows and columns. The text after
        it goes on from the largest of these."""
        index = np.arange(run.start, run.stop)
        positions, saved = np.tile(index.clip(min=0), (3, 1)), 0
        for shown in run.images:
            rows, columns = self.layout.grid(shown.image.width, shown.image.height)
            inside = (index >= shown.start) & (index < shown.end)
            cells = index[inside] - shown.start
            positions[:, inside] = shown.start - saved + np.stack([cells * 0, cells // columns, cells % columns])
            positions[:, index >= shown.end] -= rows * columns - max(rows, columns)
            saved += rows * columns - max(rows, columns)
        return positions

    def _encode(self, image: Image) -> Tensor:
        """Each image alone, so that its features do not depend on its neighbours."""
        inputs = self.processor(images=[image.pixels()], size=self.layout.size, return_tensors="pt")
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._frozen):
            output = self.model.get_image_features(**inputs.to(self.device), return_dict=True)
        self.encoded += 1
        width = self.model.config.get_text_config().hidden_size
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([torch.cat([*level]).reshape(-1, width) for level in levels], dim=1)
