"""Run tests that are Python. The script runs first, then `check`, then every test that the script defined."""

import builtins
import functools
import importlib
import os
import sys
from importlib.machinery import PathFinder
from types import CoroutineType, FunctionType, ModuleType, SimpleNamespace, TracebackType
from typing import Any, NoReturn

from . import BROKEN, FAILED, end
from .job import Job
from .link import Remote
from .solution import Solution

FILE = "<tests>"


class Suite:
    def __init__(self, job: Job, solution: Solution) -> None:
        self._job = job
        self._solution = solution
        self._module = ModuleType("__main__")
        self._passed = 0

    def prepare(self) -> None:
        """Do all that can fail through the task's fault. The reply has not run yet, so it cannot be the cause."""
        job = self._job
        try:
            for archive in job["archives"]:
                _install(archive)
            if job["pytest"]:
                self._plugin = importlib.import_module(".plugin", __package__)
            for name in job["imports"]:
                importlib.import_module(name)
            self._initial_names: dict[str, Any] = {"__name__": "__main__", "__file__": "/tests.py"}
            exec("\n".join(job["implied"]), self._initial_names)
            self._code = compile(job["tests"], FILE, "exec")
        except Exception as error:
            end(BROKEN, f"the tests need what the sandbox's Python lacks: {error}")
        _freeze_imports()
        self._patch_test_frameworks()

    def _patch_test_frameworks(self) -> None:
        """Make a failure count, whichever framework or thread the script starts. All tests are run after the script."""
        if unittest := sys.modules.get("unittest"):
            vars(unittest)["main"] = lambda *args, **kwargs: SimpleNamespace(result=unittest.TestResult())
            unittest.TextTestRunner.run = lambda runner, tests: self._run_unittest(tests)
        if pytest := sys.modules.get("pytest"):
            self._pytest_main = pytest.main
            vars(pytest)["main"] = lambda *args, **kwargs: 0
        if threading := sys.modules.get("threading"):
            vars(threading)["excepthook"] = lambda raised: self.fail(raised.exc_value)

    def run(self) -> None:
        job = self._job
        try:
            if job["pytest"]:
                self._passed += self._plugin.run(self._pytest_main, self._define, job["classes"], self.fail)
            else:
                self._run_without_pytest(self._define())
        except BaseException as error:
            self.fail(error)
        if not self._passed and not job["script_checks"]:
            end(FAILED, "Every test was skipped.")
        if job["calls_solution"] and not self._solution.calls:
            end(FAILED, "No test called the code.")

    def _define(self) -> dict[str, Any]:
        """Load the solution, run the script and `check`, and return the names among which to look for tests."""
        job = self._job
        solution_names = self._solution.load(job)
        self._require_names(solution_names)
        subjects = {name: solution_names[name] for name in job["subjects"] if name in solution_names}
        sys.modules["solution"] = ModuleType("solution")
        vars(sys.modules["solution"]).update(solution_names, __all__=list(subjects))
        sys.modules["__main__"] = self._module

        # The solution cannot replace built-ins, standard modules or the prompt's helpers, unless they are its subject.
        names = vars(self._module)
        for name, value in solution_names.items():
            if name in job["mentioned"] and not hasattr(builtins, name) and name not in self._initial_names:
                names[name] = value
        names.update(self._initial_names)
        self._solution.records = _Records(names, job["records"])
        try:
            names["__name__"] = "prompt"  # so that a demonstration in the prompt does not run
            exec(job["stub"], names)
            names.update(subjects, __name__="__main__")
            self._run_script()
            if job["check"]:
                check = _synchronous(names["check"])
                check(eval(job["entry"], dict(solution_names)))
        except BaseException as error:
            self.fail(error)
        return {
            name: _with_synchronous_tests(name, value)
            for name, value in names.items()
            if not isinstance(value, Remote) and (not name.startswith("test") or self._is_test(name, value))
        }

    def _require_names(self, solution_names: dict[str, Any]) -> None:
        """Fail unless the solution defines the entry point, and each subject that a built-in would stand in for."""
        entry = self._job["entry"].partition("(")[0]
        if entry and entry not in solution_names:
            end(FAILED, f"The code does not define {entry}.")
        for name in self._job["subjects"]:
            if hasattr(builtins, name) and name not in solution_names:
                end(FAILED, f"The code does not define {name}.")

    def fail(self, error: BaseException) -> NoReturn:
        """End the process, with the failing line of the tests as feedback."""
        numbers = _test_lines(error.__traceback__)
        line = self._job["tests"].split("\n")[numbers[-1] - 1].strip() if numbers else ""
        detail = f" {type(error).__name__}: {error}"
        if isinstance(error, AssertionError):
            returned = self._solution.returned
            detail = f" The last call returned {returned[0]!r:.200}." if returned else ""
        end(FAILED, f"This test fails: `{line:.500}`.{detail}")

    def _run_script(self) -> None:
        try:
            exec(self._code, vars(self._module))
        except SystemExit as error:
            # Only the script's last statement may exit, and only with success.
            if error.code or _test_lines(error.__traceback__)[0] < self._job["last_line"]:
                raise

    def _run_without_pytest(self, found: dict[str, Any]) -> None:
        for name, value in found.items():
            if name.startswith("test") and not isinstance(value, type):
                value()
                self._passed += 1
        if unittest := sys.modules.get("unittest"):
            classes = [value for value in found.values() if isinstance(value, type)]
            cases = [cls for cls in classes if issubclass(cls, unittest.TestCase)]
            self._run_unittest(unittest.TestSuite(map(unittest.defaultTestLoader.loadTestsFromTestCase, cases)))

    def _is_test(self, name: str, value: Any) -> bool:
        """Tell whether something that is named like a test is one. `test_key = lambda x: -x` is not."""
        if name in self._job["called"]:
            return False
        if name in self._job["functions"] or isinstance(value, type | functools.partial):
            return True
        if not isinstance(value, FunctionType):
            return False
        return hasattr(value, "pytestmark") or value.__code__.co_argcount == len(value.__defaults__ or ())

    def _run_unittest(self, tests: Any) -> Any:
        def succeed(test: Any) -> None:
            self._passed += 1

        result = sys.modules["unittest"].TestResult()
        result.addSuccess = succeed
        result.addError = result.addFailure = lambda test, raised: self.fail(raised[1])
        result.addSubTest = lambda test, part, raised: self.fail(raised[1]) if raised else succeed(part)
        tests.run(result)
        if not result.wasSuccessful():
            end(FAILED, "A test passes that is expected to fail.")
        return result


