"""Keep a check's Python from importing the agent's files in place of the system's modules.

`python3 -c` looks in the working folder first, so a `json.py` that calls `exit(0)` would pass any check that imports
`json`. The agent's modules can still be imported where the system has none of that name.
"""

import posixpath
import re
import secrets

from atoll.core.records import Task
from atoll.core.sandbox import Sandbox

# Python runs `sitecustomize.py` as it starts, before it puts the working folder on its path.
_SITECUSTOMIZE = """
import os, sys
from importlib.machinery import PathFinder

class SystemFirst:
    path = list(sys.path)

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if path or name in {asked_for!r} else PathFinder.find_spec(name, cls.path)

# A program of the agent's keeps its own modules. It was there before this file, and the task did not bring it.
script = sys.argv[0]
older = script[:1] != "-" and os.path.isfile(script) and os.stat(script).st_ctime_ns < os.stat(__file__).st_ctime_ns
if not older or os.path.relpath(script, {workdir!r}) in {given!r}:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), SystemFirst)
"""


async def protect_imports(sandbox: Sandbox, task: Task) -> dict[str, str]:
    """Install the protection, and return the variables that turn it on. The agent's processes must have ended."""
    if "python" not in task.data["check"]:
        return {}
    # A module that the task names or provides is not hidden, since the task may be to write or fix it.
    given = [posixpath.normpath(name) for name in task.data.get("files") or ()]
    asked_for = sorted(set(re.findall(r"\b(\w+)\.py\b", f"{task.prompt} {given}")))
    source = _SITECUSTOMIZE.format(asked_for=asked_for, given=given, workdir=getattr(sandbox, "workdir", "."))
    folder = f"/tmp/.{secrets.token_hex(8)}"
    await sandbox.write({f"{folder}/sitecustomize.py": source.encode()})
    return {"PYTHONPATH": folder}
