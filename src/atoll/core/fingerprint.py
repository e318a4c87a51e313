"""Hash the user's code as this process has it loaded.

The file alone does not say what will run. A notebook's function has none, a module that was edited stays as it was
imported, and a function depends on the helpers and constants that it names.
"""

import functools
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

_PLAIN = (str, bytes, int, float, complex, bool, type(None), re.Pattern, Path, range)
_LIBRARIES = ("site-packages", "dist-packages")


def fingerprint(code: Any) -> str:
    """Hash `code` and the functions, classes and values that it names, but not those of installed libraries."""
    digest = xxhash.xxh3_128()
    seen: dict[int, Any] = {}
    pending = list(_parts(code, follow=True))
    while pending:
        value = pending.pop()
        if isinstance(value, _PLAIN):
            digest.update(repr(value.pattern if isinstance(value, re.Pattern) else value).encode(errors="replace"))
        elif id(value) not in seen:
            seen[id(value)] = value  # it is kept alive, so that its id is not used again
            pending += _parts(value)
    return digest.hexdigest()


def _parts(value: Any, follow: bool = False) -> Iterator[Any]:
    """Yield what a value is made of. A library's function or class is looked into only with `follow`."""
    kind = type(value)
    yield kind.__name__
    if isinstance(value, dict):
        yield from (part for pair in list(value.items()) for part in pair)
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(repr(item) for item in value if isinstance(item, (*_PLAIN, tuple)))
    elif kind is CodeType:
        yield from (value.co_code, value.co_names, value.co_consts)
    elif kind is functools.partial:
        yield from (value.func, value.args, value.keywords)
    elif inspect.ismethod(value):
        yield from (value.__func__, value.__self__)
    elif kind is property:
        yield value.fget
    elif kind is FunctionType and (follow or _is_user_module(value.__globals__.get("__name__", ""))):
        yield from _function_parts(value)
    elif inspect.isclass(value):
        yield value.__name__
        if follow or _is_user_module(value.__module__):
            members = vars(value).items()
            yield from (member for name, member in members if name not in ("__module__", "__firstlineno__"))
            yield value.__bases__
    elif _wrapped(value) is not None:
        yield value.__func__ if isinstance(value, staticmethod | classmethod) else _wrapped(value)
    elif kind is FunctionType or kind is ModuleType:
        yield value.__name__
    elif _is_user_module(kind.__module__) or follow:
        yield from (kind, getattr(value, "__dict__", None))


def _wrapped(value: Any) -> Any:
    """Return the function inside a library's decorator, or None."""
    return inspect.getattr_static(value, "__wrapped__", None)


def _function_parts(function: FunctionType) -> Iterator[Any]:
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    names = sorted(set(_names(function.__code__)))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # it has no value yet
            continue
    modules = set()
    for value in values:  # the list grows, so that `package.module.helper` is followed
        yield value
        if type(value) is ModuleType and value not in modules and _is_user_module(value.__name__):
            modules.add(value)
            values += [vars(value)[name] for name in names if name in vars(value)]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_user_module(module: str) -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    installed = package == "atoll" or package in sys.stdlib_module_names or any(name in file for name in _LIBRARIES)
    return module == "__main__" or not installed
