"""Pack the runner and its libraries as zip archives, so that they reach a sandbox that cannot mount folders."""

import importlib.util
import io
import marshal
import re
import zipfile
from functools import cache
from pathlib import Path

# Each library with what it imports, all pure Python. pytest's last two are for a sandbox with Python 3.10.
_LIBRARIES = {
    "pytest": ("_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments", "exceptiongroup", "typing_extensions"),
    "sortedcontainers": (),
}
# pytest needs only a few of Pygments' hundreds of lexers, styles and formatters.
_UNUSED = re.compile(r"pygments/(lexers|styles|formatters)/(?!(__init__|_mapping|python|diff|terminal)\.py)")


@cache
def runner_archive() -> bytes:
    sources = {f"runner/{path.name}": path.read_bytes() for path in Path(__file__).with_name("runner").glob("*.py")}
    return _archive({**sources, "__main__.py": b"from runner.main import main\nmain()"})


@cache
def library_archive(package: str) -> bytes:
    sources = {}
    for spec in map(importlib.util.find_spec, (package, *_LIBRARIES[package])):
        if spec is None or spec.origin is None:
            continue
        origin = Path(spec.origin)
        top = origin.parent if spec.submodule_search_locations else origin
        for path in top.rglob("*.py") if top.is_dir() else [top]:
            name = path.relative_to(top.parent).as_posix()
            if not _UNUSED.match(name):
                sources[name] = path.read_bytes()
    return _archive(sources)


def _archive(sources: dict[str, bytes]) -> bytes:
    """Zip each module with its bytecode, for a quick start. Another version of Python compiles the source instead."""
    header = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)  # PEP 552: not checked against source
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, source in sources.items():
            archive.writestr(name, source)
            code = compile(source, name, "exec", dont_inherit=True, optimize=0)
            archive.writestr(f"{name}c", header + marshal.dumps(code))
    return data.getvalue()
