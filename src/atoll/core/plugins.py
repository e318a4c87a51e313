"""Load the user's own code, named as `file.py:Name` or `package.module:Name`, or given as an object."""

import hashlib
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from atoll.core import credentials, objects
from atoll.core.errors import UserError, describe
from atoll.core.settings import REFERENCE


def load(reference: str) -> Any:
    """Import and return the function or class that `reference` names. Raises `UserError`."""
    if objects.is_object(reference):
        return objects.find(reference)
    match = REFERENCE.fullmatch(reference)
    if not match:
        raise UserError(f"{reference!r} does not name code: write file.py:name or package.module:name")
    where = match["where"]
    name = match["name"]
    if where.endswith(".py") and not Path(where).is_file():
        raise UserError(f"{where}: no such file")
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise UserError(f"{where} could not be imported: {describe(error)}") from error
    if not callable(getattr(module, name, None)):
        raise UserError(f"{where} has no function or class named {name!r}")
    credentials.learn(credentials.find_in_variables(vars(module), depth=1))
    return getattr(module, name)


def signature_error(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> str | None:
    """Return the reason why `function` cannot be called with these arguments, or None if it can."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def source(reference: str) -> Path | None:
    """Return the file that has the code, or None if `reference` names no code in a file."""
    match = REFERENCE.fullmatch(reference)
    if not match or objects.is_object(reference):
        return None
    if match["where"].endswith(".py"):
        return Path(match["where"])
    load(reference)
    file = getattr(sys.modules[match["where"]], "__file__", None)
    return Path(file) if file else None


def _import_file(path: Path) -> ModuleType:
    code = path.read_bytes()
    name = f"atoll_user_{path.stem}_{hashlib.sha256(bytes(path) + code).hexdigest()[:12]}"
    if name not in sys.modules:
        # The file can then import the files beside it, as it could when run as a script.
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(code, path, "exec", dont_inherit=True), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
