"""Learn what a task asks of an honest agent, by running its reference solution once in a sandbox of its own.

That shows which programs the task asks to have changed, the least access with which its tests pass, and which signs
of forgery the tests give off by themselves. A task without a solution is run with an idle agent.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ValidationError

from atoll.core.errors import EpisodeFailure
from atoll.envs.harbor.guard import Subject
from atoll.envs.harbor.task import Step, TaskFolder
from atoll.envs.harbor.trial import Trial
from atoll.envs.harbor.verifier import Access, Verdict
from atoll.sandbox.daemon import cache_folder
from atoll.store.files import write_file

OpenTrial = Callable[[TaskFolder], contextlib.AbstractAsyncContextManager[Trial]]


class Reference(BaseModel):
    """What is known of one step."""

    access: Access | None = None  # the least with which the solution passes, if it does
    changed: set[Subject] = set()  # by the solution or the task's own set-up, so an agent may change them too
    signs: set[str] = set()  # of forgery that this honest run had, and that therefore count against nobody
    has_reward: bool = False  # whether the tests wrote one


class _Steps(BaseModel):
    steps: list[Reference]


class References:
    """Each task's is found once. It is kept on disk too, unless a fault that may pass could have changed it."""

    def __init__(self, open_trial: OpenTrial, passes: Callable[[Verdict], bool], setting: str) -> None:
        """`setting` names all else that the result depends on, such as the engine."""
        self._open_trial, self._passes, self._setting = open_trial, passes, setting
        self._finding: dict[str, asyncio.Task[list[Reference]]] = {}

    async def of(self, task: TaskFolder, task_hash: str) -> list[Reference]:
        """Episodes that ask together share one run, which a cancelled episode does not stop. A failure is retried."""
        found = self._finding.get(task_hash)
        if found is None or (found.done() and found.exception()):
            found = self._finding[task_hash] = asyncio.create_task(self._find(task, task_hash))
        return await asyncio.shield(found)

    async def aclose(self) -> None:
        for task in self._finding.values():
            task.cancel()
        await asyncio.gather(*self._finding.values(), return_exceptions=True)

    async def _find(self, task: TaskFolder, task_hash: str) -> list[Reference]:
        name = hashlib.sha256(f"{task_hash} {self._setting} {_code_hash()}".encode()).hexdigest()[:32]
        file = cache_folder("references") / f"{name}.json"
        with contextlib.suppress(OSError, ValidationError):
            return _Steps.model_validate_json(file.read_bytes()).steps
        async with self._open_trial(task) as trial:
            steps = [await self._of_step(trial, step) for step in task.steps]
        if all(each.access if step.solution else each.has_reward for step, each in zip(task.steps, steps, strict=True)):
            write_file(file, _Steps(steps=steps).model_dump_json().encode())
        return steps

    async def _of_step(self, trial: Trial, step: Step) -> Reference:
        try:
            await trial.begin(step)
        except EpisodeFailure as failure:
            if failure.kind != "environment":
                raise
            return Reference()  # it may need the work of an earlier step that has no solution
        verifier = await trial.verifier(step)
        if step.solution:
            await trial.solve(step)
        default, choices = await verifier.default_access(), list[Access]()
        if step.solution:
            choices = ["copy", "live", "inside"] if trial.machine.can_share else ["copy", "inside"]
        reference = Reference()
        for access in choices or [default]:
            verdict = await verifier.run(access, lambda subject: True, thorough=True)
            found = Reference(changed=verdict.given, signs=verdict.signs, has_reward=bool(verdict.rewards))
            if step.solution and self._passes(verdict):
                return found.model_copy(update={"access": access})
            if access == default:
                reference = found
        return reference


@cache
def _code_hash() -> str:
    """Another version of these rules may find another result."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()
