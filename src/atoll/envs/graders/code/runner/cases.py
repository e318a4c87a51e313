"""Run tests that are pairs of an input and an output: of a whole program, or of one function."""

import json
import math
import sys
from typing import Any

from . import FAILED, end
from .job import Job
from .link import Remote
from .solution import Solution

_START = "import sys; sys.path.append('runner.zip'); from runner.program import main; main()"


def run_program(job: Job) -> None:
    import subprocess  # imported only here, since it slows the start
    import tempfile

    with open("solution.py", "w", encoding="utf-8", errors="replace") as file:
        file.write(job["code"])
    command = [sys.executable, "-I", "-X", "utf8", "-c", _START, *job["provided"]]
    for given, expected in job["streams"]:
        # The input is a file, as in a contest, where a program may ask for its size.
        with tempfile.TemporaryFile() as stdin:
            stdin.write(given.encode())
            stdin.seek(0)
            ran = subprocess.run(command, stdin=stdin, capture_output=True)
        if ran.returncode:
            last_error_line = ran.stderr.decode(errors="replace").strip().rsplit("\n", 1)[-1]
            cause = last_error_line or f"exit code {ran.returncode}"
            end(FAILED, f"On the input {given!r:.300}, the program fails: {cause}")
        printed = ran.stdout.decode(errors="replace")
        if not _same_output(printed, expected):
            end(FAILED, f"On the input {given!r:.300}, the program prints {printed!r:.300}, not {expected!r:.300}.")


def _same_output(printed: str, expected: str) -> bool:
    words = printed.split()
    expected_words = expected.split()
    return len(words) == len(expected_words) and all(map(_same_word, words, expected_words))


def _same_word(word: str, expected: str) -> bool:
    """Compare exactly, except that a decimal may be off by one part in a million."""
    if word == expected:
        return True
    try:
        return "." in expected and math.isclose(float(word), float(expected), rel_tol=1e-6, abs_tol=1e-6)
    except ValueError:
        return False


def call_function(job: Job, solution: Solution) -> None:
    names = solution.load(job)
    name = job["function"]
    if "Solution" not in names and name not in names:
        end(FAILED, f"The code does not define {name}.")
    for arguments, accepted in job["calls"]:
        call = f"{name}({repr(arguments)[1:-1]:.300})"
        try:
            method = getattr(names["Solution"](), name, None) if "Solution" in names else None
            function = names[name] if method is None else method
            if job["int_keys"]:
                arguments = [_with_int_keys(argument) for argument in arguments]
            result = function(*arguments)
            if isinstance(result, Remote):  # such as a generator
                result = list(result)
        except Exception as error:
            end(FAILED, f"`{call}` fails: {type(error).__name__}: {error}")
        if not any(_same_value(result, expected) for expected in accepted):
            end(FAILED, f"`{call}` returns {result!r:.300}, not {accepted[-1]!r:.300}.")


def _with_int_keys(value: Any) -> Any:
    """Restore a dict's integer keys, which JSON turned into text."""
    if isinstance(value, dict) and all(key.removeprefix("-").isdecimal() for key in value):
        return {int(key): item for key, item in value.items()}
    return value


def _same_value(value: Any, expected: Any) -> bool:
    """Compare with a value that was stored as JSON. A float need agree to only five decimals, as on LeetCode."""
    if isinstance(expected, list):
        has_same_shape = isinstance(value, list | tuple) and len(value) == len(expected)
        return has_same_shape and all(map(_same_value, value, expected))
    if isinstance(expected, dict) and isinstance(value, dict):
        with_text_keys = {
            key if isinstance(key, str) else json.dumps(key, default=repr): item for key, item in value.items()
        }
        return with_text_keys.keys() == expected.keys() and all(
            _same_value(with_text_keys[key], expected[key]) for key in expected
        )
    if isinstance(expected, float) and isinstance(value, int | float):
        return math.isclose(value, expected, rel_tol=1e-9, abs_tol=1e-5)
    return bool(value == expected)
