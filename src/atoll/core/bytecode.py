"""Read what a function does from its bytecode, since a function in a notebook or a REPL may have no source file."""

import dis
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

# These depend on how the source is laid out, or on what was compiled together with it.
_LAYOUT = ("NOP", "EXTENDED_ARG", "PUSH_NULL", "RESUME", "NOT_TAKEN")
_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_VARIABLE = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "STORE_GLOBAL", "STORE_DEREF")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
# The methods that change a list, a dict, a set or a deque.
_MUTATORS = (
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "subtract"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "move_to_end"),
)
ANY = object()  # stands for a key that is known only when the code runs


class Step(NamedTuple):
    """One part of an expression such as `self.counts["calls"]`."""

    kind: str  # "global", "local", "attribute" or "item"
    key: Any


def operations(code: CodeType) -> Iterator[Any]:
    """Yield the instructions and their arguments, in a form that is the same wherever the function was written."""
    bytecode = dis.Bytecode(code)
    kept: list[dis.Instruction] = []
    for instruction in bytecode:
        if instruction.argval == "__firstlineno__" and instruction.opname == "STORE_NAME":
            kept.pop()  # a class stores its line number
        elif instruction.opname not in _LAYOUT:
            kept.append(instruction)
    offsets = [instruction.offset for instruction in kept]

    for instruction in kept:
        yield instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR")
        if instruction.opcode in dis.hasjrel:
            yield bisect_left(offsets, instruction.argval)
        elif instruction.opcode in dis.haslocal:  # so that a local variable may be renamed
            yield instruction.arg
        elif instruction.opname == "KW_NAMES":  # Python 3.11 does not look this one up
            yield code.co_consts[instruction.arg or 0]
        else:
            yield instruction.argval
    for handler in bytecode.exception_entries:  # type: ignore[attr-defined]
        yield from (bisect_left(offsets, offset) for offset in (handler.start, handler.end, handler.target))


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of the code, and of the functions and classes that are defined inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def global_names(code: CodeType) -> list[str]:
    return sorted({instruction.argval for instruction in instructions(code) if instruction.opname in _GLOBAL})


def attribute_names(code: CodeType) -> list[str]:
    """Return the names that the code looks up on any object, or imports from any module."""
    opnames = (*_ATTRIBUTE, "IMPORT_FROM")
    return sorted({instruction.argval for instruction in instructions(code) if instruction.opname in opnames})


def imported_modules(code: CodeType) -> list[str]:
    return sorted({instruction.argval for instruction in instructions(code) if instruction.opname == "IMPORT_NAME"})


def writes(code: CodeType) -> Iterator[list[Step]]:
    """Yield the path to each thing that the code changes. For `self.seen.append(x)`, that is `self`, `seen`, `ANY`.

    The instructions of such an expression all start at the same place in the source, and each ends further on.
    """
    paths: dict[tuple[int | None, int | None], dict[tuple[int | None, int | None], Step]] = {}  # by start and end
    constant = ANY  # the constant that was loaded just before, which may be an item's key
    for previous, instruction in pairwise(instructions(code)):
        opname, position = instruction.opname, instruction.positions
        if opname == "STORE_ATTR" and previous.opname.count("LOAD_FAST") == 2:
            # Python 3.13 loads both variables of `self.last = reply` at once, and gives that the place of `reply`.
            yield [Step("local", previous.argval[1]), Step("attribute", instruction.argval)]
        step = _step(instruction, constant)
        if opname != "COPY":
            constant = instruction.argval if opname in ("LOAD_CONST", "LOAD_SMALL_INT") else ANY
        if not step or not position or position.col_offset is None:
            continue
        by_end = paths.setdefault((position.lineno, position.col_offset), {})
        # `counts["calls"] += 1` reads its target and then writes it, and only the reading comes just after the key.
        by_end.setdefault((position.end_lineno, position.end_col_offset), step)
        path = list(by_end.values())
        if opname.startswith(("STORE_", "DELETE_")):
            yield path
        elif step.kind == "attribute" and step.key in _MUTATORS:
            yield [*path[:-1], Step("item", ANY)]


def _step(instruction: dis.Instruction, constant: Any) -> Step | None:
    opname = instruction.opname
    if opname.startswith(_VARIABLE):
        return Step("global" if opname.endswith("GLOBAL") else "local", instruction.argval)
    if opname in _ATTRIBUTE:
        return Step("attribute", instruction.argval)
    if opname.endswith("_SUBSCR") or (opname == "BINARY_OP" and instruction.argrepr == "[]"):
        return Step("item", constant)
    return None
