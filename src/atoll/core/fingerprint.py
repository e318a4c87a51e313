"""Hash the user's code as this process has it loaded.

The file alone does not say what will run. A notebook's function has none, a module that was edited stays as it was
imported, and a function depends on the helpers and constants that it names. The hash leaves out what changes while the
code stays the same: line numbers, API keys, and the state that the code keeps, such as a counter.
"""

import dataclasses
import datetime
import functools
import importlib
import importlib.util
import inspect
import numbers
import operator
import re
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import xxhash

from atoll.core import bytecode, credentials, variables
from atoll.core.variables import Place, is_user_module

# The `repr` of each of these is the same in every process.
_PLAIN = (
    *(str, bytes, bytearray, numbers.Number, type(None), PurePath, range, slice, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta, operator.itemgetter, operator.attrgetter, MethodDescriptorType),
)
# A class's other special members are made by Python or a library, and may hold line numbers or addresses.
_SPECIAL_MEMBERS = ("__doc__", "__pydantic_fields__")
_API_KEY_NAME = re.compile(r"(?i)(api|access|auth).?(key|token)$")


def _array_content(array: Any) -> Any:
    return array.tolist() if array.dtype.hasobject else (array.shape, xxhash.xxh3_128_digest(array.tobytes()))


def _tensor_content(tensor: Any) -> Any:
    if tensor.is_meta or tensor.is_sparse or tensor.is_quantized:
        return tuple(tensor.shape)
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)  # NumPy has no bf16


# This reads the content of a library's container, by its package and the name of its class.
_CONTENT: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("numpy", "ndarray"): _array_content,
    ("numpy", "bool"): bool,
    ("torch", "Tensor"): _tensor_content,
    ("torch", "Parameter"): _tensor_content,
    ("pandas", "DataFrame"): lambda table: table.to_dict(),
    ("pandas", "Series"): lambda column: column.to_dict(),
    # One on disk may be too large to read, and the library has hashed the steps that made it.
    ("datasets", "Dataset"): lambda dataset: dataset._fingerprint if dataset.cache_files else dataset.to_dict(),
    ("pydantic", "FieldInfo"): lambda field: (field.default, field.description, field.annotation, field.metadata),
}


def fingerprint(code: Any) -> str:
    """Hash `code` and the functions, classes and values that it names, but not the code of installed libraries."""
    state = variables.find_state([value for value in _Walk(code).values() if not _is_plain(value)])
    digest = xxhash.xxh3_128()
    for value in _Walk(code, state).values():
        text = repr(value) if _is_plain(value) else type(value).__name__
        digest.update(text.encode(errors="replace") + b"\0")
    return digest.hexdigest()


def credentials_of(code: Any) -> set[str]:
    """Return the credentials that `code` has captured or can reach."""
    walk = _Walk(code)
    for _ in walk.values():
        pass
    return {secret for named in walk.namespaces for secret in credentials.find_in_variables(named)}


