"""How the process keeps and reuses memory on a CPU."""

import ctypes
import os
import platform

# These are the numbers of the options in <malloc.h>.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_MAX = -4
M_ARENA_MAX = -8
CACHED_SHAPES = 128  # enough for a few passes; compiling one again takes about a millisecond


def share_one_heap() -> None:
    """Call this before starting threads, since a thread keeps the heap that it has.

    By default glibc gives threads heaps of their own, and what is freed in one heap is no use to another.
    """
    _set_option(M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """By default glibc returns freed memory to the system, and each step then has to fault its pages in again."""
    _set_option(M_TRIM_THRESHOLD, 2**30)
    _set_option(M_TOP_PAD, 2**26)  # a thread's heaps hold 64 MB each, and this much padding keeps the empty ones
    _set_option(M_MMAP_MAX, 0)


def _set_option(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)


def limit_cached_products() -> None:
    """Call this before the first matrix product, which is when the limits are read.

    oneDNN, and PyTorch's layer over it, each cache a compiled product for 1,024 shapes. Nearly every pass has a new
    number of tokens, so those are seldom used again. They take a gigabyte, and leave gaps in the heap that take more.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(CACHED_SHAPES))
