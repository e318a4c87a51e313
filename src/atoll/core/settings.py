"""The base of every part's settings, and the types of the values that name files."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, field_validator

REFERENCE = re.compile(r"(?P<where>.+\.py|[A-Za-z_][\w.]*):(?P<name>[A-Za-z_]\w*)")


class Settings(BaseModel):
    """A table of a recipe. Each field's docstring is its entry in the manual."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and "bool" not in str(cls.model_fields[info.field_name or ""].annotation):
            raise ValueError("it cannot be true or false")
        return value


class Override(str):
    """A value from the command line: as a path, it starts at the working folder and not at the recipe's."""


def is_url(value: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]+(://|::)", value))


def locate(value: str, info: ValidationInfo) -> str:
    """The absolute path that `value` means, given where it was written."""
    base = Path.cwd() if isinstance(value, Override) else (info.context or {}).get("base", Path.cwd())
    return os.path.abspath(base / os.path.expanduser(value))


def _path(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, os.PathLike):
        value = Override(os.fspath(value))
    if value == "":
        raise ValueError("the path is empty")
    return locate(value, info) if isinstance(value, str) else value


def _reference(value: Any, info: ValidationInfo) -> Any:
    match = REFERENCE.fullmatch(value) if isinstance(value, str) else None
    return locate(value, info) if match and match["where"].endswith(".py") else value


def _source(value: Any, info: ValidationInfo) -> Any:
    return (_reference if isinstance(value, str) and REFERENCE.fullmatch(value) else _path)(value, info)


# A file or folder.
Location = Annotated[str, BeforeValidator(_path)]
# A built-in name, or the user's own code as `file.py:Name` or `package.module:Name`.
Reference = Annotated[str, BeforeValidator(_reference)]
# A `Location`, or a `Reference` to a function that yields rows.
Source = Annotated[str, BeforeValidator(_source)]
