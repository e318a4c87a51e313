"""Keep freed memory for the next tensors. glibc would hand it back, and each step would fault its pages in again."""

import ctypes
import platform

# By their numbers in <malloc.h>. A thread's heaps hold 64 MB each, and padding of that size keeps the empty ones.
TRIM_THRESHOLD, TOP_PAD, MMAP_MAX = -1, -2, -4


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((TRIM_THRESHOLD, 2**30), (TOP_PAD, 2**26), (MMAP_MAX, 0)):
            ctypes.CDLL(None).mallopt(option, value)
