import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.parts import require


@pytest.mark.slow
@pytest.mark.parametrize("check", ["interpret", "compile"])
def test_the_kernel_is_right_in_the_interpreter_and_compiles_for_an_h100(check, tmp_path):
    require(importlib.util.find_spec("triton"), "Triton")
    environment = os.environ | {"TRITON_INTERPRET": str(int(check == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.triton_checks", check]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
