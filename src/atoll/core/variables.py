"""Find the variables that the user's functions and objects hold, and those among them that the code itself changes.

A variable that the code changes is state, such as a counter or a cache. The others are constants.
"""

import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from atoll.core import bytecode
from atoll.core.bytecode import ANY, Step

# A place that holds a value: the id of an object, and an attribute's name or an item's key. `ANY` is all of its items.
Place = tuple[int, Any]

_LIBRARIES = ("site-packages", "dist-packages")
# A run calls these methods of the user's objects.
_ENTRY_POINTS = ("__call__", "__aenter__", "__aexit__", "open", "call", "act", "judge", "trials", "grade")


class _Function(NamedTuple):
    function: Any
    receiver: Any = None  # what a method gets as `self` or `cls`


def is_user_module(module: str | None) -> bool:
    """Return whether the module is the user's own, and not a part of Python or of an installed library."""
    package = (module or "").partition(".")[0]
    # A module inside a compiled library may have no file of its own.
    files = [getattr(sys.modules.get(name or ""), "__file__", None) or "" for name in (module, package)]
    return module == "__main__" or all(is_user_file(package, file) for file in files)


def is_user_file(package: str, file: str) -> bool:
    if package == "atoll" or any(name in file for name in _LIBRARIES):
        return False
    return package not in sys.stdlib_module_names


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's own attributes, without calling any of its code."""
    found: dict[str, Any] = {}
    with suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        for name, member in vars(kind).items():
            if type(member) is MemberDescriptorType and not name.startswith("__"):
                with suppress(AttributeError):  # the slot is empty
                    found[name] = member.__get__(value)
    return found


def cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def captured(function: FunctionType) -> dict[str, Any]:
    """Return the variables of a closure that have a value."""
    found = {}
    for name, cell in cells(function).items():
        with suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def defaults(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    last_first = zip(
        reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
    )
    return dict(last_first) | (function.__kwdefaults__ or {})


def function_in(member: Any) -> Any:
    """Return the function inside a class's property, static method or decorated method. Return others as they are."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def find_state(values: list[Any]) -> set[Place]:
    """Return the places that the code among `values` changes during a run.

    A method counts only if a run can come to call it. So what a constructor or a setter assigns is a constant.
    """
    classes = [value for value in values if issubclass(type(value), type) and is_user_module(value.__module__)]
    state: set[Place] = set()
    methods: dict[str, list[_Function]] = {}
    for kind in classes:
        instances = [value for value in values if issubclass(type(value), kind)]
        for name, member in vars(kind).items():
            if isinstance(member, cached_property):
                state.update((id(instance), name) for instance in instances)
            function = function_in(member)
            receivers = [kind] if isinstance(member, classmethod) else instances or [None]
            if isinstance(member, staticmethod):
                receivers = [None]
            if type(function) is FunctionType:
                found = [_Function(inspect.unwrap(function), receiver) for receiver in receivers]
                methods.setdefault(name, []).extend(found)

    members = {id(method.function) for found in methods.values() for method in found}
    called = [_Function(value) for value in values if type(value) is FunctionType and id(value) not in members]
    called += [_Function(value.__func__, value.__self__) for value in values if type(value) is MethodType]
    called += _take(methods, _ENTRY_POINTS)
    for function, receiver in called:  # the list grows
        if type(function) is FunctionType and is_user_module(function.__globals__.get("__name__")):
            called += _take(methods, bytecode.attribute_names(function.__code__))
            state.update(_places_written(function, receiver))
    return state


def _take(methods: dict[str, list[_Function]], names: Iterable[str]) -> list[_Function]:
    return [method for name in names if name != "__init__" for method in methods.pop(name, ())]


def _places_written(function: FunctionType, receiver: Any) -> Iterator[Place]:
    known = captured(function) | defaults(function)
    if receiver is not None and function.__code__.co_argcount:
        known[function.__code__.co_varnames[0]] = receiver
    for variable, *steps in bytecode.writes(function.__code__):
        scope = {"global": function.__globals__, "local": known}.get(variable.kind, {})
        if steps and variable.key in scope:
            yield from _follow(scope[variable.key], steps)
        elif not steps and variable.kind == "global":
            yield id(function.__globals__), variable.key
        elif not steps and variable.kind == "local" and variable.key in cells(function):
            yield id(cells(function)[variable.key]), variable.key


def _follow(value: Any, steps: list[Step]) -> Iterator[Place]:
    """Yield the place that a path leads to, if it can be found."""
    (kind, key), *rest = steps
    if kind == "attribute" and not rest:
        yield id(vars(value) if isinstance(value, ModuleType) else value), key
    elif kind == "attribute":
        yield from _follow(attributes(value).get(key, inspect.getattr_static(value, key, None)), rest)
    elif isinstance(value, dict) and key is not ANY:
        if rest and key in value:
            yield from _follow(value[key], rest)
        else:
            yield id(value), key
    elif isinstance(value, dict | list | set | deque):
        yield id(value), ANY
