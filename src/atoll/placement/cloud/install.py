"""Decide what a cloud job installs, and in which Python environments.

The versions are fixed, so that a machine that replaces a lost one gets the same packages as the first. PyTorch and the
engines are pinned by number. Everything else is the newest that had been released by `RELEASED_BY`.
"""

import shlex
from collections.abc import Collection, Sequence
from typing import NamedTuple

from atoll.config.recipe import Recipe
from atoll.core.errors import UserError

RELEASED_BY = "2026-12-31T12:00:00Z"
TORCH = "torch==2.13.0"  # as in constraints.txt
ATOLL_ENV = "$HOME/atoll-env"


class EnginePins(NamedTuple):
    engine: str
    torch: str  # the version that the engine requires. Both ends of a broadcast need the NCCL that comes with it.


ENGINES = {
    "vllm": EnginePins("vllm==0.35.0", "torch==2.14.0"),
    "sglang": EnginePins("sglang==1.0.1", "torch==2.15.0"),
}
# A learner that broadcasts to vLLM imports its communicator. It never runs the server, so these two requirements of the
# server, which conflict with atoll's and with Harbor's, are set aside in the learner's environment.
VLLM_OVERRIDES = ("llguidance>=1.9", "fastapi")


def engine_env(kind: str) -> str:
    return f"$HOME/atoll-{kind}"


def commands(requirements: Sequence[str], recipe: Recipe | None = None) -> list[str]:
    """Return shell commands that install `requirements` in atoll's environment, and each engine that `recipe` starts.

    An engine gets an environment of its own, since each pins many packages, and no two of them agree.
    """
    samplers = list(recipe.samplers.values()) if recipe else []
    started = {sampler.kind for sampler in samplers if sampler.gpus_needed and not sampler.command}
    receivers = {sampler.kind for sampler in samplers if sampler.transfer == "collective"}
    lines = _atoll_commands(requirements, receivers)
    for kind in sorted(started):
        lines += _install(engine_env(kind), shlex.join(ENGINES[kind]))
    return lines


def _atoll_commands(requirements: Sequence[str], receivers: Collection[str]) -> list[str]:
    """`receivers` names the engines to which the learner broadcasts its weights."""
    if len(receivers) > 1:
        raise UserError('vLLM and SGLang need different versions of NCCL: set transfer = "disk" for one of them')
    if "vllm" in receivers:
        overrides = f"--overrides <(printf '%s\\n' {shlex.join(VLLM_OVERRIDES)})"
        lines = _install(ATOLL_ENV, f"{overrides} {shlex.join([*requirements, *ENGINES['vllm']])}")
        return [*lines, f'rm -f "{ATOLL_ENV}/bin/vllm"']  # so that the server starts from its own environment
    torch = ENGINES["sglang"].torch if "sglang" in receivers else TORCH
    return _install(ATOLL_ENV, shlex.join([*requirements, torch]))


def _install(environment: str, arguments: str) -> list[str]:
    return [
        f'[ -d "{environment}" ] || uv venv --seed --python 3.12 "{environment}"',
        f'uv pip install --python "{environment}" --exclude-newer {RELEASED_BY} {arguments}',
    ]
