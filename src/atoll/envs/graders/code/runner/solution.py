"""The solution's process, and the tests' end of the pipe to it."""

import ctypes
import io
import os
import sys
from contextlib import redirect_stdout
from types import ModuleType
from typing import Any, NoReturn

from . import FAILED, end
from .job import Job
from .link import ACTIONS, Global, Link, Remote
from .program import provide
from .values import MUTABLE

# The solution may use the public attributes of objects from these modules. Others can lead to the tests' frames.
OPEN_MODULES = ("__main__", "prompt", "_io", "_thread", "queue", "random", "re", "types", "unittest.mock")


def set_dumpable(dumpable: bool) -> bool:
    """Set whether this user's other processes can read this one's memory and files in /proc. Return true on success."""
    return not ctypes.CDLL(None).prctl(4, int(dumpable), 0, 0, 0)  # PR_SET_DUMPABLE


class SolutionServer(Link):
    """The solution's end of the pipe. It does whatever the tests ask."""

    trusting = True
    _loop: Any = None

    def abort(self) -> NoReturn:
        os._exit(1)

    def perform(self, action: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        own_actions: dict[str, Any] = {"load": self._load, "await": self._await, "watch": self._watch}
        function = own_actions.get(action) or ACTIONS[action]
        return function(*args, **kwargs)

    def _load(self, stub: str, code: str, definitions: list[str], records: list[str]) -> dict[str, Any]:
        provided = provide(definitions)
        module = sys.modules["solution"] = ModuleType("solution")
        exec(stub, vars(module))
        try:
            exec(compile(code, "solution", "exec"), vars(module))
        except SystemExit as error:  # after a clean exit, what the code has defined still meets the tests
            if error.code:
                raise
        known = provided | vars(module)
        self.records = {name: known[name] for name in records if name in known}
        names = {name: provided[name] for name in ("ListNode", "TreeNode") if name in provided} | vars(module)
        return {name: self._export(value) for name, value in names.items() if not name.startswith("__")}

    def _export(self, value: Any) -> tuple[bool, Any]:
        """Return `(True, id)` for a container, and `(False, value)` for anything else.

        A container stays in this process, so that the tests see how calls change it.
        """
        if isinstance(value, tuple(MUTABLE.values())):
            return True, self.refer(value)[1]
        return False, value

    def _await(self, awaitable: Any) -> Any:
        import asyncio

        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop.run_until_complete(awaitable)

    def _watch(self, write: Any, action: str, /, *args: Any, **kwargs: Any) -> Any:
        """Perform an action, and pass what it printed to the tests' function `write`."""
        printed = io.StringIO()
        try:
            with redirect_stdout(printed):
                return self.perform(action, args, kwargs)
        finally:
            write(printed.getvalue())


class Solution(Link):
    """The tests' end of the pipe, through which they use the solution."""

    def __init__(self, reading: int, writing: int) -> None:
        super().__init__(reading, writing)
        self.calls = 0  # the requests to the solution since it was loaded
        self.returned: list[Any] = []  # the last call's result as a list of one, or empty if it gave none
        self._stdout = sys.stdout

    @classmethod
    def start(cls) -> "Solution":
        """Fork the solution's process. Call this before reading the tests, since a fork copies the memory."""
        read_requests, write_requests = os.pipe()
        read_answers, write_answers = os.pipe()
        if os.fork():
            os.close(read_requests)
            os.close(write_answers)
            return cls(read_answers, write_requests)
        try:
            os.close(write_requests)
            os.close(read_answers)
            for standard_stream in (0, 1, 2):
                os.dup2(os.open(os.devnull, os.O_RDWR), standard_stream)
            set_dumpable(True)
            SolutionServer(read_requests, write_answers).serve()
        finally:
            os._exit(1)

    def load(self, job: Job) -> dict[str, Any]:
        """Run the reply's code, and return the names that it defines."""
        try:
            exported = self.ask("load", job.get("stub", ""), job["code"], job["provided"], job.get("records", []))
            names = {name: Global(self, value) if is_id else value for name, (is_id, value) in exported.items()}
        except Exception as error:
            end(FAILED, f"The code does not load: {type(error).__name__}: {error}")
        for name, value in names.items():
            if isinstance(value, Remote) and name in job.get("constructors", ()):
                vars(value)["_is_constructor"] = True
        self.calls = 0
        return names

    def ask(self, action: str, /, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        self.returned = []
        if action == "call" and sys.stdout is not self._stdout:  # a test is capturing what is printed
            result = super().ask("watch", lambda text: sys.stdout.write(text), action, *args, **kwargs)
        else:
            result = super().ask(action, *args, **kwargs)
        self.returned = [result] if action == "call" else []
        return result

    def abort(self) -> NoReturn:
        end(FAILED, "The code exited before the tests had finished.")

    def perform(self, action: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Let the solution use an object that a test passed to it, but not look inside that object."""
        target = args[0]
        if self.exported.get(id(target)) is not target:
            raise TypeError("this is not an object of the tests")
        if action in ("getattr", "setattr"):
            name = args[1]
            is_hidden = name.startswith("_") or "mock" in name or type(target).__module__ not in OPEN_MODULES
            is_method = callable(getattr(type(target), name, None))
            if is_hidden or (action == "setattr" and is_method):
                raise AttributeError(name)
        return ACTIONS[action](*args, **kwargs)
