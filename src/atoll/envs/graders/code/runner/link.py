"""Remote calls between the tests' process and the solution's, over a pipe.

Plain values are copied (see `values.py`). Any other object, such as a function, stays in its own process, and the
other process gets a proxy for it, which is a `Remote`.
"""

import json
import operator
import os
from _thread import RLock
from collections.abc import Callable, Generator
from types import CoroutineType
from typing import Any, NoReturn

from .values import Copier

ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
COMPARISONS = ("lt", "le", "gt", "ge")
# The special methods that a proxy passes straight on, each with the function that the other process applies.
FORWARDED: dict[str, Any] = {
    "call": lambda function, /, *args, **kwargs: function(*args, **kwargs),
    **{
        function.__name__: function
        for function in (setattr, iter, next, len, bool, str, repr, int, float, abs, reversed)
    },
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "neg")},
}
# Everything that one process can ask the other to do.
ACTIONS: dict[str, Any] = {
    **FORWARDED,
    **{function.__name__: function for function in (getattr, hash, isinstance)},
    **{name: getattr(operator, f"__{name}__") for name in (*ARITHMETIC, *COMPARISONS, "eq", "contains")},
    "copy": lambda value: value,
    "enter": lambda value: value.__enter__(),
    "exit": lambda value, error: value.__exit__(type(error) if error else error, error, None),
}


class Link:
    """One end of the pipe. While an end waits for an answer, it answers the other, so a call can call back."""

    trusting = False  # the solution's end trusts the tests, but the tests' end does not trust the solution

    def __init__(self, reading: int, writing: int) -> None:
        self._reader = os.fdopen(reading)
        self._writer = os.fdopen(writing, "w")
        self._lock = RLock()
        self.exported: dict[int, Any] = {}  # by id, this process's objects that the other has proxies for
        self.remotes: dict[int, Remote] = {}  # by their objects' ids, this process's proxies
        self.records: dict[str, Any] = {}  # `values.Endpoint` describes these two
        self.exception_classes: dict[int, Any] = {}

    def perform(self, action: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Do what the other end asks."""
        raise NotImplementedError

    def abort(self) -> NoReturn:
        """End this process, as the other has gone or has sent nonsense."""
        raise NotImplementedError

    def ask(self, action: str, /, *args: Any, **kwargs: Any) -> Any:
        """Have the other process perform an action. Return its result, or raise its exception here."""
        copier = Copier(self)
        with self._lock:
            self._send("request", copier.dump((action, args, tuple(kwargs.items()))))
            message = self.serve()
            try:
                result, error = copier.load(message)
            except Exception:
                self.abort()
        if error is None:
            return result
        if not isinstance(error, Exception):
            self.abort()
        if isinstance(error, StopIteration) and action != "next":
            raise RuntimeError("StopIteration")  # otherwise it would quietly end the caller's own loop
        raise error

    def serve(self) -> Any:
        """Answer requests until an answer comes, and return that."""
        while True:
            copier = Copier(self)
            try:
                kind, message = json.loads(self._reader.readline())
                if kind == "answer":
                    return message
                action, args, kwargs = copier.load(message)
            except Exception:
                self.abort()
            try:
                answer = copier.dump((self.perform(action, args, dict(kwargs)), None))
            except Exception as error:
                answer = copier.dump((None, error))
            self._send("answer", answer)

    def refer(self, value: Any) -> list[Any]:
        """Return the reference to send in place of an object: a tag that says whose it is, and its id."""
        if type(value) in (Remote, Global):
            return ["yours", vars(value)["_number"]]
        self.exported[id(value)] = value
        return ["coroutine" if type(value) is CoroutineType else "mine", id(value)]

    def resolve(self, tag: str, number: int) -> Any:
        """Turn a reference from the other process into this one's own object, or into a proxy."""
        if tag == "yours":
            return self.exported[number]
        remote = self.remotes.setdefault(number, Remote(self, number))
        vars(remote)["_constructed_by_tests"] = False
        return _awaited(remote) if tag == "coroutine" else remote

    def _send(self, kind: str, message: Any) -> None:
        try:
            print(json.dumps([kind, message]), file=self._writer, flush=True)
        except OSError:
            self.abort()


class Remote:
    """A proxy for an object in the other process.

    An operator between two proxies is always forwarded. One with a plain value could show the solution the expected
    result, as in `abs(f() - 42) < 1e-9`. So that is forwarded only if the tests themselves constructed the object, as
    in `Vector(1, 2) * 3`.
    """

    def __init__(self, link: Link, number: int) -> None:
        # An ordinary assignment would be forwarded to the other process.
        vars(self).update(_link=link, _number=number, _constructed_by_tests=False, _is_constructor=False)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__doc__"):
            raise AttributeError(name)
        return self._link.ask("getattr", self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._link.ask("call", self, *args, **kwargs)
        return _mark_constructed(result) if self._is_constructor else result

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, Remote):
            return NotImplemented
        return self._link.ask("eq", self, other) is True

    def __hash__(self) -> int:
        return int(self._link.ask("hash", self))

    def __contains__(self, item: Any) -> bool:
        if self._constructed_by_tests or self._link.trusting:
            return bool(self._link.ask("contains", self, item))
        return any(member == item for member in self._link.ask("iter", self))

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Remote) and self._link.ask("isinstance", value, self) is True

    def __await__(self) -> Generator[Any, None, Any]:
        return _awaited(self).__await__()

    def __enter__(self) -> Any:
        return self._link.ask("enter", self)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Leave the context, but never swallow the error, which may be a failed assert."""
        self._link.ask("exit", self, error if isinstance(error, Exception) else None)


class Global(Remote):
    """A proxy for a list, a set or a dict at the top level of the solution. It compares by its current content."""

    def __eq__(self, other: object) -> bool:
        value = self._link.ask("copy", self)
        return not isinstance(value, Remote) and bool(value == other)


async def _awaited(remote: Remote) -> Any:
    return remote._link.ask("await", remote)


def _mark_constructed(value: Any) -> Any:
    if isinstance(value, Remote):
        vars(value)["_constructed_by_tests"] = True
    return value


def _forward(action: str) -> Callable[..., Any]:
    return lambda self, /, *args: self._link.ask(action, self, *args)


def _operator(action: str, reflected: bool) -> Callable[..., Any]:
    def apply(self: Remote, other: Any) -> Any:
        constructed = self._constructed_by_tests
        if not (constructed or isinstance(other, Remote) or self._link.trusting):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        result = self._link.ask(action, *operands)
        return _mark_constructed(result) if constructed else result

    return apply


# Give `Remote` its remaining special methods.
for _action in FORWARDED.keys() - {"call"}:
    setattr(Remote, f"__{_action}__", _forward(_action))
for _action in (*ARITHMETIC, *COMPARISONS):
    setattr(Remote, f"__{_action}__", _operator(_action, reflected=False))
for _action in ARITHMETIC:
    setattr(Remote, f"__r{_action}__", _operator(_action, reflected=True))
