"""The base of every part's settings, and the types with which a setting says what kind of key it is.

    class MySettings(EnvSettings):
        data: LocalPath                 # copied to cluster nodes and cloud machines
        token: Variable                 # names a secret, which is passed on and never stored
        timeout: Free[float] = 10.0     # may change when a run resumes

The run, the cluster and the cloud read these traits, so none of them needs to know which settings it has.
"""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo, field_validator

from atoll.core.errors import UserError

CONTENT = "content-hash:"  # in a run's event log, this starts the value that stands for a data file
REFERENCE = re.compile(r"(?P<where>.+\.py|[A-Za-z_][\w.]*):(?P<name>[A-Za-z_]\w*)")
HUB = re.compile(r"hub:(?P<name>[\w.-]+/[\w.-]+)(:(?P<config>[^:\[]+))?:(?P<split>\w[^:\[]*(\[.*\])?)")


class Trait(Enum):
    FREE = "may change when a run resumes, and may differ between islands"
    UNSCORED = "does not change the reward of a held-out task, so an earlier evaluation still holds"
    PATH = "may name a local file or folder, or a function in a file"
    DATA = "may name a file or folder that is known by its content, and not by where it lies"
    CODE = "may name the user's code, which a resume knows by its name and an evaluation by its content"
    INPUT = "is read only by the run's main process, so cluster nodes need no copy"
    NOT_COPIED = "names a place that is not copied whole to other machines"
    SECRET = "names environment variables that hold secrets"


class Settings(BaseModel):
    """A table of a recipe. Each field's docstring is its entry in the manual."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and "bool" not in str(cls.model_fields[info.field_name or ""].annotation):
            raise ValueError("it cannot be true or false")
        return value

    @classmethod
    def traits(cls, key: str) -> set[Trait]:
        field = cls.model_fields[key]
        return {part for part in _parts_of(field.annotation, *field.metadata) if isinstance(part, Trait)}

    @classmethod
    def keys_with(cls, trait: Trait) -> list[str]:
        return [key for key in cls.model_fields if trait in cls.traits(key)]

    @classmethod
    def subtable(cls, key: str) -> "type[Settings] | None":
        """Return the settings of the table under `key`, or None if that key holds a plain value."""
        parts = _parts_of(cls.model_fields[key].annotation)
        return next((part for part in parts if isinstance(part, type) and issubclass(part, Settings)), None)

    def tables(self) -> Iterator["Settings"]:
        """Yield this table and every table inside it."""
        yield self
        for key in type(self).model_fields:
            for item in _items(getattr(self, key)):
                if isinstance(item, Settings):
                    yield from item.tables()

    def values_with(self, trait: Trait, unless: Collection[Trait] = ()) -> list[str]:
        """Return the values of the keys that have `trait` and none of `unless`, here and in inner tables."""
        return [
            item
            for table in self.tables()
            for key in table.keys_with(trait)
            if table.traits(key).isdisjoint(unless)
            for item in _items(getattr(table, key))
            if isinstance(item, str)
        ]

    @property
    def variables(self) -> list[str]:
        """The names of the environment variables that have its secrets."""
        return self.values_with(Trait.SECRET)

    @property
    def program(self) -> "ProgramFiles | None":
        """The files of the user's program that this table starts, if it starts one."""
        return None


@dataclass(frozen=True)
class ProgramFiles:
    """The files that another machine needs to run the user's program."""

    folder: str  # its working folder, whose Python files are copied
    scripts: list[str]  # the files that its command names
    whole_folder: bool = False  # whether it needs every file in its folder


def registry(key: str, *classes: str) -> dict[str, Any]:
    """Import each settings class, given as `module:Name`, and list it under its default for `key`."""
    return {settings.model_fields[key].default: settings for settings in map(resolve_name, classes)}


def _parts_of(*annotations: Any) -> Iterator[Any]:
    for annotation in annotations:
        yield annotation
        yield from _parts_of(*get_args(annotation))


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class Override(str):
    """A value from the command line: as a path, it starts at the working folder and not at the recipe's."""


