"""Read a data set of the Hugging Face hub."""

import os
from collections.abc import Iterator
from typing import Any

from atoll.core import extras
from atoll.core.errors import UserError, describe
from atoll.core.settings import HUB


def hub_rows(source: str) -> Iterator[tuple[str, Any]]:
    """Yield each row with its place. The `datasets` library caches what it downloads. Raises `UserError`."""
    match = HUB.fullmatch(source)
    if not match:
        raise UserError(f"{source}: write hub:OWNER/NAME:SPLIT, or hub:OWNER/NAME:CONFIG:SPLIT")
    extras.require("datasets", "hub", source)
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # otherwise the library reports each load to a counter
    import datasets

    try:
        dataset = datasets.load_dataset(match["name"], match["config"], split=match["split"])
        # An Arrow table gives an image as its file's bytes, and not decoded.
        batches = dataset.with_format("arrow").iter(256)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row
    except Exception as error:  # the library's errors have no common base class
        raise UserError(
            f"{source} cannot be loaded: {describe(error)}. A gated set needs HF_TOKEN; a local file works in its place"
        ) from error
