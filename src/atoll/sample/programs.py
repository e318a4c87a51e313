"""Find the program of vLLM or SGLang, and the Python environment in which it is installed."""

import importlib.metadata
import os
import shutil
import sys
from pathlib import Path


def find_program(name: str) -> Path | None:
    """Look on PATH, and then beside this Python, whose environment need not be activated."""
    found = shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))
    return Path(found).absolute() if found else None


def environment_of(program: Path) -> Path | None:
    """Return the virtual or conda environment that has this program in its `bin`, if there is one."""
    # An environment's `python` is a link out of it, and the programs of pipx and `uv tool` are links into one.
    for path in (program, program.resolve()):
        root = path.parent.parent
        if (root / "pyvenv.cfg").is_file() or (root / "conda-meta").is_dir():
            return root
    return None


def installed_version(package: str, program: Path) -> str | None:
    """Return the version of the package that a program belongs to, without importing it."""
    root = environment_of(program)
    folders = [str(folder) for folder in root.glob("lib/python*/site-packages")] if root else sys.path
    return next((found.version for found in importlib.metadata.distributions(name=package, path=folders)), None)
