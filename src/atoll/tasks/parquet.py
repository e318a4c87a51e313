"""Read Parquet rows as they were before they had to share a schema."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq


def parquet_rows(data: bytes, limit: int) -> Iterator[tuple[str, Any]]:
    """Raises `ValueError`, also when the columns unpack to more than `limit` bytes."""
    too_large = ValueError(f"the file unpacks to over the limit of {limit >> 20} MB")
    number = size = 0
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        if sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups)) > limit:
            raise too_large
        kind = pa.struct(file.schema_arrow)
        for batch in file.iter_batches(batch_size=64, use_threads=False):
            if (size := size + batch.nbytes) > limit:
                raise too_large
            for row in batch.to_pylist():
                number += 1
                yield f"row {number}", _restore(row, kind)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"not a readable Parquet file: {error}") from None


def _restore(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if pa.types.is_struct(kind):
        # A struct has every field of every row, and null where this row had none.
        return {field.name: _restore(value[field.name], field.type) for field in kind if value[field.name] is not None}
    if pa.types.is_map(kind):
        return {key: _restore(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restore(item, kind.value_type) for item in value]
    return json.loads(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
