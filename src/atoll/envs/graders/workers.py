"""Worker processes that score replies, for libraries that a reply can keep computing for ever.

A job is a function `(spec) -> (reply) -> result`. The first call depends only on the task, and the second on the
reply, so only the second has the time limit. The limit is on CPU time, so a busy machine turns no right answer wrong.
The kernel enforces it, so it holds inside C code too.
"""

import asyncio
import atexit
import json
import os
import queue
import resource
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from atoll.core import plugins
from atoll.core.environment import Grade
from atoll.core.errors import EpisodeFailure, describe
from atoll.core.explanation import compared
from atoll.core.load import CORES
from atoll.core.processes import Child

MAX_WORKERS = min(8, CORES)
MAX_MEMORY = 4 << 30  # bytes for each worker
PATIENCE = 600.0  # seconds to wait for a worker that is not using its CPU time
Job = Callable[[Any], Callable[[str], Any]]

_free_workers: queue.SimpleQueue[Child] = queue.SimpleQueue()
_threads = ThreadPoolExecutor(MAX_WORKERS, "atoll-grader")


class Overrun(ValueError):
    """The reply used up its time."""


async def grade(job: Job, spec: Any, reply: str, seconds: float, expected: str) -> Grade:
    """Run a job that returns a reward, its feedback and the answer that it read. One that runs out of time gives 0."""
    try:
        reward, feedback, found = await asyncio.wrap_future(_threads.submit(ask, job, spec, reply, seconds))
    except Overrun:
        reward = 0.0
        found = "an answer that took too long to check"
        feedback = f"The answer could not be checked within {seconds:g} s. Give it in its simplest form."
    except ValueError as error:
        raise EpisodeFailure("grader", str(error)) from None
    return Grade(reward, compared(expected, found) | ({"feedback": feedback} if feedback else {}))


def ask(job: Job, spec: Any, reply: str, seconds: float) -> Any:
    """Run a job in a worker, and return its result. Raises `ValueError` if the job or its worker fails."""
    worker = _take_worker()
    process = worker.process
    assert process.stdin and process.stdout
    try:
        request = json.dumps([f"{job.__module__}:{job.__name__}", spec, reply, seconds])
        with suppress(BrokenPipeError):
            process.stdin.write(request.encode() + b"\n")
            process.stdin.flush()
        readable, _, _ = select.select([process.stdout], [], [], PATIENCE + seconds)
        if not readable:
            raise ValueError("the grader's process stopped answering")
        line = process.stdout.readline()
        if not line.endswith(b"\n"):
            if process.wait() == -signal.SIGPROF:
                raise Overrun(f"it takes over {seconds:g} s to check")
            raise ValueError(f"the grader's process ended with status {process.returncode}")
    except BaseException:
        worker.close()
        raise
    _free_workers.put(worker)
    result, error = json.loads(line)
    if error:
        raise ValueError(error)
    return result


@atexit.register
def close() -> None:
    """End the workers that are not in use. The next call starts new ones."""
    with suppress(queue.Empty):
        while True:
            _free_workers.get_nowait().close()


def _take_worker() -> Child:
    """Return a free worker that is still alive, or else start one."""
    with suppress(queue.Empty):
        while True:
            worker = _free_workers.get_nowait()
            if worker.status is None:
                return worker
            worker.close()
    # With one hash seed, a generator that walks a set makes the same task in every worker.
    env = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
    env |= {name: os.environ[name] for name in ("HOME", "LD_LIBRARY_PATH") if name in os.environ}
    command = [sys.executable, "-P", "-m", __name__]
    return Child(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env)


def _serve() -> None:
    """Answer one job for each line of input. This is the worker's side."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not get among the answers
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    for line in sys.stdin:
        job, spec, reply, seconds = json.loads(line)
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
            score = plugins.load(job)(spec)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            answer = json.dumps([score(reply), None])
        except Exception as error:
            answer = json.dumps([None, str(error) if type(error) is ValueError and str(error) else describe(error)])
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(answer, file=answers, flush=True)


if __name__ == "__main__":
    _serve()
