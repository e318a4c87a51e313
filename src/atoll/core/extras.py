"""Check for the optional libraries that only some recipes need."""

import importlib.util

from atoll.core.errors import UserError


def require(module: str, extra: str, why: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{why} needs {module}. Install it from atoll's folder: pip install '.[{extra}]'")
