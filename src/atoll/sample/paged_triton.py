"""A Triton kernel for `paged.py`. This module is imported only where Triton is installed.

Each row's keys are cut into splits, so that a few long rows still fill the GPU (Flash-Decoding, Dao et al. 2023). One
kernel attends within each split, and a second merges the splits. FlashAttention 2 and FlexAttention read a cache in
pages of many tokens, and FlashInfer plans each pass on the host, so none of them fits our cache and graphs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAMS = 2048  # about this many are launched, which is 16 for each multiprocessor of an H100
MAX_SPLITS = 32
TILE_BYTES = 2**14  # of the keys that a program reads at once
SMALLEST_TILE = 16  # `tl.dot` takes no shorter side


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    rows: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    """Compute what `paged.gather_and_attend` does. Nothing here waits for the device, or depends on the positions."""
    assert all(tensor.is_contiguous() for tensor in (keys, values, table, rows, positions))
    heads, count, key_size = query.shape
    key_heads, slots, value_size = values.shape
    wanted_splits = triton.cdiv(PROGRAMS, triton.next_power_of_2(count) * key_heads)
    splits = min(triton.next_power_of_2(wanted_splits), MAX_SPLITS)
    sizes = tile_sizes(heads // key_heads, key_size, value_size, query.itemsize)
    means = query.new_empty(count, heads, splits, value_size, dtype=torch.float32)
    log_totals = query.new_empty(count, heads, splits, dtype=torch.float32)
    output = query.new_empty(count, heads, value_size)
    by_row = query.transpose(0, 1).contiguous()
    attend_to_split[count, key_heads, splits](
        by_row, keys, values, table, rows, positions, means, log_totals, slots, table.shape[1], scale, window, **sizes
    )
    merge_splits[(count * heads,)](means, log_totals, output, splits, value_size, sizes["VALUE_TILE"])
    return output.transpose(0, 1)


def tile_sizes(group: int, key_size: int, value_size: int, itemsize: int) -> dict[str, int]:
    """Return the constants of `attend_to_split`. `group` is the number of query heads that share a key head."""
    sizes = {"GROUP": group, "KEY": key_size, "VALUE": value_size}
    tiles = {f"{name}_TILE": max(triton.next_power_of_2(size), SMALLEST_TILE) for name, size in sizes.items()}
    tokens = TILE_BYTES // (max(tiles["KEY_TILE"], tiles["VALUE_TILE"]) * itemsize)
    return sizes | tiles | {"TOKEN_TILE": min(max(tokens, SMALLEST_TILE), 64)}


@triton.jit
def attend_to_split(
    query: tl.tensor,  # [count, heads, KEY]
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    means: tl.tensor,  # gets each split's weighted mean of the values
    log_totals: tl.tensor,  # gets the logarithm of each split's total weight
    slot_count: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
) -> None:
    """Attend with the query heads of one token that share a key head, to one split of its keys."""
    token = tl.program_id(0)
    key_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)

    length = tl.load(positions + token).to(tl.int32) + 1
    first = tl.where(window > 0, tl.maximum(length - window, 0), 0)
    split_length = tl.cdiv(length - first, splits * TOKEN_TILE) * TOKEN_TILE
    start = first + split * split_length
    stop = tl.minimum(start + split_length, length)
    row = table + tl.load(rows + token) * table_width
    head_start = key_head.to(tl.int64) * slot_count  # a layer's cache may have more than 2³¹ values

    members = tl.arange(0, GROUP_TILE)
    heads = (token * tl.num_programs(1) + key_head) * GROUP + members
    is_head = members < GROUP
    key_columns = tl.arange(0, KEY_TILE)[None, :]
    value_columns = tl.arange(0, VALUE_TILE)[None, :]
    queries = tl.load(query + heads[:, None] * KEY + key_columns, is_head[:, None] & (key_columns < KEY), other=0.0)

    # The softmax is computed as it goes, with weights relative to the highest score so far.
    highest = tl.full([GROUP_TILE], float("-inf"), tl.float32)
    total = tl.zeros([GROUP_TILE], tl.float32)
    weighted = tl.zeros([GROUP_TILE, VALUE_TILE], tl.float32)
    for tile_start in range(start, stop, TOKEN_TILE):
        indices = tile_start + tl.arange(0, TOKEN_TILE)
        visible = indices < stop
        slots = (head_start + tl.load(row + indices, visible, other=0))[:, None]
        key_tile = tl.load(keys + slots * KEY + key_columns, visible[:, None] & (key_columns < KEY), other=0.0)
        value_mask = visible[:, None] & (value_columns < VALUE)
        value_tile = tl.load(values + slots * VALUE + value_columns, value_mask, other=0.0)
        scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee") * scale
        scores = tl.where(visible[None, :], scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        decay = tl.exp(highest - new_highest)
        weights = tl.exp(scores - new_highest[:, None])
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(value_tile.dtype), value_tile, weighted * decay[:, None], input_precision="ieee")
        highest = new_highest

    total = tl.where(start < stop, total, 1.0)  # a split with no keys has a mean of zero, and no weight
    places = heads * splits + split
    mean_mask = is_head[:, None] & (value_columns < VALUE)
    tl.store(means + places[:, None] * VALUE + value_columns, weighted / total[:, None], mean_mask)
    tl.store(log_totals + places, highest + tl.log(total), is_head)


@triton.jit
def merge_splits(
    means: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    SPLITS: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    """Average the splits of one head of one token, by their total weights."""
    head = tl.program_id(0)
    places = head * SPLITS + tl.arange(0, SPLITS)
    columns = tl.arange(0, VALUE_TILE)
    logs = tl.load(log_totals + places)
    weights = tl.exp(logs - tl.max(logs, 0))
    parts = tl.load(means + places[:, None] * VALUE + columns[None, :], columns[None, :] < VALUE, other=0.0)
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + head * VALUE + columns, merged, columns < VALUE)
