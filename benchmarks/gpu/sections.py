"""Run each section in a process of its own, so that a crash or a hang costs only that section."""

import asyncio
import inspect
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
import traceback
from contextlib import suppress
from typing import NamedTuple

from atoll.core.errors import describe
from benchmarks.gpu.bench import Row

# A rehearsal imports these once and forks. On a GPU each process imports them, since CUDA does not survive a fork.
IMPORTS = ["atoll.run.api", "atoll.placement.models", "benchmarks.batches", "peft", "torch._dynamo"]
MIN_SECONDS = 10  # with less than this left, no section starts


class Part(NamedTuple):
    function: str  # as `module:name`. It takes a `Bench`, and then the arguments.
    arguments: tuple = ()


class Section(NamedTuple):
    name: str
    model: str
    seconds: float  # its time limit
    parts: list[Part]


class Worker:
    """A section's process. It is started early, so that it imports while the section before it runs."""

    def __init__(self, context, section, log):
        self.section = section
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(section, theirs, log))
        self.process.start()
        theirs.close()

    def rows(self, bench, seconds):
        """Yield the section's rows as they come. If it does not finish, the last says why."""
        deadline = time.monotonic() + seconds
        try:
            self.pipe.send(bench)
            while self.pipe.poll(max(0, deadline - time.monotonic())):
                row = self.pipe.recv()
                if row is None:
                    self.process.join(3)  # it may tidy up, but is not waited for if it hangs as it exits
                    return
                yield row
            yield Row(self.section.name, f"stopped after {seconds:.0f} s", passed=False)
        except (EOFError, ConnectionError):
            self.process.join(5)
            yield Row(self.section.name, f"its process died with status {self.process.exitcode}", passed=False)

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()  # it may not have made its group yet
        self.process.join(10)


def run(sections, bench, total_seconds):
    """Yield each section with each of its rows. All sections together take at most `total_seconds`."""
    deadline = time.monotonic() + total_seconds
    context = multiprocessing.get_context("spawn" if bench.scale.device == "cuda" else "forkserver")
    context.set_forkserver_preload(IMPORTS)
    log = bench.out / "log.txt"
    workers = []
    try:
        for index, section in enumerate(sections):
            left = deadline - time.monotonic()
            if left < MIN_SECONDS:
                yield section, Row(section.name, "not run: the time was up", passed=False)
                continue
            workers += [Worker(context, ahead, log) for ahead in sections[index + len(workers) : index + 2]]
            bench.model = section.model
            for row in workers[0].rows(bench, min(section.seconds, left)):
                bench.figures |= row.figures or {}
                yield section, row
            workers.pop(0).stop()
    finally:
        for worker in workers:
            worker.stop()


def _serve(section, pipe, log):
    os.setpgid(0, 0)  # so that whatever it starts is stopped with it
    with open(log, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    for module in IMPORTS:
        with suppress(Exception):  # the part that needs it reports the error
            pkgutil.resolve_name(module)
    bench = pipe.recv()
    bench.report = pipe.send
    for part in section.parts:
        print(f"== {section.name}: {part.function}, at {time.strftime('%X')}")
        try:
            _run_part(part, bench)
        except Exception as error:
            traceback.print_exc()
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            bench.report(Row(f"{section.name}: `{part.function}`", describe(error).splitlines()[0][:300], passed=False))
    pipe.send(None)


def _run_part(part, bench):
    from atoll.model import fla

    fla.hide_unless_cuda(bench.scale.device)  # transformers builds the model here before atoll loads it
    bench.free_memory()
    result = pkgutil.resolve_name(part.function)(bench, *part.arguments)
    if inspect.iscoroutine(result):
        asyncio.run(result)
