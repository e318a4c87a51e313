"""Make text from a model or a file safe to print."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters, so that the text cannot steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def step_count(steps: int) -> str:
    return "1 step" if steps == 1 else f"{steps} steps"
