"""Find checks that could never pass in a sandbox. They would look like a policy that never succeeds."""

from shlex import quote

import bashkit

from atoll.core.records import Task
from atoll.core.sandbox import Sandbox

MAX_CHECKS = 500  # At most this many checks are read, spread evenly over the task set.
# A script that uses one of these may define its commands, or look for them first.
_DYNAMIC = {"source", ".", "eval", "alias", "command", "type", "which", "hash"}


async def broken_check(sandbox: Sandbox, tasks: list[Task]) -> str | None:
    """Say what is wrong with the first check that is not valid shell, or calls a program that the sandbox lacks."""
    parser = bashkit.Bash()
    first_caller: dict[str, str] = {}  # for each program, the id of the first task whose check runs it
    stride = len(tasks) // MAX_CHECKS + 1
    for task in tasks[::stride]:
        script = task.data["check"].replace("\r\n", "\n")
        try:
            analysis = parser.analyze(script)
        except bashkit.BashError:
            # The sandbox's own shell has the last word on what is valid.
            await sandbox.write({"/tmp/check": script.encode()})
            result = await sandbox.run("bash -n /tmp/check", timeout=60)
            if result.exit_code:
                return f"the check of task {task.id!r} is not valid shell: {result.output.strip()}"
            continue
        if _DYNAMIC.intersection(analysis.command_names) or "PATH=" in script:
            continue
        for program in set(analysis.command_names).difference(analysis.functions):
            if "/" not in program:
                first_caller.setdefault(program, task.id)

    for program, task_id in sorted(first_caller.items()):
        result = await sandbox.run(f"command -v {quote(program)}", timeout=60)
        if result.exit_code:
            return f"the check of task {task_id!r} runs `{program}`, which this sandbox does not have"
    return None
