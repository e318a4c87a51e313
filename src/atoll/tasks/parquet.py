"""Read Parquet rows as they were before they had to share a schema."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq


def parquet_rows(data: bytes, limit: int, wanted: Callable[[int], bool] | None) -> Iterator[tuple[str, Any]]:
    """Raises `ValueError`, also when the columns unpack to more than `limit` bytes."""
    too_large = ValueError(f"the file unpacks to over the limit of {limit >> 20} MB")
    number = size = 0
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        if sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups)) > limit:
            raise too_large
        restore: Any = _restorer(pa.struct(file.schema_arrow))
        for batch in file.iter_batches(batch_size=64, use_threads=False):
            if (size := size + batch.nbytes) > limit:
                raise too_large
            indices = range(number, number := number + len(batch))
            skipped = wanted is not None and not any(map(wanted, indices))  # converting is most of the cost
            for index, row in zip(indices, [None] * len(batch) if skipped else batch.to_pylist(), strict=True):
                yield f"row {index + 1}", row and restore(row)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"not a readable Parquet file: {error}") from None


def _restorer(kind: Any) -> Callable[[Any], Any] | None:
    """For values that are not null; None where they stay as they are. Made once, as Arrow's types are slow to ask."""
    if pa.types.is_struct(kind):
        fields = {field.name: _restorer(field.type) for field in kind}
        # A struct has every field of every row, and null where this row had none.
        return lambda value: {
            name: restore(item) if (restore := fields[name]) else item
            for name, item in value.items()
            if item is not None
        }
    if pa.types.is_map(kind):
        inner = _restorer(kind.item_type)
        return lambda value: {key: inner(item) if inner and item is not None else item for key, item in value}
    if hasattr(kind, "value_field") and (inner := _restorer(kind.value_type)):
        return lambda value: [None if item is None else inner(item) for item in value]
    return json.loads if getattr(kind, "extension_name", None) == "arrow.json" else None
