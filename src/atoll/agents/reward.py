"""Read the reward that a harness reports: what its function returned, or what its program wrote to a file."""

import math
from pathlib import Path
from typing import Any

from atoll.core.environment import Grade
from atoll.core.errors import Crash
from atoll.gateway.parse import load_json

MAX_BYTES = 2**20


def from_value(result: Any) -> Grade | Crash | None:
    """Read a number or a `Grade`. None means that no reward was reported, and anything else is a crash."""
    if result is None:
        return None
    grade = result if isinstance(result, Grade) else Grade(result)
    try:
        finite = math.isfinite(grade.reward)
    except (TypeError, ValueError, OverflowError):
        finite = False
    if not finite:
        return Crash("agent", f"the harness's reward must be a finite number, not {grade.reward!r:.80}")
    return Grade(float(grade.reward), grade.info)


def from_file(path: Path) -> Grade | Crash | None:
    """Read a number, or a JSON object with a `reward`, whose other keys are kept with the episode."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        return Crash("agent", f"the file ATOLL_REWARD is over {MAX_BYTES >> 20} MB")
    if not data.strip():  # a shell makes the file before the command that would fill it has run
        return None
    try:
        value = load_json(data)
    except ValueError:
        value = None
    if isinstance(value, dict) and "reward" in value:
        return from_value(Grade(value.pop("reward"), value))
    if isinstance(value, int | float):
        return from_value(value)
    text = data.decode(errors="replace").strip()
    wanted = 'a finite number, or a JSON object with one as "reward"'
    return Crash("agent", f"the file ATOLL_REWARD must hold {wanted}, not {text!r:.200}")
