"""The entry point of the tests' process, which starts the solution's process and then runs the job."""

import json
import os
import signal
import sys

from . import BROKEN, FAILED, PASSED, cases, end, lift_limits
from .job import Job
from .solution import Solution, set_dumpable
from .suite import Suite


def main() -> None:
    lift_limits()
    if not set_dumpable(False):
        end(BROKEN, "the tests' process cannot be closed to the solution")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a test might catch a KeyboardInterrupt that the solution sent
    del sys.path[0]  # the runner's archive, which the solution can write to
    sys.stdout = sys.stderr = open(os.devnull, "w", errors="replace")  # noqa: SIM115
    solution = Solution.start()
    with open("job.json") as file:
        job: Job = json.load(file)
    os.remove("job.json")  # it holds the tests, which the solution must not read
    try:
        if "streams" in job:
            cases.run_program(job)
        elif "calls" in job:
            cases.call_function(job, solution)
        else:
            suite = Suite(job, solution)
            suite.prepare()
            suite.run()
    except Exception as error:  # such as more output than there is memory for
        end(FAILED, f"The tests could not finish: {type(error).__name__}: {error}")
    end(PASSED)
