"""Run the reply's code, in a process that holds no tests."""

import builtins
import os
import sys

from . import lift_limits


def provide(definitions: list[str]) -> dict[str, object]:
    """Make names available without imports. They become built-ins, so that none counts as the solution's own work."""
    _allow_deep_cached_recursion()
    sys.path.append(os.path.abspath("sortedcontainers.zip"))
    names: dict[str, object] = {"__name__": "solution"}
    for definition in definitions:
        try:
            exec(definition, names)
        except Exception:
            continue  # it matters only if the code comes to use the name
    provided = {name: value for name, value in names.items() if not hasattr(builtins, name)}
    vars(builtins).update(provided)
    return provided


def _allow_deep_cached_recursion() -> None:
    """Make `functools.cache` pure Python on 3.12 and 3.13, which limit recursion through C whatever the stack."""
    if sys.version_info[:2] not in ((3, 12), (3, 13)):
        return
    import functools

    # Imported again without its C part, the module keeps its own definitions.
    originals = {name: sys.modules.pop(name) for name in ("functools", "_functools")}
    sys.modules["_functools"] = type(sys)("_functools")  # an empty module
    vars(functools)["_lru_cache_wrapper"] = __import__("functools")._lru_cache_wrapper
    sys.modules.update(originals)


def main() -> None:
    """Run solution.py as a contest does. The arguments are the definitions to provide."""
    lift_limits()
    module = sys.modules["__main__"] = type(sys)("__main__")
    module.__file__ = "solution.py"
    sys.modules["solution"] = module
    provide(sys.argv[1:])
    sys.argv = ["solution.py"]
    with open("solution.py", encoding="utf-8") as file:
        code = compile(file.read(), "solution.py", "exec")
    exec(code, vars(module))
