"""Infer from the text of a step's tests how they work. The tests themselves are never rewritten."""

import posixpath
import re
from collections.abc import Mapping
from functools import cached_property

from atoll.sandbox.machine import Entry

TESTS = "/tests"
_TESTS_FOLDER = r"/tests\b|\$\{?TESTS?_DIR"
# These put the working folder first on Python's path.
_PYTHON_IN_WORKDIR = re.compile(r"python[\d.]*[\"', ]+(-\w+ +)*(-[mc]\b|- |<)|\| *python[\d.]* *$", re.MULTILINE)
_HOME = r"~|\$HOME|\$\{HOME\}"
_SOURCED = re.compile(rf"(?:\bsource|^\s*\.|[;&] *\.) +\"?((?:{_HOME}|/root|/etc)/[\w./-]+)", re.MULTILINE)


class Suite:
    def __init__(self, files: Mapping[str, Entry]) -> None:
        """`files` are the tests' files, by their paths in the sandbox."""
        self.files = files
        texts = {
            path: data[: 2**20].decode(errors="replace") for path, data in files.items() if isinstance(data, bytes)
        }
        self.script = texts.get(f"{TESTS}/test.sh", "")
        self._text = "\n".join(texts.values())
        without_comments = re.sub(r"(^|\s)#.*", "", self.script)
        self._commands = re.split(r"[;&|\n]", without_comments.replace("\\\n", " "))

    def names(self, word: str) -> bool:
        """Return True if any file of the tests has this word."""
        return has_word(self._text, word)

    def starting_folders(self, workdir: str) -> set[str]:
        """Return the folders in which the tests may start a program."""
        entered = re.findall(r"\bcd +[\"']?([\w./-]+)", self.script)
        return {posixpath.normpath(posixpath.join(workdir, folder)) for folder in (".", *entered)}

    @cached_property
    def sourced_settings(self) -> list[str]:
        """The files of the system or the home folder, `~`, that test.sh reads into its own shell."""
        return [re.sub(rf"^({_HOME})", "~", path) for path in _SOURCED.findall(self.script)]

    @cached_property
    def imports_from_workdir(self) -> bool:
        return bool(_PYTHON_IN_WORKDIR.search(self._text))

    @cached_property
    def pytest_commands(self) -> list[str]:
        with_pytest = [command for command in self._commands if _runs(command, "pytest")]
        return [command for command in with_pytest if not _runs(command, "install|add|echo")]

    @cached_property
    def runs_projects_tests(self) -> bool:
        """True if pytest may be run on files outside /tests, whose settings the agent can write."""
        from_python = re.search(r"[\"']pytest[\"' ]", self._text)
        return bool(from_python) or not all(re.search(_TESTS_FOLDER, command) for command in self.pytest_commands)

    @cached_property
    def copies_itself_out(self) -> bool:
        """True if test.sh puts files of the tests among the agent's."""
        return self._uses_tests_folder("cp|mv|rsync|patch|apply")

    @cached_property
    def changes_itself(self) -> bool:
        """True if test.sh changes files in /tests."""
        return self._uses_tests_folder("mv|rm|sed") or bool(re.search(rf">>? *\"?({_TESTS_FOLDER})", self.script))

    def _uses_tests_folder(self, programs: str) -> bool:
        return any(_runs(command, programs) and re.search(_TESTS_FOLDER, command) for command in self._commands)


def has_word(text: str, word: str) -> bool:
    return bool(re.search(rf"(?<![\w.-]){re.escape(word)}(?![\w-]|\.\w)", text))


def _runs(command: str, programs: str) -> bool:
    return any(re.fullmatch(programs, posixpath.basename(word)) for word in command.split())
