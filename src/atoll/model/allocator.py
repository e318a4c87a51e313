"""Make glibc keep freed memory for the next tensors.

By default it returns that memory to the system, and each step then has to fault its pages in again.
"""

import ctypes
import platform

# These are the numbers of the options in <malloc.h>.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 2**30)
    libc.mallopt(M_TOP_PAD, 2**26)  # a thread's heaps hold 64 MB each, and this much padding keeps the empty ones
    libc.mallopt(M_MMAP_MAX, 0)
