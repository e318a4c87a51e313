"""Pack the atoll that is running, whether from a checkout or installed, so that a cloud machine runs the same code."""

import importlib.metadata
import importlib.resources
import tomllib
import zipfile
from pathlib import Path

WHEEL = "Wheel-Version: 1.0\nGenerator: atoll\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_wheel(folder: Path) -> str:
    """Write the wheel into `folder`, and return its file's name."""
    installed = importlib.metadata.distribution("atoll")
    package = Path(str(importlib.resources.files("atoll")))
    name = f"atoll-{installed.version}"
    files = {
        file.relative_to(package.parent).as_posix(): file.read_bytes()
        for file in sorted(package.rglob("*"))
        if file.is_file() and file.suffix != ".pyc"
    }
    metadata = _checkout_metadata(package.parents[1] / "pyproject.toml", installed.version)
    info = f"{name}.dist-info"
    files[f"{info}/METADATA"] = (metadata or installed.read_text("METADATA") or "").encode()
    files[f"{info}/entry_points.txt"] = (installed.read_text("entry_points.txt") or "").encode()
    files[f"{info}/WHEEL"] = WHEEL.encode()
    record = f"{info}/RECORD"
    files[record] = "".join(f"{member},,\n" for member in [*files, record]).encode()

    path = folder / f"{name}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for member, data in files.items():
            wheel.writestr(member, data)
    return path.name


def _checkout_metadata(pyproject: Path, version: str) -> str | None:
    """Return the metadata of a checkout, or None if this is none. An editable install's own may be out of date."""
    project = tomllib.loads(pyproject.read_text("utf-8")).get("project", {}) if pyproject.is_file() else {}
    if project.get("name") != "atoll":
        return None
    lines = ["Metadata-Version: 2.1", "Name: atoll", f"Version: {version}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in project["dependencies"]]
    for extra, requirements in project["optional-dependencies"].items():
        lines.append(f"Provides-Extra: {extra}")
        for requirement in requirements:
            package, _, marker = requirement.partition(";")
            condition = f"({marker}) and extra == '{extra}'" if marker else f"extra == '{extra}'"
            lines.append(f"Requires-Dist: {package}; {condition}")
    return "\n".join(lines) + "\n"
