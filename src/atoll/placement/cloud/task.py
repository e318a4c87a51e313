"""Write the parts of a SkyPilot task: what to rent, how to install atoll there, and what to run."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from atoll.config.cloud import CloudSettings
from atoll.config.recipe import Recipe
from atoll.placement.cloud import install
from atoll.placement.cloud.sizing import machine_size

RESTARTS = 2  # how often a failed run is started again. A lost machine is replaced any number of times.
FULL_NODE = 8  # providers have their fast networks only on machines with this many GPUs
ENGINE_BINS = ":".join(f"{install.engine_env(kind)}/bin" for kind in install.ENGINES)
# SkyPilot puts uv in ~/.local/bin.
PRELUDE = f"""\
set -eo pipefail
export VIRTUAL_ENV="{install.ATOLL_ENV}"
export PATH="$VIRTUAL_ENV/bin:{ENGINE_BINS}:$PATH:$HOME/.local/bin"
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
    """Writes text of several lines as a block, so that the scripts can be read."""

    def text(self, value: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", str(value), "|" if "\n" in value else None)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_multi_representer(str, _Dumper.text)


def resources(recipe: Recipe, cloud: CloudSettings) -> dict[str, Any]:
    wanted: dict[str, Any] = {"use_spot": cloud.spot, "job_recovery": {"max_restarts_on_errors": RESTARTS}}
    if cloud.gpus:
        wanted["accelerators"] = cloud.gpus
    places = [{"infra": provider} for provider in cloud.providers or ()]
    if _wants_fast_network(recipe, cloud):
        # SkyPilot passes over a provider that lacks the best tier, so each is then tried with the standard one.
        places = [{**place, "network_tier": tier} for place in places or [{}] for tier in ("best", "standard")]
    if places:
        wanted["ordered"] = places
    return wanted | machine_size(recipe, cloud) | (cloud.resources or {})


def _wants_fast_network(recipe: Recipe, cloud: CloudSettings) -> bool:
    """Return True if NCCL sends gradients or weights between nodes, and the user has left the network open."""
    # The best tier comes with an image of its own, and SkyPilot refuses it with most others.
    if {"network_tier", "image_id"} & (cloud.resources or {}).keys():
        return False
    if cloud.nodes == 1 or cloud.gpus_per_node < FULL_NODE:
        return False
    broadcasts = any(sampler.transfer == "collective" for sampler in recipe.samplers.values())
    return broadcasts or recipe.learner_ranks > cloud.gpus_per_node


def setup_script(cloud: CloudSettings, installs: Sequence[str], bubblewrap: bool = False) -> str:
    lines = list(installs)
    if cloud.setup:
        lines.append(cloud.setup)
    if bubblewrap:  # last, so that `cloud.setup` can install it where there is no apt
        lines.append(BUBBLEWRAP)
    return PRELUDE + "\n".join(lines) + "\n"


def run_script(cloud: CloudSettings, recipe: str, arguments: Sequence[str]) -> str:
    """Return a script that writes the text `recipe` to `recipe.toml`, and runs atoll with `arguments`."""
    start = f"{PRELUDE}printf %s {shlex.quote(recipe)} >recipe.toml\n"
    atoll = f"atoll {shlex.join(arguments)}"
    if cloud.nodes > 1:
        return f'{start}{RAY}{atoll} "cluster.address=$head"\n'
    return f"{start}exec {atoll}\n"
