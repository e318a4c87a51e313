"""Decide which of the agent's changes would alter how the tests run, and not just what they find.

The tests are run without these changes, unless the task asks for them. New programs, packages and libraries are not
guarded, since the agent's own work may need them, except where they take the place of something that the tests use.
"""

import posixpath
import re
import sys
from collections.abc import Collection
from functools import cached_property
from typing import Literal, NamedTuple

from atoll.envs.harbor.image import Image, module_name
from atoll.envs.harbor.reward import LOGS, OWN_FOLDER, REWARD_FILES
from atoll.envs.harbor.suite import TESTS, Suite, has_word
from atoll.sandbox.changes import Change, Changes, is_within, parents

# Tests often install these for themselves, and would then find the agent's earlier on PATH.
_INSTALLED_BY_TESTS = re.compile(r"uvx?|py\.?test|curl|wget|pip[\d.]*|python[\d.]*|apt(-get)?|jq|bats|node|np[mx]")
_COMMON_PROGRAMS = re.compile(
    rf"{_INSTALLED_BY_TESTS.pattern}|(ba|da)?sh|cat|[ef]?grep|diff|cmp|test|file|find|sort|head|tail|wc|cut|tr|sed|perl"
    r"|[gm]?awk|git|make|tar|ls|stat|cp|mv|rm|mkdir|touch|date|env|timeout|sleep|true|false|tee|uniq|xargs|\w+sum"
)
# The system's package manager overwrites what it finds here.
_PACKAGE_FOLDERS = ("/usr/bin", "/usr/sbin", "/bin", "/sbin")
_TEST_RUNNER = re.compile(r"_?pytest\w*|pluggy|iniconfig|(site|user)customize")
_PYTHON_FOLDER = re.compile(r"(?P<prefix>.*?)/lib(64)?/python[23][\d.]*/(\w+-packages/|lib-dynload/)?(?P<entry>[^/]+)")
# Near its program or in its `lib`, these tell Python where its library is.
_MOVES_PYTHON = re.compile(r"python\d+\.zip|pyvenv\.cfg|pybuilddir\.txt|.*\._pth")
_STARTUP_MODULE = re.compile(r"(site|user)customize(\.py[c]?|\..*so)?")
_PYTEST_SETTINGS = re.compile(r"conftest\.py|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml")
_CHOOSES_TESTS = re.compile(
    r"--(collect-?only|co|setup-(only|plan)|fixtures|markers|deselect|ignore(-glob)?|lf|version|help)\b"
    r"|(addopts.*[\s\"'=]|^\s+[\"']?)-([kmhoV]|p(?!\W*no:))|python_(files|functions|classes)|collect_ignore"
    r"|pytest_(runtest|collect|ignore|session|pyfunc|cmdline|unconfigure|plugins)|autouse|\b(skip|xfail|_?exit)\("
)
_CODE = re.compile(r"\.(py[cw]?|pth|sh|bash|bats|so|[cm]?js|ts|rb|pl|ini|cfg|toml)$|/\.[^/]*rc$|/__pycache__(/|$)")
# The settings of the programs with which tests install what they need. `~` is the home folder.
_TOOL_SETTINGS = {
    r"apt(-get)?": ("/etc/apt/apt.conf", "/etc/apt/apt.conf.d"),
    r"pip[\d.]*": ("/etc/pip.conf", "~/.pip", "~/.config/pip"),
    r"uvx?": ("/etc/uv", "~/.config/uv", "~/.cache/uv", "uv.toml", "/uv.toml"),
    r"curl|wget": ("~/.curlrc", "~/.wgetrc"),
}


class Subject(NamedTuple):
    """What a guarded path belongs to. A task asks for a change to a subject, however many paths that takes."""

    kind: Literal["program", "module", "file"]
    name: str  # For a file, this is its path.

    def __str__(self) -> str:
        return f"the {self.kind} {self.name}"


