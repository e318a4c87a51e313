"""Find the names that a piece of Python uses without defining them, and the imports that contests supply for those."""

import ast
import builtins
import importlib
import re
import symtable
import sys
import warnings
from functools import cache
from typing import NamedTuple

BUILTINS = {*vars(builtins), "exit", "quit"}
# LiveCodeBench imports everything from these, in this order, so a later module wins.
_STAR_IMPORTS = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "io", "sys", "json", "typing"),
)
# Names that those modules lack or get wrong: `typing` also has a `Counter`.
_SINGLE_IMPORTS = {
    "Decimal": "from decimal import Decimal",
    "Fraction": "from fractions import Fraction",
    "dataclass": "from dataclasses import dataclass",
    "np": "import numpy as np",
    "pytest": "import pytest",
    **{name: f"from sortedcontainers import {name}" for name in ("SortedList", "SortedDict", "SortedSet")},
    **{name: f"from collections import {name}" for name in ("Counter", "OrderedDict", "ChainMap")},
}
# LeetCode defines these classes for every solution.
NODE_CLASSES = {
    "ListNode": "class ListNode:\n def __init__(self, val=0, next=None): self.val, self.next = val, next",
    "TreeNode": "class TreeNode:\n def __init__(self, val=0, left=None, right=None):"
    " self.val, self.left, self.right = val, left, right",
}


class GlobalNames(NamedTuple):
    defined: set[str]
    undefined: set[str]  # used, but never defined or imported; this includes built-ins


def parse(source: str) -> ast.Module:
    """Raises `ValueError` for anything that is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None


def compiles(source: str) -> bool:
    """Tell whether the source compiles. Parsing alone would allow a `return` outside a function."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "<code>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def global_names(source: str) -> GlobalNames:
    """Find the source's global names. There are none if it is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            top = symtable.symtable(source, "<code>", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return GlobalNames(set(), set())
    defined = set()
    used = set()
    tables = [top]
    for table in tables:  # the list grows as it is read
        tables.extend(table.get_children())
        for symbol in table.get_symbols():
            if table is not top and not symbol.is_global():
                continue
            if symbol.is_assigned() or symbol.is_imported():
                defined.add(symbol.get_name())
            elif symbol.is_referenced():
                used.add(symbol.get_name())
    return GlobalNames(defined, used - defined)


def import_line(name: str, source: str) -> str | None:
    """Return the import that a contest would have made for a name, if there is one.

    That depends on how the source uses it: `bisect.insort(...)` needs the module, and `bisect(...)` the function.
    """
    if name in BUILTINS:
        return None
    if name in sys.stdlib_module_names and (is_dotted(name, source) or name not in _import_lines()):
        return f"import {name}"
    return _import_lines().get(name)


def is_dotted(name: str, source: str) -> bool:
    """Tell whether the source has `name.attribute` anywhere."""
    return bool(re.search(rf"(?<![\w.]){name}\.[^\W\d]", source))


@cache
def _import_lines() -> dict[str, str]:
    lines: dict[str, str] = {}
    for module in map(importlib.import_module, _STAR_IMPORTS):
        public = getattr(module, "__all__", None) or [name for name in vars(module) if not name.startswith("_")]
        lines |= {name: f"from {module.__name__} import {name}" for name in public}
    return lines | _SINGLE_IMPORTS
