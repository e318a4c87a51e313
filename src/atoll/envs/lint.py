"""Find checks that could never pass in a sandbox. They would look like a policy that never succeeds."""

from shlex import quote

import bashkit

from atoll.core.records import Task
from atoll.core.sandbox import Sandbox

SAMPLE = 500  # checks read, spread over the set
# A script that uses one of these may define its commands, or look for them first.
_DYNAMIC = {"source", ".", "eval", "alias", "command", "type", "which", "hash"}


async def broken_check(sandbox: Sandbox, tasks: list[Task]) -> str | None:
    """Say what is wrong with the first check that is not valid shell, or calls a program that the sandbox lacks."""
    parser, callers = bashkit.Bash(), dict[str, str]()
    for task in tasks[:: len(tasks) // SAMPLE + 1]:
        script = task.data["check"].replace("\r\n", "\n")
        try:
            analysis = parser.analyze(script)
        except bashkit.BashError:
            await sandbox.write({"/tmp/check": script.encode()})
            if (result := await sandbox.run("bash -n /tmp/check", timeout=60)).exit_code:
                return f"the check of task {task.id!r} is not valid shell: {result.output.strip()}"
            continue
        if not _DYNAMIC.intersection(analysis.command_names) and "PATH=" not in script:
            for name in set(analysis.command_names).difference(analysis.functions):
                if "/" not in name:
                    callers.setdefault(name, task.id)
    for name, task_id in sorted(callers.items()):
        if (await sandbox.run(f"command -v {quote(name)}", timeout=60)).exit_code:
            return f"the check of task {task_id!r} runs `{name}`, which this sandbox does not have"
    return None
