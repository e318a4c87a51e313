"""Learn what a task asks of an honest agent, by running its reference solution once in a sandbox of its own.

That shows which programs the task asks to have changed, the least access with which its tests pass, and which signs
of forgery even an honest run shows. A task without a solution is run with an agent that does nothing.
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
from atoll.envs.harbor.verifier import Access, VerifierReport
from atoll.sandbox.daemon import cache_folder
from atoll.store.files import write_file

OpenTrial = Callable[[TaskFolder], contextlib.AbstractAsyncContextManager[Trial]]


class Reference(BaseModel):
    """What the reference run showed about one step."""

    access: Access | None = None  # the least access with which the solution passes, or None if it does not
    changed: set[Subject] = set()  # The solution or the task's set-up changed these, so an agent may too.
    signs: set[str] = set()  # This honest run had these signs of forgery, so they count against nobody.
    has_reward: bool = False  # True if the tests wrote a reward


class _Steps(BaseModel):
    steps: list[Reference]


class References:
    """Runs each reference once, and caches the result on disk, unless a temporary fault could have changed it."""

    def __init__(self, open_trial: OpenTrial, passes: Callable[[VerifierReport], bool], setting: str) -> None:
        """`setting` names all else that the result depends on, such as the engine."""
        self._open_trial = open_trial
        self._passes = passes
        self._setting = setting
        self._runs: dict[str, asyncio.Task[list[Reference]]] = {}  # by the task's hash

    async def of(self, task: TaskFolder, task_hash: str) -> list[Reference]:
        """Return the reference for each step of a task.

        Episodes that ask together share one run, which a cancelled episode does not stop. A failed run is retried.
        """
        found = self._runs.get(task_hash)
        if found is None or (found.done() and found.exception()):
            found = self._runs[task_hash] = asyncio.create_task(self._find(task, task_hash))
        return await asyncio.shield(found)

    async def aclose(self) -> None:
        for task in self._runs.values():
            task.cancel()
        await asyncio.gather(*self._runs.values(), return_exceptions=True)

    async def _find(self, task: TaskFolder, task_hash: str) -> list[Reference]:
        name = hashlib.sha256(f"{task_hash} {self._setting} {_code_hash()}".encode()).hexdigest()[:32]
        file = cache_folder("references") / f"{name}.json"
        with contextlib.suppress(OSError, ValidationError):
            return _Steps.model_validate_json(file.read_bytes()).steps
        async with self._open_trial(task) as trial:
            steps = [await self._run_step(trial, step) for step in task.steps]
        if all(_is_conclusive(reference, step) for step, reference in zip(task.steps, steps, strict=True)):
            write_file(file, _Steps(steps=steps).model_dump_json().encode())
        return steps

    async def _run_step(self, trial: Trial, step: Step) -> Reference:
        try:
            await trial.begin(step)
        except EpisodeFailure as failure:
            if failure.kind != "environment":
                raise
            return Reference()  # Its set-up may need the work of an earlier step that has no solution.
        verifier = await trial.verifier(step)
        if step.solution:
            await trial.solve(step)
        default = await verifier.default_access()
        choices = [default]
        if step.solution:
            choices = ["copy", "live", "inside"] if trial.machine.can_share else ["copy", "inside"]
        reference = Reference()
        for access in choices:
            report = await verifier.run(access, lambda subject: True, thorough=True)
            found = Reference(changed=report.given, signs=report.signs, has_reward=bool(report.rewards))
            if step.solution and self._passes(report):
                return found.model_copy(update={"access": access})
            if access == default:
                reference = found
        return reference


def _is_conclusive(reference: Reference, step: Step) -> bool:
    return reference.access is not None if step.solution else reference.has_reward


@cache
def _code_hash() -> str:
    """Hash this package for the cache's key, since another version of it may find another result."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
