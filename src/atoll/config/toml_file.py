"""Read a recipe's TOML, within limits on its size and its nesting."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from atoll.core.errors import UserError
from atoll.tasks.formats import encoding_error

MAX_BYTES = 2**20
MAX_DEPTH = 32
TOO_DEEP = f"is nested too deeply: the limit is {MAX_DEPTH} levels"
# A key with over 200 parts, as in `a.b."c".d ...`. The time and memory that tomllib takes grow with the square of
# that number, so it must not see such a key.
_LONG_KEY = re.compile(
    r"""(?m)(?:^[ \t\[]*+|[{,][ \t]*+)(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){200}"""
)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over the limit of 1 MB for a recipe")
        return parse_toml(path.read_text(json.detect_encoding(path.read_bytes())))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise encoding_error(path, error) from None
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise UserError(f"{path} {TOO_DEEP}") from None


def parse_toml(text: str) -> dict[str, Any]:
    """Raises `ValueError` for bad syntax, and `RecursionError` for very deep nesting."""
    if _LONG_KEY.search(text):
        raise RecursionError
    return tomllib.loads(text)
