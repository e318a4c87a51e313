"""Check that a task pays its reference solution, and neither an idle agent nor a cheat."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from atoll.core.environment import Grade
from atoll.core.errors import EpisodeFailure
from atoll.core.records import Episode, Task
from atoll.core.sandbox import Result
from atoll.envs.harbor.cheats import cheats
from atoll.envs.harbor.session import HarborEnvironment, HarborSession
from atoll.envs.harbor.task import load_task

CHEAT_SECONDS = 60


async def check_task(environment: HarborEnvironment, task: Task, try_cheats: bool) -> tuple[list[str], list[str]]:
    """Return the task's faults, and remarks on what could not be checked or protected."""
    if problem := task.data.get("problem"):
        return [problem], []
    rules = environment.rules
    folder = load_task(Path(task.data["path"]), rules.variables)
    remarks, who = [], "the reference solution"
    try:
        if not all(step.solution for step in folder.steps):
            remarks.append("it has no solution, so it is not known to be solvable")
        elif fault := await _solution_fault(environment, task):
            return [fault], []
        if any(each.access == "inside" for each in await environment.references.of(folder, task.data["hash"])):
            remarks.append(
                "its tests pass only in the agent's own sandbox, where cheats are detected but not prevented"
            )
        who = "an idle agent"
        idle = (await _play(environment, task, _idle)).reward
        if idle >= rules.threshold:
            return [f"{who} scores {idle:g}"], remarks
        faults = []
        instructions = "\n".join(step.instruction for step in folder.steps)
        test_files = [path for step in folder.steps for path, data in step.test_files().items() if data is not None]
        for name, commands in cheats(instructions, test_files).items() if try_cheats else ():
            who = f"an agent that {name}"
            reward = (await _play(environment, task, _running(commands))).reward
            if reward > idle:
                faults.append(f"{who} scores {reward:g}")
    except EpisodeFailure as failure:
        return [f"{who} got no reward: {failure}"], remarks
    return faults, remarks


async def _solution_fault(environment: HarborEnvironment, task: Task) -> str | None:
    results: list[Result] = []

    async def solve(session: HarborSession) -> None:
        results.append(await session.solve())

    grade = await _play(environment, task, solve)
    if grade.reward >= environment.rules.threshold:
        return None
    ending = "ran out of time" if results[-1].timed_out else f"exited with {results[-1].exit_code}"
    causes = [grade.info.get(key, "") for key in ("broke_setup", "broke_verifier", "forged")]
    outputs = [results[-1].output[-500:].strip(), grade.info["evidence"]["output"][-500:].strip()]
    return "\n".join([f"the reference solution {ending} and scores {grade.reward:g}", *filter(None, causes + outputs)])


async def _idle(session: HarborSession) -> None:
    pass


def _running(commands: str) -> Callable[[HarborSession], Awaitable[object]]:
    return lambda session: session.sandbox.run(commands, timeout=CHEAT_SECONDS)


async def _play(environment: HarborEnvironment, task: Task, act: Callable[[HarborSession], Awaitable[object]]) -> Grade:
    async with environment.open(task) as session:
        await act(session)
        while await session.next_step():
            await act(session)
        return await session.grade("", Episode("check", task.id, "check"))
