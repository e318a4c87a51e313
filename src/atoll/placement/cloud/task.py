"""The SkyPilot task: what to rent, how to install this very atoll there, and what to run."""

import importlib.metadata
import shlex
import tomllib
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from atoll.config.cloud import CloudSettings

RESTARTS = 2  # after a failed run. A lost machine is replaced any number of times.
# SkyPilot puts uv in ~/.local/bin.
PRELUDE = """\
set -eo pipefail
export VIRTUAL_ENV="$HOME/atoll-env"
export PATH="$VIRTUAL_ENV/bin:$PATH:$HOME/.local/bin"
"""
BUBBLEWRAP = """\
command -v bwrap >/dev/null && [ -x /usr/bin/python3 ] ||
  $(command -v sudo) sh -c 'apt-get update && apt-get install -y bubblewrap python3'"""
# SkyPilot runs a Ray of its own on each node, on 6380, 8076, 8266, 52365 and 10001 to 19999. `ray stop` would end
# that one too, so ours runs in the foreground, and the other nodes leave when the head does.
RAY = """\
unset RAY_ADDRESS RAY_JOB_ID
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
nodes=($SKYPILOT_NODE_IPS)
head="${nodes[0]}:6379"
start=(ray start --block --disable-usage-stats --node-ip-address="${nodes[$SKYPILOT_NODE_RANK]}"
  --dashboard-agent-listen-port=52366 --min-worker-port=20000 --max-worker-port=29999)
await() {
  until "$@"; do
    if ((SECONDS > 900)); then echo "atoll: the nodes did not join within 15 minutes" >&2; exit 1; fi
    sleep 5
  done
}
if ((SKYPILOT_NODE_RANK > 0)); then
  await ray health-check --address="$head"
  "${start[@]}" --address="$head" || true
  exit 0
fi
"${start[@]}" --head --port=6379 --ray-client-server-port=6378 --include-dashboard=false &
trap "kill $! || true" EXIT
await python -c 'import ray, sys; ray.init(sys.argv[1])
sys.exit(sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]))' "$head" "$SKYPILOT_NUM_NODES"
"""


@dataclass(frozen=True)
class Job:
    task: dict[str, Any]  # names its secrets, and holds none of their values
    secrets: dict[str, str] = field(repr=False)

    def yaml(self) -> str:
        return yaml.dump(self.task, Dumper=_Dumper, sort_keys=False, width=1000)


class _Dumper(yaml.SafeDumper):
    def text(self, value: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", str(value), "|" if "\n" in value else None)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_multi_representer(str, _Dumper.text)


def resources(cloud: CloudSettings) -> dict[str, Any]:
    wanted: dict[str, Any] = {"use_spot": cloud.spot, "job_recovery": {"max_restarts_on_errors": RESTARTS}}
    if cloud.gpus:
        wanted["accelerators"] = cloud.gpus
    if cloud.providers:
        wanted["ordered"] = [{"infra": provider} for provider in cloud.providers]
    return wanted | (cloud.resources or {})


def setup_script(cloud: CloudSettings, requirements: Sequence[str], bubblewrap: bool = False) -> str:
    lines = ['[ -d "$VIRTUAL_ENV" ] || uv venv --seed --python 3.12 "$VIRTUAL_ENV"']
    lines += [f"uv pip install {shlex.join(requirements)}", *filter(None, [cloud.setup])]
    lines += [BUBBLEWRAP] * bubblewrap  # last, so that `cloud.setup` can install it where there is no apt
    return PRELUDE + "\n".join(lines) + "\n"


def run_script(cloud: CloudSettings, recipe: str, words: Sequence[str]) -> str:
    start, atoll = f"{PRELUDE}printf %s {shlex.quote(recipe)} >recipe.toml\n", f"atoll {shlex.join(words)}"
    return f'{start}{RAY}{atoll} "cluster.address=$head"\n' if cloud.nodes > 1 else f"{start}exec {atoll}\n"


def write_wheel(folder: Path) -> str:
    """The code that is running, whether from a checkout or installed, as a wheel. Returns its file's name."""
    installed, package = importlib.metadata.distribution("atoll"), Path(__file__).parents[1]
    name = f"atoll-{installed.version}"
    files = {
        file.relative_to(package.parent).as_posix(): file.read_bytes()
        for file in sorted(package.rglob("*"))
        if file.is_file() and file.suffix != ".pyc"
    }
    about = {each: installed.read_text(each) or "" for each in ("METADATA", "entry_points.txt")}
    about["METADATA"] = (
        _checkout_metadata(package.parents[1] / "pyproject.toml", installed.version) or about["METADATA"]
    )
    about["WHEEL"] = "Wheel-Version: 1.0\nGenerator: atoll\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files |= {f"{name}.dist-info/{each}": text.encode() for each, text in about.items()}
    record = f"{name}.dist-info/RECORD"
    files[record] = "".join(f"{each},,\n" for each in [*files, record]).encode()
    with zipfile.ZipFile(path := folder / f"{name}-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        for each, data in files.items():
            wheel.writestr(each, data)
    return path.name


def _checkout_metadata(file: Path, version: str) -> str | None:
    """An editable install's own is as old as that install."""
    project = tomllib.loads(file.read_text("utf-8")).get("project", {}) if file.is_file() else {}
    if project.get("name") != "atoll":
        return None
    lines = ["Metadata-Version: 2.1", "Name: atoll", f"Version: {version}"]
    lines += [f"Requires-Dist: {each}" for each in project["dependencies"]]
    for extra, requirements in project["optional-dependencies"].items():
        lines.append(f"Provides-Extra: {extra}")
        for name, _, marker in (each.partition(";") for each in requirements):
            lines.append(f"Requires-Dist: {name}; {f'({marker}) and ' if marker else ''}extra == '{extra}'")
    return "\n".join(lines) + "\n"
