"""Pickle the user's objects for another process of the same run, with the code of their lambdas and closures."""

import io
import pickle
import sys
import threading
from typing import Any

import cloudpickle

from atoll.core import credentials
from atoll.core.errors import UserError, describe
from atoll.core.variables import is_user_module

_NEW_LOCK = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A lock guards what one process has, so each copy gets a new one."""
        if type(value) in _NEW_LOCK:
            return _NEW_LOCK[type(value)], ()
        return super().reducer_override(value)


def pack(values: dict[str, Any], names: dict[str, str]) -> bytes:
    """Pickle the values together, so that they go on sharing what they share.

    Raises `UserError`, which calls the value that cannot be pickled by its entry in `names`.
    """
    try:
        return pickle.dumps((sys.path, _dumps(values)))
    except Exception as error:
        culprits = [names[key] for key, value in values.items() if not _can_pickle(value)]
        raise UserError(
            f"{' and '.join(culprits)} cannot be copied to the run's other processes "
            f"({credentials.redact_error(describe(error))}). Make a client or a connection on first use, inside the "
            "function, or put the code in a file and name it as file.py:name"
        ) from None


def unpack(packed: bytes) -> dict[str, Any]:
    """Undo `pack`. The bytes must come from the run's own main process. Raises `UserError`."""
    folders, values = pickle.loads(packed)
    sys.path += [folder for folder in folders if folder not in sys.path]  # for what the code imports as it runs
    try:
        return dict(pickle.loads(values))
    except Exception as error:
        cause = credentials.redact_error(describe(error))
        raise UserError(f"the recipe's Python objects could not be loaded in another process: {cause}") from None


def _dumps(value: Any) -> bytes:
    """The code of the user's own modules is copied too, since another machine may not have their files."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name not in registered and _is_source_module(name, module) and is_user_module(name)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        file = io.BytesIO()
        _Pickler(file).dump(value)
        return file.getvalue()
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_source_module(name: str, module: Any) -> bool:
    return type(module) is type(sys) and module.__name__ == name and str(vars(module).get("__file__")).endswith(".py")


def _can_pickle(value: Any) -> bool:
    try:
        _dumps(value)
    except Exception:
        return False
    return True