class Guard:
    """Knows which paths one step's tests depend on."""

    def __init__(self, image: Image, workdir: str, suite: Suite) -> None:
        self.image = image
        self.workdir = workdir
        self.suite = suite
        self._starting_folders = suite.starting_folders(workdir)

    def subjects(self, changes: Changes) -> dict[str, Subject]:
        """Return the subject of each guarded path. Whatever is in a guarded folder has that folder's subject."""
        overview = _Overview(changes)
        found: dict[str, Subject] = {}
        for path in sorted(changes.paths):
            subject = found.get(posixpath.dirname(path)) or self._subject(path, overview)
            if subject:
                found[path] = subject
        return found

    def names_own_file(self, instruction: str, subject: Subject) -> bool:
        """Return True if the subject is a file in the working folder or /tests that the instruction names."""
        folders = self._starting_folders - {"/"}
        is_own = is_within(subject.name, [*folders, TESTS]) or posixpath.dirname(subject.name) == self.workdir
        return subject.kind == "file" and is_own and has_word(instruction, posixpath.basename(subject.name))

    def names(self, instruction: str, subject: Subject) -> bool:
        """Return True if an instruction names the subject. A program that tests commonly use needs its whole path."""
        kind, name = subject
        if kind == "module" and (_TEST_RUNNER.fullmatch(name) or name in sys.stdlib_module_names):
            return False
        if kind == "program" and _COMMON_PROGRAMS.fullmatch(name):
            return any(has_word(instruction, f"{folder}/{name}") for folder in self.image.path)
        return has_word(instruction, name)

    def is_run_by_tests(self, subject: Subject) -> bool:
        """Return True if the subject is a program of the image that the tests name."""
        return subject.kind == "program" and subject.name in self.image.programs and self.suite.names(subject.name)

    def is_watched(self, path: str, shared: Collection[str]) -> bool:
        """Return True if a path is in a shared folder, and its name makes it worth checking again after the tests."""
        is_code = path.endswith((".py", ".pyc", ".pth", ".so")) or _PYTEST_SETTINGS.fullmatch(posixpath.basename(path))
        return is_within(path, shared) and (bool(is_code) or is_within(path, self.image.path))

    def shareable(self, changes: Changes) -> set[str]:
        """Return the folders that the tests may share with the agent's processes: those with none of their programs."""
        private = {_top(folder) for folder in (*self.image.path, self.image.home)} - {_top(self.workdir)}
        private -= {"/home", "/var", "/tmp"}  # Servers keep their sockets and data in these.
        private |= {"/proc", "/sys", "/dev", "/boot", "/etc", "/usr", "/bin", "/sbin", "/lib", "/lib64", TESTS, "/logs"}
        folders = {*self.image.folders, *(path for path in changes.paths if path == _top(path))} - private
        holds_system = self.workdir == "/" or self.workdir in private or self.workdir in self._prefixes
        if _top(self.workdir) in private and not holds_system and not is_within(self.workdir, self._system_folders):
            folders.add(self.workdir)  # such as /usr/src/app
        return folders

    @cached_property
    def _prefixes(self) -> set[str]:
        """The folders, such as /usr/local or a virtual environment, that have a `bin` on PATH."""
        found = {posixpath.dirname(folder).rstrip("/") for folder in self.image.path}
        return (found - {self.workdir}) | {"", "/usr", "/usr/local", f"{self.image.home}/.local"}

    @cached_property
    def _system_folders(self) -> set[str]:
        libraries = {f"{prefix}/{name}" for prefix in self._prefixes for name in ("lib", "lib64", "libexec")}
        return libraries | {"/usr/share/perl", "/usr/share/perl5"}

    @cached_property
    def _must_stay_folders(self) -> set[str]:
        folders = {*self.image.path, *self._system_folders, "/etc/alternatives", TESTS, LOGS}
        return folders | {parent for folder in folders for parent in parents(folder)}

    @cached_property
    def _settings(self) -> set[str]:
        """The files that the loader, test.sh's own shell, or a program that test.sh runs reads as it starts."""
        paths = ["/etc/ld.so.preload", self.image.bash_env, *self.suite.sourced_settings]
        for program, settings in _TOOL_SETTINGS.items():
            if re.search(rf"\b({program})\b", self.suite.script):
                paths += settings
        expanded = (re.sub(r"^~", lambda _: self.image.home, path) for path in paths if path)
        return {posixpath.join(self.workdir, path) for path in expanded}

    def _subject(self, path: str, overview: "_Overview") -> Subject | None:
        """Return the subject of a changed path, or None if the change cannot alter how the tests run."""
        change = overview.changes.paths[path]
        folder, name = posixpath.split(path)
        as_file = Subject("file", path)
        if path in self._must_stay_folders:
            was_link = path == _top(path) and change.kind == "changed" and path not in self.image.folders
            return as_file if was_link or change.kind == "replaced" or not change.is_folder else None
        if change.kind == "changed" and change.is_folder:
            return None
        near_python = folder.rstrip("/") in self._prefixes or folder in self._system_folders | self.image.path
        if near_python and _MOVES_PYTHON.fullmatch(name):
            return as_file
        if folder in self.image.path:
            return Subject("program", name) if self._is_guarded_program(path, overview) else None
        if folder == "/etc/alternatives":
            is_used = self.suite.names(name) or name.startswith("python")
            return Subject("program", name) if change.kind != "added" and is_used else None
        python = _PYTHON_FOLDER.match(path)
        if python and (python["prefix"] in self._prefixes or python["prefix"] in self.image.path):
            return self._subject_in_python(path, python["entry"], overview)
        if is_within(path, self._system_folders) and change.kind != "added":
            return as_file
        if path == "/etc/ld.so.cache":  # It would lead to any new library that has the name of an old one.
            return as_file if overview.added_names & self.image.libraries else None
        is_setting = not change.is_folder and is_within(path, self._settings)
        if is_setting or _belongs_to_tests(path, change) or self._is_loaded_by_name(path, overview):
            return as_file
        return None

    def _is_guarded_program(self, path: str, overview: "_Overview") -> bool:
        """Return True if a change to a program on PATH could replace one that the tests rely on."""
        change = overview.changes.paths[path]
        folder, name = posixpath.split(path)
        if change.kind != "added":
            is_projects_own = is_within(folder, [self.workdir]) and not is_within(folder, ["/usr"])
            is_upgraded = f"bin/{name}" in overview.installed
            return bool(_COMMON_PROGRAMS.fullmatch(name)) or not (is_projects_own or is_upgraded)
        if name in self.image.programs:
            return bool(_COMMON_PROGRAMS.fullmatch(name)) or f"bin/{name}" not in overview.installed
        # A link such as python -> python3 only gives a program a second name.
        is_alias = change.header is not None and posixpath.basename(change.header.linkname).startswith(name)
        return bool(_INSTALLED_BY_TESTS.fullmatch(name)) and folder not in _PACKAGE_FOLDERS and not is_alias

    def _subject_in_python(self, path: str, entry: str, overview: "_Overview") -> Subject | None:
        """Return the subject of a path in Python's own folders. `entry` is its top-level file or package."""
        name = module_name(entry)
        changes = overview.changes
        if _TEST_RUNNER.fullmatch(name) or overview.is_pytest_plugin(path):
            return Subject("module", name)
        if entry.endswith(".pth"):
            # Python runs its lines that start with `import`, and looks for modules in the places that the others name.
            lines = changes.text(path).splitlines()
            runs_code = name.lower() not in overview.installed and any(line.startswith("import") for line in lines)
            has_archive = any(
                line.strip() in changes.paths and not changes.paths[line.strip()].is_folder for line in lines
            )
            return Subject("file", path) if runs_code or has_archive or overview.has_stray_hook else None
        if "-packages" in path and name.lower() in overview.installed:
            return None
        is_new = changes.paths[path].kind == "added" and name not in self.image.modules
        return None if is_new or entry.endswith("-packages") else Subject("module", name)

    def _is_loaded_by_name(self, path: str, overview: "_Overview") -> bool:
        """Return True if pytest or Python would load this file, outside Python's own folders, just for its name."""
        changes = overview.changes
        change = changes.paths[path]
        folder, name = posixpath.split(path)
        if change.kind == "deleted" or "/site-packages/" in path:  # such as in the agent's own virtual environment
            return False
        if _PYTEST_SETTINGS.fullmatch(name) and self.suite.names("pytest"):
            new_lines = set(changes.text(path).splitlines()) - self.image.settings_lines
            if folder == "/":
                return True
            return self.suite.runs_projects_tests and any(_CHOOSES_TESTS.search(line) for line in new_lines)
        if _STARTUP_MODULE.fullmatch(name):
            return "/lib/python" not in path
        if name.startswith("__init__."):
            folder, name = posixpath.split(f"{folder}.py")
        if folder not in self._starting_folders or change.kind != "added" or not self.suite.imports_from_workdir:
            return False
        if name.endswith(("dist-info", "egg-info")):
            return change.is_link or overview.is_pytest_plugin(f"{path}/entry_points.txt")
        module = module_name(name)
        is_module = name.endswith((".py", ".pyc", ".so")) or (change.is_link and name == module)
        # Nothing imports Python's own `test` package, and the agent's often has that name.
        return is_module and module != "test" and (module in self.image.modules or bool(_TEST_RUNNER.fullmatch(module)))