class _Records(dict[str, Any]):
    """The record classes by name. Each is looked up when it is needed, since the script has yet to define it."""

    def __init__(self, names: dict[str, Any], records: list[str]) -> None:
        super().__init__(dict.fromkeys(records))
        self._names = names

    def __getitem__(self, name: str) -> Any:
        return self._names[name] if name in self else None


def _install(path: str) -> None:
    """Import from a copy of the archive that has no name, so that the solution cannot change it."""
    descriptor = os.open("copy", os.O_RDWR | os.O_CREAT | os.O_EXCL)
    os.remove("copy")
    with open(path, "rb") as archive, open(descriptor, "wb", closefd=False) as copy:
        copy.write(archive.read())
    sys.path.insert(0, f"/proc/self/fd/{descriptor}")


def _freeze_imports() -> None:
    """Ignore later changes to `sys.path`. Tests often add their folder, where the solution may have written modules."""
    folders = list(sys.path)

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
            return super().find_spec(name, folders if path is None else path, target)

    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder


def _test_lines(traceback: TracebackType | None) -> list[int]:
    """List the lines of the tests that an exception went through, outermost first."""
    lines = []
    while traceback:
        if traceback.tb_frame.f_code.co_filename == FILE:
            lines.append(traceback.tb_lineno or 1)
        traceback = traceback.tb_next
    return lines


def _with_synchronous_tests(name: str, value: Any) -> Any:
    """Return the value, with any async test in it made into one that runs to its end when it is called."""
    if not isinstance(value, type):
        return _synchronous(value) if name.startswith("test") else value
    if value.__module__ == "__main__" and not hasattr(value, "asyncSetUp"):  # IsolatedAsyncioTestCase awaits its own
        members = {key: member for owner in reversed(value.__mro__) for key, member in vars(owner).items()}
        for key, member in members.items():
            if key.startswith(("test", "Test")):
                wrapped = _with_synchronous_tests(key, member)
                if wrapped is not member:
                    setattr(value, key, wrapped)
    return value


def _synchronous(function: Any) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_synchronous(function.__func__))
    if not isinstance(function, FunctionType):
        return function

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> None:
        result = function(*args, **kwargs)
        if isinstance(result, CoroutineType):
            import asyncio

            asyncio.run(result)

    return run
