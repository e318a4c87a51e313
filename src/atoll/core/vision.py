"""The `[vision]` table, and how many tokens a model gives an image.

This repeats the arithmetic of transformers' image processors, since those import torch. Tests check that both agree.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from atoll.core.errors import UserError, describe
from atoll.core.images import ImageSpan
from atoll.core.settings import Settings

TILED = ("idefics3", "smolvlm")
GRIDDED = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
# These are as often used for text alone, so their vision towers load only with a `[vision]` table.
OPTIONAL_VISION = ("qwen3_5", "qwen3_5_moe")
MAX_ASPECT = 200


class VisionSettings(Settings):
    max_size: int | None = Field(default=None, ge=32)
    """Images are scaled down to a square of this many pixels a side, or to its area. By default, the model's own."""
    max_images: int | None = Field(default=None, ge=1)
    """The most images that stay in the context. Older ones become the text `[image]`. By default, all stay."""
    frozen: bool = True
    """Leave the vision tower and its projection untrained, so that each image is encoded once in a run."""


@dataclass(frozen=True)
class Layout:
    """How a model turns an image into tokens.

    A tiled model (Idefics3) cuts an image into tiles of `per_tile` tokens, and adds one tile of the whole image. A
    gridded model (Qwen-VL) has one token for each cell of a grid.
    """

    placeholder: int  # the id of the tokens whose embeddings an image replaces
    cell: int  # pixels along the side of a tile or a cell
    longest_edge: int  # as in the processor: with tiles, pixels along the longer side; with a grid, the most pixels
    shortest_edge: int = 0  # with a grid, the fewest pixels
    per_tile: int = 0  # 0 with a grid
    splits: bool = True  # if not, a tiled model has only the tile of the whole image

    @property
    def signature(self) -> str:
        """This layout's part of a renderer's fingerprint. Stored runs hold that, so this text must not change."""
        return (
            f"Layout(placeholder={self.placeholder}, cell={self.cell}, most={self.longest_edge}, "
            f"least={self.shortest_edge}, per_tile={self.per_tile}, splits={self.splits})"
        )

    @classmethod
    def of(cls, folder: Path, settings: VisionSettings | None) -> "Layout | None":
        """Read the layout of the model in `folder`, or return None if it takes only text. Raises `UserError`."""
        config = read_json(folder / "config.json")
        kind = config.get("model_type")
        if not settings and kind not in TILED + GRIDDED:
            return None
        if kind not in TILED + GRIDDED + OPTIONAL_VISION:
            known = ", ".join(TILED + GRIDDED + OPTIONAL_VISION)
            raise UserError(f"[vision] has no effect: the model is a {kind}, and images need one of {known}")
        max_size = settings.max_size if settings else None
        processor = read_json(folder / "processor_config.json")
        image_processor = processor.get("image_processor") or read_json(folder / "preprocessor_config.json")
        try:
            size = image_processor.get("size") or {}
            placeholder = config["image_token_id"]
            if kind in TILED:
                model_size = size["longest_edge"]
                layout = cls(
                    placeholder,
                    cell=image_processor["max_image_size"]["longest_edge"],
                    longest_edge=max_size or model_size,
                    per_tile=processor["image_seq_len"],
                    splits=image_processor.get("do_image_splitting", True),
                )
            else:
                model_pixels = image_processor.get("max_pixels") or size["longest_edge"]
                model_size = math.isqrt(model_pixels)
                max_pixels = max_size**2 if max_size else model_pixels
                min_pixels = min(max_pixels, image_processor.get("min_pixels") or size["shortest_edge"])
                cell = image_processor["patch_size"] * image_processor["merge_size"]
                layout = cls(placeholder, cell, max_pixels, min_pixels)
        except (KeyError, TypeError) as error:
            raise UserError(f"model {folder}: its image processor's files are missing, or lack {error}") from None
        if max_size and max_size > model_size:
            raise UserError(f"vision.max_size = {max_size} is over the model's own limit of {model_size}")
        return layout

    @property
    def size(self) -> dict[str, int]:
        """The `size` argument for the image processor."""
        if self.per_tile:
            return {"longest_edge": self.longest_edge}
        return {"longest_edge": self.longest_edge, "shortest_edge": self.shortest_edge}

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the rows and columns of an image's tiles or cells. Raises `ValueError`."""
        if max(width, height) > MAX_ASPECT * min(width, height):
            raise ValueError(f"an image of {width} by {height} pixels is over {MAX_ASPECT} times as long as wide")
        return self._tiles(width, height) if self.per_tile else self._cells(width, height)

    def count(self, width: int, height: int) -> int:
        """Return how many placeholder tokens an image takes."""
        cells = math.prod(self.grid(width, height))
        if not self.per_tile:
            return cells
        tiles = cells + 1 if cells > 1 else 1
        return self.per_tile * tiles

    def expand(self, width: int, height: int, token: str) -> str:
        """Return the text that replaces the one `token` that a chat template writes for an image."""
        rows, columns = self.grid(width, height)
        if not self.per_tile:
            return token * (rows * columns)
        edge = "<fake_token_around_image>"
        tile = token * self.per_tile
        whole = f"{edge}<global-img>{tile}{edge}"
        if rows * columns <= 1:
            return whole
        lines = ["".join(f"{edge}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)) for r in range(rows)]
        return "\n".join(lines) + "\n\n" + whole

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        is_wide = width >= height
        width, height = _scaled(width, height, self.longest_edge)
        # The shorter side is rounded up to an even number.
        if is_wide:
            height = max(1, height + height % 2)
        else:
            width = max(1, width + width % 2)
        width, height = _scaled(width, height, math.ceil(max(width, height) / self.cell) * self.cell)
        return (math.ceil(height / self.cell), math.ceil(width / self.cell)) if self.splits else (1, 1)

    def _cells(self, width: int, height: int) -> tuple[int, int]:
        rows = round(height / self.cell)
        columns = round(width / self.cell)
        pixels = rows * columns * self.cell**2
        if pixels > self.longest_edge:
            shrink = math.sqrt(height * width / self.longest_edge)
            return max(1, math.floor(height / shrink / self.cell)), max(1, math.floor(width / shrink / self.cell))
        if pixels < self.shortest_edge:
            grow = math.sqrt(self.shortest_edge / (height * width))
            return math.ceil(height * grow / self.cell), math.ceil(width * grow / self.cell)
        return rows, columns


def _scaled(width: int, height: int, longer: int) -> tuple[int, int]:
    ratio = width / height
    return (longer, int(longer / ratio)) if width >= height else (int(longer * ratio), longer)


def prefix_keys(ids: list[int], images: Sequence[ImageSpan]) -> list[int]:
    """Return the ids by which to compare prefixes.

    All images have the same placeholder ids, so each image's first id is replaced by its hash, as a negative number.
    """
    if images:
        ids = list(ids)
        for span in images:
            if span.start < len(ids):
                ids[span.start] = ~int(span.image.hash, 16)
    return ids


def read_json(path: Path) -> dict[str, Any]:
    """Return a JSON file's object, which is empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} cannot be read: {describe(error)}") from None
