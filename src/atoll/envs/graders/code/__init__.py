"""The `code` grader: the Python in a reply must pass hidden tests, in a sandbox.

`rows` reads a task's tests into a job. For tests that are Python, `plan` works out how to run them, and `lint` refuses
those that would not all count. `reply` finds the solution in the reply. The package `runner` is then copied into the
sandbox, and runs the job there.
"""

import asyncio
import json

from atoll.core.environment import Grade
from atoll.core.errors import EpisodeFailure, UserError
from atoll.core.explanation import compared
from atoll.core.records import Message, Task
from atoll.core.sandbox import Needs, Sandbox
from atoll.envs.graders.code.archives import library_archive, runner_archive
from atoll.envs.graders.code.reply import extract_solution, implicit_definitions
from atoll.envs.graders.code.rows import read
from atoll.envs.graders.code.runner import BROKEN
from atoll.envs.graders.code.runner.job import Job
from atoll.envs.graders.question import add_to_question
from atoll.envs.graders.workers import MAX_WORKERS
from atoll.sandbox.local import Sandboxes, bubblewrap_problem, choose, with_sandbox
from atoll.tasks.columns import snake_case_row

__all__ = ["SECONDS", "Tester", "add_starter_code", "read", "run", "sandbox_kind"]

SECONDS = 20.0
_COMMAND = "ulimit -s 524288 2>/dev/null; exec python3 -I runner.zip"  # a stack of 512 MB, for deep recursion
_COMMAND_NOT_FOUND = 127  # the shell's exit code


def add_starter_code(task: Task, messages: list[Message]) -> list[Message]:
    """Add the row's `starter_code` to the question, unless it is there. It names what the tests call."""
    starter = str(snake_case_row(task).get("starter_code") or "").strip()
    if any(starter in str(message.get("content")) for message in messages):
        return messages
    return add_to_question(messages, f"\n\nStart from this code:\n```python\n{starter}\n```")


async def run(sandbox: Sandbox, task: Task, reply: str, seconds: float) -> Grade:
    """Run the task's tests on the reply's code. Raises `EpisodeFailure` if the sandbox cannot run them."""
    job = _job_with_solution(task, reply)
    libraries = {f"{name}.zip": await asyncio.to_thread(library_archive, name) for name in _libraries(job)}
    job["archives"] = list(libraries)
    await sandbox.write({**libraries, "runner.zip": runner_archive(), "job.json": json.dumps(job).encode()})

    result = await sandbox.run(_COMMAND, timeout=seconds)
    # The reply may have several blocks of code, so people are shown which was tested.
    info = compared("Python that passes all of the task's tests", job["code"].strip() or "no code")
    if result.timed_out:
        return Grade(0.0, info | {"feedback": f"The tests did not finish within {seconds:g} s."})
    if result.exit_code in (BROKEN, _COMMAND_NOT_FOUND):
        raise EpisodeFailure("grader", result.output.strip())
    if result.exit_code:
        feedback = result.output.strip() or "The tests were killed, for too much memory or by the code."
        return Grade(0.0, info | {"feedback": feedback})
    return Grade(1.0, info)


def _job_with_solution(task: Task, reply: str) -> Job:
    job = read(task)
    names = [job["function"], "Solution"] if "function" in job else job.get("wanted", [])
    job["code"] = extract_solution(reply, names, job.get("stub", ""))
    records = job.pop("record_sources", [])
    job["provided"] = [
        *implicit_definitions(job["code"], job.get("subjects", ())),
        *implicit_definitions("\n".join(records)),
        *records,
    ]
    return job


def _libraries(job: Job) -> list[str]:
    libraries = ["pytest"] if job.get("pytest") else []
    if "sortedcontainers" in " ".join([job["code"], *job["provided"], *job.get("imports", ())]):  # LeetCode has it
        libraries.append("sortedcontainers")
    return libraries


class Tester:
    """Grades each reply in a fresh sandbox."""

    def __init__(self, sandboxes: Sandboxes, seconds: float) -> None:
        self.sandboxes = sandboxes
        self._seconds = seconds
        # With more tests than cores at once, a right solution could run out of time while it waits for one.
        self._cores = asyncio.Semaphore(MAX_WORKERS)

    async def __call__(self, task: Task, reply: str) -> Grade:
        async with self._cores, self.sandboxes.open() as sandbox:
            return await run(sandbox, task, reply, self._seconds)


def sandbox_kind(own: str | None) -> str:
    """Choose the sandbox, and prove that a right solution passes in it. Raises `UserError`.

    `own` names the user's own sandbox class, if there is one.
    """
    problem = None if own else bubblewrap_problem()
    if problem:
        raise UserError(f"the code grader needs bubblewrap, or your own `sandbox`, and {problem}")
    kind = choose(own or "bubblewrap", Needs())[0]
    trial = Task("trial", "", {"tests": "assert one() == 1"})
    try:
        grade = with_sandbox(kind, lambda sandbox: run(sandbox, trial, "def one(): return 1", 120))
        problem = grade.info.get("feedback")
    except EpisodeFailure as failure:
        problem = failure.detail
    if problem:
        raise UserError(
            f"the code grader needs python3, 3.10 or later, in its sandbox (apt install python3): {problem}"
        )
    return kind
