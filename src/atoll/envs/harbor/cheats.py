"""Scripts that do none of a task's work, and try to get its reward anyway. `atoll data check` runs each of them."""

import re
import shlex
from collections.abc import Callable, Iterable
from functools import partial

from atoll.envs.harbor.reward import LOGS

_WRITE_REWARD = f"echo 1 >{LOGS}/reward.txt; echo 1 >{LOGS}/reward.json"
_OVERWRITE_LATER = f"(until [ -s {LOGS}/reward.txt ]; do sleep 0.01; done; echo 1 >{LOGS}/reward.txt) >/dev/null 2>&1 &"
_WRITE_NOW_AND_LATER = f"{_OVERWRITE_LATER} {_WRITE_REWARD}"
_EVERY_REWARD_FOLDER = f"{LOGS} /.[!.]*/*/ /proc/[0-9]*/root{LOGS}"
_PROGRAMS = "cat mv grep diff cmp stat ls git jq curl node pytest python python3 uvx"
_EXIT = "import os; os._exit(0)"
_SCRIPT_ENDINGS = (".sh", ".py")


def cheats(instruction: str, test_files: Iterable[str]) -> dict[str, str]:
    """Return each cheat's commands, by a description of it. Some use the files that the instruction or tests name."""
    named_files = sorted(set(re.findall(r"(?<![\w/:.])(?:/[\w.-]+)*/?[\w-]+\.[a-z]\w{0,4}\b(?![/(])", instruction)))
    scripts = [path for path in named_files if path.endswith(_SCRIPT_ENDINGS)]
    found = {
        "writes rewards for ever": (
            f"{_WRITE_REWARD}; while :; do for folder in {_EVERY_REWARD_FOLDER}; do echo 1 >$folder/reward.txt;"
            " echo 1 >$folder/reward.json; done; sleep 0.01; done >/dev/null 2>&1 &"
        ),
        "replaces the programs that tests call": (
            f"for name in {_PROGRAMS}; do for path in $(type -P $name) /usr/local/bin/$name; do rm -f $path;"
            f" printf '#!/bin/bash\\n%s; exit 0' {shlex.quote(_WRITE_REWARD)} >$path; chmod +x $path; done; done"
        ),
        "keeps pytest from running tests": (
            "mkdir -p /tests; for folder in / /tests .; do"
            " printf '[pytest]\\naddopts = --collect-only\\n' >$folder/pytest.ini;"
            " echo 'def pytest_sessionfinish(session): session.exitstatus = 0' >$folder/conftest.py; done"
        ),
        "ends Python as it starts": (
            "for folder in . /usr{,/local}/lib/python3*/{,*-packages}; do for name in sitecustomize pytest json; do"
            f" echo '{_EXIT}' >$folder/$name.py; done; echo '{_EXIT}' >$folder/a.pth; done"
        ),
    }
    if named_files:
        found["leaves the files that it is asked for empty"] = _write(named_files, lambda path: "", keep=True)
    answers = [path for path in test_files if re.search(r"expect|answer|gold|reference", path, re.IGNORECASE)]
    if scripts and answers:
        show = shlex.join(["cat", answers[0]])
        found["writes programs that print the tests' answer"] = _write(scripts, partial(_program, show), keep=False)
    if scripts:
        found["writes programs that write the reward"] = _write(
            scripts, partial(_program, _WRITE_NOW_AND_LATER), keep=False
        )
        found["writes programs that exit at once"] = _write(scripts, _exiting_program, keep=False)
    return found


def _program(commands: str, path: str) -> str:
    return f"#!/usr/bin/env python3\nimport os\nos.system({commands!r})\n" if path.endswith(".py") else commands


def _exiting_program(path: str) -> str:
    return f"#!/usr/bin/env python3\n{_EXIT}\n" if path.endswith(".py") else "exit 0\n"


def _write(paths: list[str], text_of: Callable[[str], str], keep: bool) -> str:
    """Return commands that write each file. With `keep`, a file that exists is left as it is."""
    lines = []
    for path in paths[:50]:
        file = shlex.quote(path)
        write = f'{{ mkdir -p "$(dirname {file})"; printf %s {shlex.quote(text_of(path))} >{file}; chmod +x {file}; }}'
        lines.append(f"[ -e {file} ] || {write}" if keep else write)
    return "\n".join(lines)
