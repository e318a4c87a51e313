"""Decide which of the agent's changes would alter how the tests run, and not just what they find.

Each such path is given a subject: the program, the Python module or the file that it belongs to. The tests are run
without these changes, unless the task asks for a change to that subject.

New programs, packages and libraries are not guarded, since the agent's own work may need them. They are guarded only
where they would take the place of something that the tests use.
"""

import posixpath
import re
import sys
from collections.abc import Collection, Mapping
from functools import cached_property

from atoll.envs.harbor.image import Image, module_name
from atoll.envs.harbor.reward import LOGS, OWN_FOLDER, REWARD_FILES
from atoll.sandbox.changes import Change, Changes, is_within, parents
from atoll.sandbox.machine import Entry

TESTS = "/tests"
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
_PYTEST_SETTINGS = re.compile(r"conftest\.py|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml")
_STOPS_TESTS = re.compile(
    r"--(collect-?only|co|setup-(only|plan)|fixtures|markers|deselect)\b|addopts.*(\s-[phV]\b|--(help|version)\b)"
    r"|pytest_(runtest|collect|session|pyfunc|cmdline|unconfigure|plugins)|\b(skip|xfail|_?exit)\("
)
_CODE = re.compile(r"\.(py[cw]?|pth|sh|bash|bats|so|[cm]?js|ts|rb|pl|ini|cfg|toml)$|/\.[^/]*rc$|/__pycache__(/|$)")
# These put the working folder first on Python's path.
_PYTHON_IN_WORKDIR = re.compile(r"python[\d.]*[\"', ]+(-\w+ +)*(-[mc]\b|- |<)|\| *python[\d.]* *$", re.MULTILINE)
_HOME = r"~|\$HOME|\$\{HOME\}"
_SOURCED = re.compile(rf"(?:\bsource|^\s*\.|[;&] *\.) +\"?((?:{_HOME}|/root|/etc)/[\w./-]+)", re.MULTILINE)
# The settings of the programs with which tests install what they need. `~` is the home folder.
_TOOL_SETTINGS = {
    r"apt(-get)?": ("/etc/apt/apt.conf", "/etc/apt/apt.conf.d"),
    r"pip[\d.]*": ("/etc/pip.conf", "~/.pip", "~/.config/pip"),
    r"uvx?": ("/etc/uv", "~/.config/uv", "~/.cache/uv", "uv.toml", "/uv.toml"),
    r"curl|wget": ("~/.curlrc", "~/.wgetrc"),
}


