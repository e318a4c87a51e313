"""A trial is one sandbox for a task. It sets up each step, and runs the reference solution or the tests."""

import asyncio
import contextlib
import shlex
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from pathlib import Path

from atoll.core.errors import EpisodeFailure
from atoll.core.sandbox import Result
from atoll.envs.harbor.config import Healthcheck
from atoll.envs.harbor.image import Image, survey
from atoll.envs.harbor.reward import LOGS
from atoll.envs.harbor.suite import Suite
from atoll.envs.harbor.task import Step, TaskFolder, files
from atoll.envs.harbor.verifier import Verifier
from atoll.sandbox.machine import ROOT, Machine, MachineSpec, pack

SCRIPT_SECONDS = 600  # for a solution or a step's setup.sh, unless the task limits the agent's time


@dataclass(frozen=True)
class Trial:
    machine: Machine
    task: TaskFolder
    images: dict[str, Image]  # by the step's name
    agent_network: bool

    async def begin(self, step: Step) -> None:
        """Set up a step, and give the sandbox the agent's user and network. Raise `EpisodeFailure` if that fails."""
        machine = self.machine
        if step.agent.user != machine.spec.user:
            machine.spec = replace(machine.spec, user=step.agent.user)
            await machine.read_baseline()
        if step.workdir:
            await machine.connect(machine.spec.online[0])
            await _copy_to_workdir(machine, step.workdir)
            if (step.workdir / "setup.sh").is_file():
                result = await machine.run("bash setup.sh", timeout=step.agent.timeout_sec or SCRIPT_SECONDS)
                if result.exit_code:
                    raise EpisodeFailure(
                        "environment", f"setup.sh of {step.name} fails: {result.output.strip()[-500:]}"
                    )
        if step.healthcheck:
            await _until_healthy(machine, step.healthcheck)
        await machine.connect(self.agent_network and self.task.is_online(step.agent))

    async def solve(self, step: Step) -> Result:
        """Run a step's reference solution in the agent's place."""
        assert step.solution
        await self.machine.unpack(pack(await asyncio.to_thread(files, step.solution, "/solution"), 0o755))
        # The output goes to a file, so that a server which the solution starts can go on writing.
        command = "/solution/solve.sh >/logs/agent/oracle.txt 2>&1; code=$?; cat /logs/agent/oracle.txt; exit $code"
        env = {"DEBIAN_FRONTEND": "noninteractive", **self.task.config.solution.env}
        return await self.machine.run(command, timeout=step.agent.timeout_sec or SCRIPT_SECONDS, env=env)

    async def verifier(self, step: Step) -> Verifier:
        suite = Suite(await asyncio.to_thread(step.test_files))
        return Verifier(self.machine, step, suite, self.images[step.name], self.task.is_online(step.verifier))


@contextlib.asynccontextmanager
async def open_trial(
    make: Callable[[MachineSpec], Machine], task: TaskFolder, agent_network: bool
) -> AsyncIterator[Trial]:
    """Start the task's sandbox. No step has begun."""
    spec = task.machine_spec(agent_network)
    machine = make(spec)
    try:
        await machine.start()
        folders = f"mkdir -p {shlex.quote(machine.workdir)}; umask 0; mkdir -p {LOGS} /logs/agent /logs/artifacts"
        await machine.execute(folders, user=ROOT)
        await machine.read_baseline()
        if spec.image and not spec.compose_file and not (spec.folder / "Dockerfile").exists():
            # With nothing to build, the folder holds the agent's starting files.
            await _copy_to_workdir(machine, spec.folder)
        if check := task.config.environment.healthcheck:
            await _until_healthy(machine, check)
        images = {step.name: await survey(machine, step) for step in task.steps}
        yield Trial(machine, task, images, agent_network)
    finally:
        await machine.close()


async def _copy_to_workdir(machine: Machine, folder: Path) -> None:
    if entries := await asyncio.to_thread(files, folder, machine.workdir):
        await machine.unpack(pack(entries, 0o755, machine.owner))


async def _until_healthy(machine: Machine, check: Healthcheck) -> None:
    start_period_ends = time.monotonic() + check.start_period_sec
    failures = 0
    while True:
        result = await machine.execute(check.command, user=None, timeout=check.timeout_sec)
        if not result.exit_code:
            return
        if time.monotonic() >= start_period_ends:
            failures += 1
        if failures >= check.retries:
            raise EpisodeFailure("environment", f"the task's healthcheck fails: {result.output.strip()[-500:]}")
        await asyncio.sleep(check.interval_sec)
