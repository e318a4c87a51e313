"""Run tests that are in memory with pytest.

pytest must read no test, setting or plugin from a file, since the solution could have written that file.
"""

import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import pytest

from . import BROKEN, FAILED, end

Define = Callable[[], dict[str, Any]]  # runs the tests' script, and returns the names that it defined
Fail = Callable[[BaseException], NoReturn]  # ends the process with feedback on this error

OPTIONS = [
    *("--quiet", "--noconftest", "--config-file=/dev/null", "--rootdir=/", "--assert=plain", "--capture=no", "--tb=no"),
    *("-o", "empty_parameter_set_mark=fail_at_collect"),
    *(f"-pno:{name}" for name in ("cacheprovider", "faulthandler", "threadexception", "junitxml", "pastebin")),
]


class Plugin:
    def __init__(self, define: Define, classes: list[str], fail: Fail) -> None:
        self._define = define
        self._classes = classes
        self._fail = fail
        self.started = False
        self.unfinished = 0
        self.passed = 0

    def pytest_collection(self, session: pytest.Session) -> bool:
        self.started = True
        module = ModuleType("tests")
        for name, value in self._define().items():
            # pytest collects a class only if its name starts with "Test".
            setattr(module, f"Test {name}" if name in self._classes else name, value)

        class Tests(pytest.Module):
            def _getobj(self) -> ModuleType:
                return module

        collector = Tests.from_parent(session, path=Path("/tests.py"))
        session.items = list(session.genitems(collector))
        self.unfinished = session.testscollected = len(session.items)
        return True

    def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
        if call.excinfo:
            self._fail(call.excinfo.value)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed and not hasattr(report, "wasxfail"):
            self.passed += 1
        if report.when == "teardown":
            self.unfinished -= 1


def run(main: Callable[..., int], define: Define, classes: list[str], fail: Fail) -> int:
    """Run the tests that `define` gives, and return how many passed. `classes` hold tests despite their names."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    plugin = Plugin(define, classes, fail)
    status = main(OPTIONS, plugins=[plugin])
    if not plugin.started:  # so none of the reply has run
        end(BROKEN, f"pytest does not start on the sandbox's Python: its exit code is {int(status)}")
    if plugin.unfinished or status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        end(FAILED, "The tests did not all pass.")
    return plugin.passed