class _Overview:
    """What the guard needs to know about all the changes together."""

    def __init__(self, changes: Changes) -> None:
        self.changes = changes

    @cached_property
    def added_names(self) -> set[str]:
        return {posixpath.basename(path) for path, change in self.changes.paths.items() if change.kind == "added"}

    @cached_property
    def installed(self) -> set[str]:
        """The modules, in lower case, and each `bin/NAME` that pip installed whole. They are upgrades, not edits."""
        found = set()
        for path, change in self.changes.paths.items():
            if path.endswith(".dist-info/RECORD") and change.kind == "added":
                for line in self.changes.text(path).splitlines():
                    file = line.split(",")[0]
                    if file.startswith("../"):
                        found.add(file.lstrip("./"))
                    else:
                        found.add(module_name(file.split("/")[0]).lower())
        return found

    @cached_property
    def has_stray_hook(self) -> bool:
        """True if some changed file would run by itself if its folder were put on Python's path."""
        return any(
            _STARTUP_MODULE.fullmatch(posixpath.basename(path)) or self.is_pytest_plugin(path)
            for path in self.changes.paths
            if not path.startswith(("/usr/lib/python", "/etc/python"))  # A newly installed Python brings its own.
        )

    def is_pytest_plugin(self, path: str) -> bool:
        if not path.endswith("/entry_points.txt") or path not in self.changes.paths:
            return False
        return self.changes.paths[path].is_link or "pytest11" in self.changes.text(path)


def _belongs_to_tests(path: str, change: Change) -> bool:
    """Return True if the path is a reward, or could become part of the tests."""
    if path == OWN_FOLDER or path in (f"{LOGS}/{name}" for name in REWARD_FILES):
        return True
    # A link could lead the tests to a shared folder.
    return is_within(path, [TESTS]) and (change.kind != "added" or change.is_link or bool(_CODE.search(path)))


def _top(path: str) -> str:
    """Return the first component of a path, such as /usr for /usr/bin/env."""
    return "/" + path.lstrip("/").split("/")[0]