class Guard:
    def __init__(self, image: Image, workdir: str, tests: Mapping[str, Entry]) -> None:
        self.image, self.workdir = image, workdir
        texts = {
            path: data[: 2**20].decode(errors="replace") for path, data in tests.items() if isinstance(data, bytes)
        }
        self.script = texts.get(f"{TESTS}/test.sh", "")
        self._text = "\n".join(texts.values())

    def subjects(self, changes: Changes) -> dict[str, str]:
        """The subject of each guarded path. Whatever is in a guarded folder has that folder's subject."""
        installed, found = _installed_by_pip(changes), dict[str, str]()
        for path in sorted(changes.paths):
            subject = found.get(posixpath.dirname(path)) or self._subject(path, changes, installed)
            if subject:
                found[path] = subject
        return found

    def is_named(self, subject: str, instruction: str, is_only_guide: bool) -> bool:
        """Whether an instruction asks for a change to a subject, as far as its words show.

        Where a solution shows what the task needs, the instruction only adds files of the agent's own. Where it
        `is_only_guide`, it may name a program or a module too; one that tests commonly run, only by its path.
        """
        kind, _, name = subject.partition(" ")
        if kind == "file":
            is_own = posixpath.dirname(name) in self._starting_folders or is_within(name, [TESTS])
            if is_own and _has_word(instruction, posixpath.basename(name)):
                return True
            return is_only_guide and _has_word(instruction, name)
        if not is_only_guide:
            return False
        if kind == "module":
            is_common = _TEST_RUNNER.fullmatch(name) or name in sys.stdlib_module_names
            return _has_word(instruction, name) and not is_common
        if any(_has_word(instruction, f"{folder}/{name}") for folder in self.image.path):
            return True
        return _has_word(instruction, name) and not _COMMON_PROGRAMS.fullmatch(name)

    def runs(self, subject: str) -> bool:
        """Whether the subject is a program of the image that the tests name."""
        kind, _, name = subject.partition(" ")
        return kind == "program" and name in self.image.programs and _has_word(self._text, name)

    def is_watched(self, path: str, shared: Collection[str]) -> bool:
        """Whether a path in a shared folder is worth a second look after the tests, by its name alone."""
        is_code = path.endswith((".py", ".pyc", ".pth", ".so")) or _PYTEST_SETTINGS.fullmatch(posixpath.basename(path))
        return is_within(path, shared) and (bool(is_code) or is_within(path, self.image.path))

    @cached_property
    def private_folders(self) -> set[str]:
        """The folders under the root that the tests never share with the agent's processes."""
        holding_programs = {_top(folder) for folder in (*self.image.path, self.image.home)} - {_top(self.workdir)}
        # Servers keep their sockets and data in these.
        holding_programs -= {"/home", "/var", "/tmp"}
        system = {"/proc", "/sys", "/dev", "/boot", "/etc", "/usr", "/bin", "/sbin", "/lib", "/lib64"}
        return holding_programs | system | {TESTS, _top(LOGS)}

    @cached_property
    def _prefixes(self) -> set[str]:
        """The folders, such as /usr/local or a virtual environment, that have a `bin` on PATH."""
        found = {posixpath.dirname(folder).rstrip("/") for folder in self.image.path}
        return (found - {self.workdir}) | {"", "/usr", f"{self.image.home}/.local"}

    @cached_property
    def _system_folders(self) -> set[str]:
        libraries = {f"{prefix}/{name}" for prefix in self._prefixes for name in ("lib", "lib64", "libexec")}
        return libraries | {"/etc/alternatives", "/usr/share/perl", "/usr/share/perl5"}

    @cached_property
    def _must_stay_folders(self) -> set[str]:
        folders = {*self.image.path, *self._system_folders, TESTS, LOGS}
        return folders | {parent for folder in folders for parent in parents(folder)}

    @cached_property
    def _starting_folders(self) -> set[str]:
        """Where the tests may start a program."""
        entered = re.findall(r"\bcd +[\"']?([\w./-]+)", self.script)
        return {posixpath.normpath(posixpath.join(self.workdir, folder)) for folder in (".", *entered)}

    def _subject(self, path: str, changes: Changes, installed: set[str]) -> str | None:
        change = changes.paths[path]
        if path in self._must_stay_folders:
            was_link = path == _top(path) and change.kind == "changed" and path not in self.image.folders
            return f"file {path}" if was_link or change.kind == "replaced" or not change.is_folder else None
        if posixpath.dirname(path) in self.image.path:
            return self._program(path, change)
        python = _PYTHON_FOLDER.match(path)
        if python and python["prefix"] in self._prefixes:
            return self._module(path, python["entry"], changes, installed)
        if is_within(path, self._system_folders) and change.kind != "added":
            return None if change.kind == "changed" and change.is_folder else f"file {path}"
        if self._configures_tests(path, changes) or self._configures_tools(path, changes):
            return f"file {path}"
        return None

    def _program(self, path: str, change: Change) -> str | None:
        folder, name = posixpath.split(path)
        if change.kind != "added" or name in self.image.programs:
            return f"program {name}"
        # A link such as python -> python3 only gives a program a second name.
        is_alias = change.header is not None and posixpath.basename(change.header.linkname).startswith(name)
        if _INSTALLED_BY_TESTS.fullmatch(name) and folder not in _PACKAGE_FOLDERS and not is_alias:
            return f"program {name}"
        return None

    def _module(self, path: str, entry: str, changes: Changes, installed: set[str]) -> str | None:
        change, name = changes.paths[path], module_name(entry)
        if change.kind == "changed" and change.is_folder:
            return None
        if _TEST_RUNNER.fullmatch(name):
            return f"module {name}"
        if path.endswith("/entry_points.txt") and "pytest11" in changes.text(path):  # pytest loads these plugins
            return f"module {name}"
        is_standard = "-packages" not in path
        if name.lower() in installed and not is_standard:
            return None
        if entry.endswith(".pth") and re.search(r"^import\b", changes.text(path), re.MULTILINE):  # run at the start
            return f"file {path}"
        is_new = change.kind == "added" and name not in self.image.modules
        return None if is_new or entry.endswith("-packages") else f"module {name}"

    def _configures_tests(self, path: str, changes: Changes) -> bool:
        """Whether pytest or Python would load this file by its name alone, or it is the reward or the tests' code."""
        change, (folder, name) = changes.paths[path], posixpath.split(path)
        if change.kind == "changed" and change.is_folder:
            return False
        if folder == LOGS:
            return name in REWARD_FILES
        if path == OWN_FOLDER:
            return True
        if is_within(path, [TESTS]):
            is_link = change.header is not None and change.header.issym()  # it could lead the tests to a shared folder
            return change.kind != "added" or is_link or bool(_CODE.search(path))
        if "-packages/" in path or change.kind == "deleted":  # such as in the agent's own virtual environment
            return False
        if _PYTEST_SETTINGS.fullmatch(name):
            return folder == "/" or bool(_STOPS_TESTS.search(changes.text(path)))
        if re.fullmatch(r"(site|user)customize(\.pyc?)?", name):
            return "/lib/python" not in path
        if name == "__init__.py":
            folder, name = posixpath.split(f"{folder}.py")
        if folder not in self._starting_folders or change.kind != "added" or not self._imports_from_workdir:
            return False
        if name.endswith(("dist-info", "egg-info")):
            return f"{path}/entry_points.txt" in changes.paths and "pytest11" in changes.text(
                f"{path}/entry_points.txt"
            )
        is_module = name.endswith((".py", ".pyc", ".so"))
        module = module_name(name)
        # Nothing imports Python's own `test` package, and the agent's often has that name.
        return is_module and module != "test" and (module in self.image.modules or bool(_TEST_RUNNER.fullmatch(module)))

    @cached_property
    def _imports_from_workdir(self) -> bool:
        return bool(_PYTHON_IN_WORKDIR.search(self._text))

    def _configures_tools(self, path: str, changes: Changes) -> bool:
        """Whether this file steers the loader, or a program with which tests install what they need."""
        if changes.paths[path].is_folder:
            return False
        if path == "/etc/ld.so.cache":  # it would lead to any new library that has the name of an old one
            added = (each for each, other in changes.paths.items() if other.kind == "added")
            return any(posixpath.basename(each) in self.image.libraries for each in added)
        return is_within(path, self._settings)

    @cached_property
    def _settings(self) -> set[str]:
        """What the loader, test.sh's own shell, or a program that test.sh runs would read as it starts."""
        paths = ["/etc/ld.so.preload", self.image.bash_env, *_SOURCED.findall(self.script)]
        for program, settings in _TOOL_SETTINGS.items():
            paths += settings if re.search(rf"\b({program})\b", self.script) else ()
        expanded = (re.sub(rf"^({_HOME})", lambda _: self.image.home, path) for path in filter(None, paths))
        return {posixpath.join(self.workdir, path) for path in expanded}


def _installed_by_pip(changes: Changes) -> set[str]:
    """The modules, in lower case, of the distributions that were installed whole. An upgrade is not an edit."""
    modules = set()
    for path, change in changes.paths.items():
        if path.endswith(".dist-info/RECORD") and change.kind == "added":
            modules |= {module_name(re.split("[/,]", line)[0]).lower() for line in changes.text(path).splitlines()}
    return modules


def _top(path: str) -> str:
    return "/" + path.lstrip("/").split("/")[0]


def _has_word(text: str, word: str) -> bool:
    return bool(re.search(rf"(?<![\w.-]){re.escape(word)}(?![\w-]|\.\w)", text))
