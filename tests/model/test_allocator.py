"""The memory of a process that trains on a CPU."""

import os
import platform
import subprocess
import sys

import pytest

MANY_SHAPES = """
import psutil, torch
from atoll.model import hardware
from atoll.model.settings import ModelSettings

weight = torch.randn(1024, 256, dtype=hardware.choose(ModelSettings(name="any", device="cpu")).dtype)
for lengths in (range(900, 700, -1), range(700, 100, -1)):
    for tokens in lengths:
        torch.nn.functional.linear(weight.new_ones(tokens, 256), weight)
    print(psutil.Process().memory_info().rss)
"""
TWO_THREADS = """
import psutil, threading
from atoll.model import allocator

def work():
    blocks = [b"x" * 1_000_000 for _ in range(300)]
    del blocks[:-1]
    print(psutil.Process().memory_info().rss)

allocator.share_one_heap()
allocator.keep_freed_memory()
work()
threading.Thread(target=work).start()
"""


@pytest.mark.slow
def test_memory_does_not_grow_with_each_new_number_of_tokens():
    variables = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
    ran = subprocess.run([sys.executable, "-c", MANY_SHAPES], env=variables, capture_output=True, check=True)
    before, after = map(int, ran.stdout.split())
    assert after - before < 100e6


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these options")
def test_a_thread_reuses_the_memory_that_another_has_freed():
    ran = subprocess.run([sys.executable, "-c", TWO_THREADS], capture_output=True, check=True)
    first, second = map(int, ran.stdout.split())
    assert second - first < 50e6
