"""Checks of the sampler's Triton kernel with no GPU. Each needs its own process, since Triton picks a mode on import.

python -m tests.support.triton_checks compile
TRITON_INTERPRET=1 python -m tests.support.triton_checks interpret
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from atoll.sample import paged_triton

SMALLEST_SHARED_MEMORY = 99 * 1024  # for one program, among GPUs since Ampere


def inputs(lengths, heads, key_heads, key_size, value_size, dtype):
    """Return a cache in which only the sequences' own slots are finite, and which they share in part."""
    slot_count = sum(lengths) + 7
    free = torch.randperm(slot_count).int()
    table = free[-1].repeat(len(lengths) + 1, max(lengths) + 3)
    rows = torch.randperm(len(table))[1:]
    for row, own in zip(rows, free[:-7].split(lengths), strict=True):
        table[row, : len(own)] = own
        table[row, 0] = free[0]
    keys, values = (torch.randn(key_heads, slot_count, size).to(dtype) for size in (key_size, value_size))
    keys[:, free[-7:]] = values[:, free[-7:]] = torch.nan
    query = torch.randn(heads, len(lengths), key_size).to(dtype)
    return query, keys, values, table, rows, torch.tensor(lengths) - 1


def by_definition(query, keys, values, table, rows, positions, scale, window):
    output = torch.empty(*query.shape[:2], values.shape[2], dtype=torch.float64)
    for token, (row, position) in enumerate(zip(rows, positions, strict=True)):
        slots = table[row, : position + 1][-window:]
        for head in range(len(query)):
            shared = head // (len(query) // len(keys))
            weights = (keys[shared, slots].double() @ query[head, token].double() * scale).softmax(0)
            output[head, token] = weights @ values[shared, slots].double()
    return output


def interpret():
    paged_triton.PROGRAMS = 16  # so that a split has several tiles
    for lengths, shape, window, dtype in [
        ([1, 64, 65, 300], (4, 2, 8, 8), 0, torch.float32),
        ([3, 70, 71, 333], (6, 2, 24, 40), 70, torch.float32),
        ([700], (17, 1, 16, 16), 0, torch.float32),
        ([2, 9, 130] * 3, (2, 2, 128, 128), 0, torch.float16),  # the interpreter has no bf16
        ([5], (1, 1, 8, 8), 1, torch.float32),
    ]:
        arguments = (*inputs(lengths, *shape, dtype), 0.3, window)
        tolerance = 1e-5 if dtype == torch.float32 else 4e-3
        output = paged_triton.attend(*arguments)
        assert output.dtype == dtype
        torch.testing.assert_close(output.double(), by_definition(*arguments), atol=tolerance, rtol=0)


def compile_for_h100():
    """Go through the real launch, so that Triton specialises on the real arguments, but stop before the GPU."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **options: compiled.append(run(*args, **options | {"warmup": True}))
    for lengths, shape, window, dtype in [
        ([16] * 63 + [17], (16, 8, 128, 128), 0, torch.bfloat16),  # Qwen3-0.6B
        ([5] * 256, (8, 8, 256, 256), 1, torch.float32),  # the largest tiles, and one split
    ]:
        paged_triton.attend(*inputs(lengths, *shape, dtype), 0.1, window)
    assert len(compiled) == 4
    for kernel in compiled:
        print(kernel.name, kernel.metadata.shared, "bytes of shared memory")
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SMALLEST_SHARED_MEMORY


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_h100}[sys.argv[1]]()