@dataclasses.dataclass
class _Walk:
    """Visits all that `root` is made of, apart from `state`."""

    root: Any  # this is looked into even if it is a library's
    state: set[Place] = dataclasses.field(default_factory=set)
    namespaces: list[Mapping[str, Any]] = dataclasses.field(default_factory=list)  # the variables seen on the way

    def values(self) -> Iterator[Any]:
        seen: dict[int, tuple[int, Any]] = {}  # each value is kept alive, so that its id is not used again
        pending = [self.root]
        while pending:
            value = pending.pop()
            if _is_plain(value):
                yield value
            elif id(value) in seen:
                yield seen[id(value)][0]
            else:
                if type(value) not in (tuple, frozenset, CodeType):  # the compiler may or may not share equal ones
                    seen[id(value)] = len(seen), value
                parts = list(self._parts(value))
                yield from (value, len(parts))
                pending += parts

    def _parts(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        content = _CONTENT.get((str(kind.__module__).partition(".")[0], kind.__name__))
        if (id(value), bytecode.ANY) in self.state:
            return
        if issubclass(kind, dict | MappingProxyType):
            yield from self._named(value, value, are_variables=False)
        elif issubclass(kind, list | tuple | deque):
            yield from list(value)
        elif issubclass(kind, set | frozenset):
            yield from sorted(value, key=repr)
        elif content:
            yield content(value)
        elif kind is CodeType:
            yield from (*bytecode.operations(value), value.co_argcount, value.co_kwonlyargcount)
        elif kind is re.Pattern:
            yield from (value.pattern, value.flags)
        elif issubclass(kind, Enum):
            yield from (kind, value.name, value.value)
        elif issubclass(kind, functools.partial):
            yield from (value.func, value.args, *self._named(value, value.keywords))
        elif kind is MethodType:
            yield from (value.__func__, value.__self__)
        elif issubclass(kind, BuiltinFunctionType):
            yield from (value.__name__, value.__self__)
        elif kind is FunctionType:
            yield from self._function_parts(value)
        elif issubclass(kind, type):
            yield from self._class_parts(value)
        elif issubclass(kind, ModuleType):
            yield value.__name__
        else:
            yield from self._object_parts(value)

    def _named(self, owner: Any, named: Mapping[Any, Any], are_variables: bool = True) -> Iterator[Any]:
        """Yield the names and values that are constants."""
        if are_variables:
            self.namespaces.append(named)
        for name, value in list(named.items()):
            if (id(owner), name) in self.state:
                continue
            yield name
            if type(value) is not str or type(name) is not str:
                yield value
            elif not _API_KEY_NAME.search(name):
                yield credentials.hide(value)[0] if are_variables else value

    def _function_parts(self, function: FunctionType) -> Iterator[Any]:
        captured = variables.captured(function)
        if function is not self.root and not is_user_module(function.__globals__.get("__name__")):
            # A library's function is known by its name, and by what the user gave to the call that made it.
            given = {name: value for name, value in captured.items() if _is_setting(value)}
            yield from (function.__name__, _wrapped(function), *self._named(function, given))
            return
        code = function.__code__
        used = {
            name: function.__globals__[name] for name in bytecode.global_names(code) if name in function.__globals__
        }
        own = {name: value for name, value in vars(function).items() if not name.startswith("__")}
        yield from (code, function.__doc__)
        yield from self._named(function, variables.defaults(function) | own)
        yield from self._named(function.__globals__, used)
        for name, value in captured.items():
            yield from self._named(variables.cells(function)[name], {name: value})

        names = bytecode.attribute_names(code)
        candidates = [*used.values(), *captured.values(), *_imported_inside(code)]
        followed = set()
        for module in candidates:  # the list grows, so that `package.module.helper` is followed
            if type(module) is ModuleType and module not in followed and is_user_module(module.__name__):
                followed.add(module)
                members = {name: vars(module)[name] for name in names if name in vars(module)}
                candidates += members.values()
                yield from self._named(vars(module), members)

    def _class_parts(self, kind: type) -> Iterator[Any]:
        yield kind.__name__
        if kind is not self.root and kind is not type(self.root) and not is_user_module(kind.__module__):
            return
        members = {}
        for name, member in vars(kind).items():
            function = variables.function_in(member)
            is_special = name.startswith("_") and name.endswith("_")
            if not is_special or name in _SPECIAL_MEMBERS or type(function) is FunctionType:
                members[name] = function
        if dataclasses.is_dataclass(kind):  # its default docstring has the `repr` of each default
            members.pop("__doc__", None)
        yield from (*self._named(kind, members), kind.__bases__)

    def _object_parts(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        attributes = variables.attributes(value)
        is_record = kind is SimpleNamespace or dataclasses.is_dataclass(kind)
        if is_user_module(kind.__module__) or is_record:
            yield from (kind, *self._named(value, attributes))
        elif _wrapped(value) is not None:
            yield _wrapped(value)
        elif callable(value) or value is self.root:
            public = {name: item for name, item in attributes.items() if not name.startswith("_") and _is_setting(item)}
            yield from (kind, *self._named(value, public))
        # Any other object of a library, such as a client or a lock, is known by its class alone.


def _is_plain(value: Any) -> bool:
    return issubclass(type(value), _PLAIN)  # `isinstance` would run the code of a lazy proxy


def _is_setting(value: Any) -> bool:
    """Return whether a value inside a library's function or object may be one that the user chose."""
    if type(value) in (list, tuple, set, frozenset):
        return all(_is_plain(item) for item in value)
    return issubclass(type(value), (*_PLAIN, re.Pattern, FunctionType))


def _wrapped(value: Any) -> Any:
    """Return the function inside a library's decorator, or None."""
    return inspect.getattr_static(value, "__wrapped__", None)


def _imported_inside(code: CodeType) -> Iterator[ModuleType]:
    """Yield the user's own modules that the code imports as it runs. No library is imported to find that out."""
    for name in bytecode.imported_modules(code):
        package = name.partition(".")[0]
        with suppress(Exception):  # the code will meet the same error, and that is reported
            spec = importlib.util.find_spec(package)
            if spec and spec.origin and variables.is_user_file(package, spec.origin):
                yield from (importlib.import_module(name), importlib.import_module(package))
