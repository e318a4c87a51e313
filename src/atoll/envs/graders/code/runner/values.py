"""Copy values between the tests' process and the solution's, as JSON.

A packed value is a JSON atom, or a pair of a tag and a body, such as `["tuple", [1, 2]]`. pickle cannot be used,
since loading a pickle from the solution would run its code in the tests' process.
"""

import builtins
import importlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from contextlib import suppress
from typing import Any, Protocol

BUILTINS: Any = dict(vars(builtins))  # a copy from before `provide` adds to them
ATOMS = {type(None), bool, int, float, str}
# Subclasses come before their bases.
MUTABLE: dict[str, Any] = {
    kind.__name__: kind for kind in (list, set, deque, bytearray, Counter, OrderedDict, defaultdict, dict)
}
FROZEN: dict[str, Any] = {kind.__name__: kind for kind in (tuple, frozenset, bytes)}
PLAIN = {*ATOMS, *MUTABLE.values(), *FROZEN.values(), complex}
# For each of these classes, the arguments that construct a value again. Its module is imported only if one is met.
CONSTRUCTOR_ARGUMENTS: dict[str, Any] = {
    "builtins.complex": lambda value: [value.real, value.imag],
    "builtins.range": lambda value: [value.start, value.stop, value.step],
    "builtins.slice": lambda value: [value.start, value.stop, value.step],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": lambda value: [value.numerator, value.denominator],
    "datetime.datetime": lambda value: [*value.timetuple()[:6], value.microsecond, value.tzinfo],
    "datetime.date": lambda value: [value.year, value.month, value.day],
    "datetime.time": lambda value: [value.hour, value.minute, value.second, value.microsecond, value.tzinfo],
    "datetime.timedelta": lambda value: [value.days, value.seconds, value.microseconds],
    "datetime.timezone": lambda value: [value.utcoffset(None)],
    "pathlib.Path": lambda value: [str(value)],
}


class Endpoint(Protocol):
    """The part of a `Link` that a copier uses."""

    trusting: bool  # true if the other process may name any built-in
    records: dict[str, Any]  # the classes that both processes know, such as ListNode
    exception_classes: dict[int, Any]  # by id, local copies of the other process's exception classes

    def refer(self, value: Any) -> list[Any]: ...

    def resolve(self, tag: str, number: int) -> Any: ...


