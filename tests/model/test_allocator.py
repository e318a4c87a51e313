"""The memory of a process that multiplies matrices of many shapes."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import psutil, torch
from atoll.model import hardware
from atoll.model.settings import ModelSettings

weight = torch.randn(1024, 256, dtype=hardware.choose(ModelSettings(name="any", device="cpu")).dtype)
for lengths in (range(900, 700, -1), range(700, 100, -1)):
    for tokens in lengths:
        torch.nn.functional.linear(weight.new_ones(tokens, 256), weight)
    print(psutil.Process().memory_info().rss)
"""


@pytest.mark.slow
def test_memory_does_not_grow_with_each_new_number_of_tokens():
    variables = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
    ran = subprocess.run([sys.executable, "-c", PROGRAM], env=variables, capture_output=True, check=True)
    before, after = map(int, ran.stdout.split())
    assert after - before < 100e6