def is_url(value: object) -> bool:
    return isinstance(value, str) and bool(re.match(r"[A-Za-z][\w+.-]+(://|::)", value))


def is_hub(value: object) -> bool:
    return isinstance(value, str) and bool(re.match(r"hub:[\w.-]+/", value))


def is_gym(value: object) -> bool:
    return isinstance(value, str) and value.startswith("reasoning-gym:")


def refuse_credentials(url: str) -> str:
    """Refuse a URL with credentials, since URLs are written to the event log and to `recipe.toml`.

    The error is not a `ValueError`, because pydantic's report of one would repeat the URL.
    """
    if re.search(r"://[^/@]*:[^@]*@|https?://[^/]*@|\?", url):
        raise UserError(
            f"a {url.split(':')[0]} URL holds a password, a token or a query, which would be stored with the run: "
            "give credentials in the environment"
        )
    return url


def local_path(place: str) -> Path | None:
    """Return the file or folder that a key's value names. For `file.py:name`, that is the file.

    Return None for a built-in name, a module, a hub name or a URL.
    """
    if not os.path.isabs(place):
        return None
    code = None if os.path.exists(place) else REFERENCE.fullmatch(place)
    return Path(code["where"] if code else place)


def locate(value: str, info: ValidationInfo) -> str:
    """Return the absolute path that `value` means, given where it was written."""
    base = Path.cwd() if isinstance(value, Override) else (info.context or {}).get("base", Path.cwd())
    return os.path.abspath(base / os.path.expanduser(value))


def _path(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, os.PathLike):
        value = Override(os.fspath(value))
    if is_url(value):
        raise ValueError("it must be on this machine, and not a URL")
    if value == "":
        raise ValueError("the path is empty")
    return locate(value, info) if isinstance(value, str) else value


def _location(value: Any, info: ValidationInfo) -> Any:
    return refuse_credentials(str(value)) if is_url(value) else _path(value, info)


def _reference(value: Any, info: ValidationInfo) -> Any:
    match = REFERENCE.fullmatch(value) if isinstance(value, str) else None
    return _path(value, info) if match and match["where"].endswith(".py") else value


def _source(value: Any, info: ValidationInfo) -> Any:
    if is_hub(value) or is_gym(value):
        return value
    if isinstance(value, str) and REFERENCE.fullmatch(value):
        return _reference(value, info)
    return _location(value, info)


def _variable(name: str, info: ValidationInfo) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*|[a-z_]+", name):
        # This is not a `ValueError`, because pydantic's report of one would repeat what may be a key.
        raise UserError(f"{info.field_name} must have a variable's name, such as MY_KEY or my_key, and not its value")
    return name


# The name of an environment variable that holds a secret. A key such as `hf_aB3` must not pass for one.
Variable = Annotated[str, AfterValidator(_variable), Trait.SECRET]
# A file or folder on this machine.
LocalPath = Annotated[str, BeforeValidator(_path), Trait.PATH, Trait.DATA]
# A file or folder, here or at an fsspec URL.
Location = Annotated[str, BeforeValidator(_location), Trait.PATH, Trait.DATA]
# A built-in name, or the user's own code as `file.py:Name` or `package.module:Name`.
Reference = Annotated[str, BeforeValidator(_reference), Trait.PATH, Trait.CODE]
# A `Location`, a data set of the hub, or a `Reference` to a function that yields rows.
Source = Annotated[str, BeforeValidator(_source), Trait.PATH, Trait.DATA]
# A name or a path, which its table makes absolute with a validator of its own.
MaybePath = Annotated[str, Trait.PATH]

# Each of these gives a key of type T the trait of the same name.
T = TypeVar("T")
Free = Annotated[T, Trait.FREE]
Unscored = Annotated[T, Trait.UNSCORED]
Input = Annotated[T, Trait.INPUT]
NotCopied = Annotated[T, Trait.NOT_COPIED]
