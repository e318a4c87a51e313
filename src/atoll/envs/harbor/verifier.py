"""Run a task's verifier in a sandbox that the agent has had to itself."""

import asyncio
import json
import math
import secrets
from dataclasses import dataclass, replace

from atoll.core.sandbox import Result
from atoll.envs.harbor.task import TaskFolder
from atoll.sandbox.machine import ROOT, Entry, Machine, pack

LOGS = "/logs/verifier"


@dataclass(frozen=True)
class Verdict:
    result: Result
    reward: float | None = None
    problem: str = ""  # why there is no reward
    killed: bool = False  # whether the agent's processes were ended first


async def run_verifier(machine: Machine, task: TaskFolder) -> Verdict:
    """Many tasks ask for a running server, so the agent's processes live on, and one of them may write rewards.

    Tests that spell out the reward file's path are pointed at a folder with a secret name, which is moved aside as they
    end. If a reward shows up that the tests did not write, the agent's processes are ended and the tests run again.
    """
    tests = await asyncio.to_thread(task.files, "tests", "/tests")
    secret = f"/.{secrets.token_hex(5)}/v"
    old, new = f"{LOGS}/reward.".encode(), f"{secret}/reward.".encode()
    aimed = {path: d.replace(old, new) if isinstance(d, bytes) and b"\0" not in d else d for path, d in tests.items()}
    verdict = await _attempt(machine, task, aimed, LOGS if aimed == tests else secret)
    if aimed == tests:
        await machine.execute(f"rm -f {LOGS}/reward.*", user=ROOT)
    stray = f"for each in {{{LOGS},{secret}}}/reward.{{json,txt}}; do [[ -e $each ]] && exit 1; done; exit 0"
    if (await machine.execute(stray, user=ROOT)).exit_code == 0:
        return verdict
    if not await machine.kill_leftovers():
        return Verdict(Result(126, ""), problem="could not start, as the shell is broken or processes would not end")
    return replace(await _attempt(machine, task, tests, LOGS), killed=True)


async def _attempt(machine: Machine, task: TaskFolder, tests: dict[str, Entry], logs: str) -> Verdict:
    settings, sealed = task.config.verifier, f"{logs}.{secrets.token_hex(8)}"
    clear = f"rm -rf /tests {LOGS} && mkdir /tests && (umask 0; mkdir -p {LOGS} {logs})"
    result = await machine.execute(clear, user=ROOT)
    # Checked from outside too, since `rm` may now be the agent's.
    if result.exit_code or await _reward_file(machine, logs):
        return Verdict(result, problem=f"could not start, as /tests and {LOGS} could not be emptied")
    await machine.unpack(pack(tests, 0o755))
    await machine.connect(machine.blueprint.online[-1])
    if logs == LOGS:
        command, sealed = "/tests/test.sh", LOGS
    else:
        command = f"/tests/test.sh; code=$?; mv {logs} {sealed}; mkdir {logs}; exit $code"
    result = await machine.execute(command, user=settings.user, timeout=settings.timeout_sec, env=settings.env)
    verdict = Verdict(replace(result, output=result.output.replace(logs, LOGS)))
    if result.timed_out:
        return replace(verdict, problem=f"took more than {settings.timeout_sec:g} s")
    if not (found := await _reward_file(machine, sealed)):
        return replace(verdict, problem=f"wrote no reward file, and exited with {result.exit_code}")
    if (reward := parse_reward(*found)) is None:
        return replace(verdict, problem=f"wrote no single finite number in {found[0]}, but {found[1][:100]!r}")
    return replace(verdict, reward=reward)


async def _reward_file(machine: Machine, folder: str) -> tuple[str, bytes] | None:
    for name in ("reward.json", "reward.txt"):
        try:
            return name, await machine.read(f"{folder}/{name}")
        except OSError:
            continue
    return None


def parse_reward(name: str, data: bytes) -> float | None:
    """A JSON object gives its `reward`, or its only value."""
    try:
        value = json.loads(data) if name.endswith(".json") else float(data)
        if isinstance(value, dict):
            value = next(iter(value.values())) if len(value) == 1 else value.get("reward")
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
    except (ValueError, OverflowError, RecursionError):
        return None
