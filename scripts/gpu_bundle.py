"""Download into dist/gpu the wheels with which scripts/gpu_check.sh runs on a machine that has no network.

That machine has Linux on x86-64, Python 3.12 with pip, and `PRESENT` with what those require.
"""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from uv import find_uv_bin

from atoll.placement.cloud.install import RELEASED_BY
from atoll.placement.cloud.wheel import write_wheel

ROOT = Path(__file__).resolve().parents[1]
BUNDLE = ROOT / "dist/gpu"
MAX_BYTES = 60e6  # with the checkout
# pandas and pyarrow are for TRL's `datasets`. Together they are larger than a bundle may be.
PRESENT = ["torch==2.11.0", "transformers==5.17.0", "pandas", "pyarrow"]
# pydantic comes only with the latest of transformers' requirements, so the machine may lack it, or have an old part.
ALWAYS_BUNDLED = {"pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"}
PYTHON = "3.12"
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 35))]


def resolve(requirements: list[str]) -> dict[str, str]:
    """Return the version of each package that the requirements bring."""
    command = [find_uv_bin(), "pip", "compile", "-", "--quiet", "--no-header", "--no-annotate"]
    command += [f"--python-version={PYTHON}", "--python-platform=x86_64-manylinux_2_34"]
    command += [f"--exclude-newer={RELEASED_BY}"]
    pins = subprocess.check_output(command, input="\n".join(requirements), text=True)
    return dict(pin.split("==") for pin in pins.split())


def missing_packages() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    present = resolve(PRESENT).keys() - ALWAYS_BUNDLED
    needed = resolve([*PRESENT, *project["dependencies"], *project["optional-dependencies"]["gpu"], "trl"])
    constraints = (ROOT / "constraints.txt").read_text().splitlines()
    tested = dict(line.split("==") for line in constraints if "==" in line)
    return [f"{name}=={tested.get(name, version)}" for name, version in needed.items() if name not in present]


def checkout_bytes() -> int:
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    return sum((ROOT / name).stat().st_size for name in names if (ROOT / name).is_file())


def main() -> None:
    packages = missing_packages()
    shutil.rmtree(BUNDLE, ignore_errors=True)
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    download += [f"--python-version={PYTHON}", *(f"--platform={platform}" for platform in PLATFORMS)]
    subprocess.run([*download, f"--dest={BUNDLE}", *packages], check=True)
    write_wheel(BUNDLE)  # for atoll's metadata. The code that runs is the checkout's.
    wheels = list(BUNDLE.glob("*.whl"))
    total = checkout_bytes() + sum(wheel.stat().st_size for wheel in wheels)
    print(f"{len(wheels)} wheels are in {BUNDLE}: {total / 1e6:.1f} MB with the checkout")
    if total > MAX_BYTES:
        sys.exit(f"that is over {MAX_BYTES / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