class Copier:
    """Copies the values of one request and of its answer.

    Mutable values are numbered, and their contents are listed apart. So shared parts and cycles survive, a long
    linked list needs no recursion, and the answer carries back what the call changed in place.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._objects: list[Any] = []  # the mutable values, by number
        self._numbers: dict[int, int] = {}  # their numbers, by id
        self._received: list[Any] = []  # their states in the message that was loaded

    def dump(self, value: Any) -> list[Any]:
        """Return the packed value, and the state of each mutable value. An unchanged state is sent as None."""
        root = self._pack(value)
        states: list[Any] = [self._state(mutable) for mutable in self._objects]  # the list grows as it is read
        for number, before in enumerate(self._received):
            if repr(states[number]) == repr(before):
                states[number] = None
        return [root, states]

    def load(self, message: list[Any]) -> Any:
        root, self._received = message
        for kind, _ in self._received[len(self._objects) :]:
            empty = MUTABLE[kind]() if kind in MUTABLE else object.__new__(self._endpoint.records[kind])
            self._number(empty)
        changed = [(mutable, *state) for mutable, state in zip(self._objects, self._received, strict=True) if state]
        # Records come first, since a set may hash one by its fields.
        records = [(mutable, contents) for mutable, kind, contents in changed if kind not in MUTABLE]
        containers = [(mutable, contents) for mutable, kind, contents in changed if kind in MUTABLE]
        for mutable, contents in records + containers:
            self._fill(mutable, self._unpack_all(contents))
        return self._unpack(root)

    def _number(self, value: Any) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._objects)
            self._objects.append(value)
        return self._numbers[id(value)]

    def _kind(self, value: Any) -> str | None:
        """Return the name of a mutable value's class, or None if it is not one that is copied."""
        for kind in type(value).__mro__:
            if MUTABLE.get(kind.__name__) is kind or kind.__name__ in self._endpoint.records:
                return kind.__name__
        return None

    def _state(self, value: Any) -> list[Any]:
        """Return a mutable value's kind and contents. Those of a dict are `[default_factory, *keys, *values]`."""
        kind = self._kind(value)
        if kind not in MUTABLE:
            value = _fields(value)
        if isinstance(value, dict):
            value = [getattr(value, "default_factory", None), *value.keys(), *value.values()]
        return [kind, self._pack_all(value)]

    def _fill(self, value: Any, contents: list[Any]) -> None:
        """Replace a mutable value's contents in place, by contents in the layout of `_state`."""
        half = len(contents) // 2 + 1
        pairs = zip(contents[1:half], contents[half:], strict=True)
        if self._kind(value) not in MUTABLE:
            _set_fields(value, dict(pairs))
            return
        value.clear()
        if isinstance(value, defaultdict):
            value.default_factory = contents[0]
        if isinstance(value, dict):
            value.update(dict(pairs))
        elif isinstance(value, set):
            value.update(contents)
        else:
            value.extend(contents)

    def _pack_all(self, values: Any) -> list[Any]:
        return [value if type(value) in ATOMS else self._pack(value) for value in values]

    def _unpack_all(self, values: list[Any]) -> list[Any]:
        return [self._unpack(value) if type(value) in (list, dict) else value for value in values]

    def _pack(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in ATOMS or issubclass(kind, str | int | float):
            return value
        if self._kind(value):
            return ["numbered", self._number(value)]
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", [kind._fields, self._pack_all(value)]]
        for name, frozen in FROZEN.items():
            if issubclass(kind, frozen):
                return [name, self._pack_all(value)]
        for base in kind.__mro__:
            name = f"{str(base.__module__).partition('.')[0]}.{base.__name__}"
            if name in CONSTRUCTOR_ARGUMENTS:
                return [name, self._pack_all(CONSTRUCTOR_ARGUMENTS[name](value))]
        if issubclass(kind, Exception):
            parts = [value.args, tuple(vars(value).items())]
            return ["exception", [self._pack_class(kind), str(value), *self._pack_all(parts)]]
        if issubclass(kind, type) and issubclass(value, Exception):
            return ["exception class", self._pack_class(value)]
        if kind in (type, type(len)) and BUILTINS.get(value.__name__) is value:
            return ["built-in", value.__name__]
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            return self._pack(value.tolist())
        return self._endpoint.refer(value)

    def _unpack(self, packed: Any) -> Any:
        if type(packed) in ATOMS:
            return packed
        tag, body = packed
        if tag == "numbered":
            return self._objects[body]
        if tag == "namedtuple":
            return namedtuple("Row", body[0], rename=True)(*self._unpack_all(body[1]))
        if tag in FROZEN:
            return FROZEN[tag](self._unpack_all(body))
        if tag in CONSTRUCTOR_ARGUMENTS:
            module, name = tag.split(".")
            return getattr(importlib.import_module(module), name)(*self._unpack_all(body))
        if tag == "exception":
            return _rebuild_exception(self._unpack_class(body[0]), str(body[1]), *self._unpack_all(body[2:]))
        if tag == "exception class":
            kind = self._unpack_class(body)
            # With `Error = Exception` in the solution, a test's `except Error` would catch its own failed assert.
            return type(kind.__name__, (kind,), {}) if body[0] == "standard" and not self._endpoint.trusting else kind
        if tag == "built-in":
            return BUILTINS[body] if self._endpoint.trusting or BUILTINS[body] in PLAIN else object()
        return self._endpoint.resolve(tag, body)

    def _pack_class(self, kind: Any) -> list[Any]:
        """Pack an exception class as `[tag, its module or id, its name, its base class]`."""
        if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
            return ["standard", kind.__module__, kind.__name__, self._pack_base(kind)]
        for number, local_copy in self._endpoint.exception_classes.items():
            if local_copy is kind:
                return ["yours", number, kind.__name__, None]
        return [*self._endpoint.refer(kind), kind.__name__, self._pack_base(kind)]

    def _pack_base(self, kind: Any) -> list[Any] | None:
        return next((self._pack_class(base) for base in kind.__bases__ if issubclass(base, Exception)), None)

    def _unpack_class(self, packed: list[Any]) -> Any:
        tag, module_or_id, name, base = packed
        if tag == "mine":
            if module_or_id not in self._endpoint.exception_classes:
                members = {"__str__": lambda error: vars(error).get("_text", "")}
                self._endpoint.exception_classes[module_or_id] = type(name, (self._unpack_class(base),), members)
            return self._endpoint.exception_classes[module_or_id]
        if tag == "yours":
            kind = self._endpoint.resolve(tag, module_or_id)
        else:
            is_standard = module_or_id.partition(".")[0] in sys.stdlib_module_names
            kind = getattr(sys.modules.get(module_or_id), name, None) if is_standard else None
        # unittest's own exceptions become their base class, or the solution could skip a test with `SkipTest`.
        if isinstance(kind, type) and issubclass(kind, Exception) and not kind.__module__.startswith("unittest"):
            return kind
        return self._unpack_class(base)


def _rebuild_exception(kind: Any, text: str, arguments: tuple[Any, ...], fields: tuple[Any, ...]) -> Exception:
    try:
        error: Exception = kind(*arguments)
    except Exception:
        error = kind.__new__(kind, text)
    _set_fields(error, {**dict(fields), "_text": text})
    return error


def _fields(value: Any) -> dict[str, Any]:
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
    slot_values = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return slot_values | getattr(value, "__dict__", {})


def _set_fields(value: Any, fields: dict[str, Any]) -> None:
    for name in _fields(value).keys() - fields.keys():
        object.__delattr__(value, name)
    for name, field in fields.items():
        # A field must not replace a method that the tests go on to call.
        if not name.startswith("__") and not callable(getattr(type(value), name, None)):
            with suppress(AttributeError):
                object.__setattr__(value, name, field)
