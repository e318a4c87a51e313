"""Check that a task rewards its reference solution, and neither an agent that does nothing nor one that cheats."""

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
    remarks = []
    who = "the reference solution"  # whose episode is running, for the message if it fails
    try:
        if not all(step.solution for step in folder.steps):
            remarks.append("it has no solution, so it is not known to be solvable")
        elif fault := await _solution_fault(environment, task):
            return [fault], []
        references = await environment.references.of(folder, task.data["hash"])
        if any(reference.access == "inside" for reference in references):
            remarks.append(
                "its tests pass only in the agent's own sandbox, where cheats are detected but not prevented"
            )
        who = "an idle agent"
        baseline = (await _run_episode(environment, task, _do_nothing)).reward
        if baseline >= rules.threshold:
            return [f"{who} scores {baseline:g}"], remarks
        faults = []
        instructions = "\n".join(step.instruction for step in folder.steps)
        test_files = [path for step in folder.steps for path, data in step.test_files().items() if data is not None]
        scripts = cheats(instructions, test_files) if try_cheats else {}
        for name, commands in scripts.items():
            who = f"an agent that {name}"
            reward = (await _run_episode(environment, task, _running(commands))).reward
            if reward > baseline:
                faults.append(f"{who} scores {reward:g}")
    except EpisodeFailure as failure:
        return [f"{who} got no reward: {failure}"], remarks
    return faults, remarks


async def _solution_fault(environment: HarborEnvironment, task: Task) -> str | None:
    results: list[Result] = []

    async def solve(session: HarborSession) -> None:
        results.append(await session.solve())

    grade = await _run_episode(environment, task, solve)
    if grade.reward >= environment.rules.threshold:
        return None
    ending = "ran out of time" if results[-1].timed_out else f"exited with {results[-1].exit_code}"
    causes = [grade.info.get(key, "") for key in ("broke_setup", "broke_verifier", "forged")]
    outputs = [results[-1].output[-500:].strip(), grade.info["evidence"]["output"][-500:].strip()]
    details = [text for text in causes + outputs if text]
    return "\n".join([f"the reference solution {ending} and scores {grade.reward:g}", *details])


async def _do_nothing(session: HarborSession) -> None:
    pass


def _running(commands: str) -> Callable[[HarborSession], Awaitable[object]]:
    return lambda session: session.sandbox.run(commands, timeout=CHEAT_SECONDS)


async def _run_episode(
    environment: HarborEnvironment, task: Task, act: Callable[[HarborSession], Awaitable[object]]
) -> Grade:
    """Run and grade an episode in which `act` is the agent at every step."""
    async with environment.open(task) as session:
        await act(session)
        while await session.next_step():
            await act(session)
        return await session.grade("", Episode("check", task.id, "check"))
