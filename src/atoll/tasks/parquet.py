"""Read the rows of a Parquet file.

Parquet gives every row the same schema, and fills the gaps with nulls. This module takes those nulls out again.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

Converter = Callable[[Any], Any]


def parquet_rows(data: bytes, max_bytes: int, row_filter: Callable[[int], bool] | None) -> Iterator[tuple[str, Any]]:
    """Yield each row with its place. Raises `ValueError`, also when the file unpacks to more than `max_bytes`."""
    too_large = ValueError(f"the file unpacks to over the limit of {max_bytes >> 20} MB")
    rows_read = 0
    bytes_read = 0
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        if sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups)) > max_bytes:
            raise too_large
        convert = _struct_converter(pa.struct(file.schema_arrow))
        for batch in file.iter_batches(batch_size=64, use_threads=False):
            bytes_read += batch.nbytes
            if bytes_read > max_bytes:
                raise too_large
            indices = range(rows_read, rows_read + len(batch))
            rows_read += len(batch)
            # Making Python objects is most of the cost, so it is skipped for a batch that the caller does not need.
            is_needed = row_filter is None or any(map(row_filter, indices))
            rows = batch.to_pylist() if is_needed else [None] * len(batch)
            for index, row in zip(indices, rows, strict=True):
                yield f"row {index + 1}", convert(row) if row else row
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"not a readable Parquet file: {error}") from None


def _converter(arrow_type: Any) -> Converter | None:
    """Return the function that restores a non-null value of this type, or None if such values need no change.

    It is built once for a file, since Arrow's types are slow to inspect.
    """
    if pa.types.is_struct(arrow_type):
        return _struct_converter(arrow_type)
    if pa.types.is_map(arrow_type):
        convert = _converter(arrow_type.item_type)
        return lambda pairs: {key: convert(item) if convert and item is not None else item for key, item in pairs}
    convert_item = _converter(arrow_type.value_type) if hasattr(arrow_type, "value_field") else None  # any kind of list
    if convert_item:
        return lambda items: [None if item is None else convert_item(item) for item in items]
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads
    return None


def _struct_converter(struct_type: Any) -> Converter:
    converters = {field.name: _converter(field.type) for field in struct_type}

    def convert_struct(struct: dict[str, Any]) -> dict[str, Any]:
        fields = {}
        for name, value in struct.items():
            if value is not None:  # a struct has the fields of every row, with null where this row had none
                convert = converters[name]
                fields[name] = convert(value) if convert else value
        return fields

    return convert_struct
