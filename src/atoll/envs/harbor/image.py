"""List what a task's image holds before the agent acts, as the verifier's user sees it."""

import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass

from atoll.core.errors import EpisodeFailure
from atoll.envs.harbor.task import Step
from atoll.sandbox.machine import Machine

# This script prints lines of the form `KIND VALUE`. It needs only bash.
_SURVEY = r"""shopt -s nullglob
say() { local kind=$1; shift; printf "$kind %s\n" "$@"; }
names() { local kind=$1; shift; say "$kind" "${@##*/}"; }
say home "$HOME"; say uid "$UID"; say group "${GROUPS[@]}"; say startup "$BASH_ENV"
IFS=: read -ra folders <<<"$PATH"
for folder in "${folders[@]}" $SURVEY_ALSO; do
  [[ $folder == /* ]] || continue
  say path "$folder" "$(cd -P "$folder" && pwd)"
  names program "$folder"/*
  names module "$folder"/../lib{,64}/python[23]*/{,*-packages/,lib-dynload/}*
done 2>/dev/null
names library {,/usr,/usr/local}/lib{,64}/{,*-linux-*/}lib*.so*
for file in {pyproject.toml,setup.cfg,tox.ini,pytest.ini,{,test/,tests/}conftest.py}; do
  [[ -f $file ]] && mapfile -t lines <"$file" && say setting "${lines[@]}"
done 2>/dev/null
for folder in /*/; do [[ -L ${folder%/} ]] || say folder "${folder%/}"; done"""


@dataclass(frozen=True)
class Image:
    home: str
    uid: int
    groups: list[int]
    bash_env: str  # the file that bash reads before a script, if the image names one
    path: frozenset[str]  # the folders on PATH or added to it by test.sh, also with their links followed
    programs: frozenset[str]  # the names of the files in those folders
    modules: frozenset[str]  # the top-level modules of each Python on PATH
    libraries: frozenset[str]  # the file names of the shared libraries
    settings_lines: frozenset[str]  # the lines of those files in the working folder that may hold pytest's settings
    folders: frozenset[str]  # the folders directly under the root, without links


async def survey(machine: Machine, step: Step) -> Image:
    script = _SURVEY.replace("$SURVEY_ALSO", " ".join(_added_to_path(step)))
    result = await machine.execute(script, user=step.verifier.user, env=step.verifier.env, output_limit=2**22)
    found: dict[str, list[str]] = defaultdict(list)
    for line in result.output.split("\n"):
        kind, _, value = line.partition(" ")
        if value:
            found[kind].append(value)
    if not found["uid"]:
        raise EpisodeFailure("grader", f"bash does not run as the verifier's user: {result.output.strip()[-500:]}")
    return Image(
        home="".join(found["home"]).rstrip("/"),
        uid=int(found["uid"][0]),
        groups=[int(group) for group in found["group"]],
        bash_env="".join(found["startup"]),
        path=frozenset(map(posixpath.normpath, found["path"])),
        programs=frozenset(found["program"]),
        modules=frozenset(map(module_name, found["module"])),
        libraries=frozenset(found["library"]),
        settings_lines=frozenset(found["setting"]),
        folders=frozenset(found["folder"]),
    )


def _added_to_path(step: Step) -> list[str]:
    """Return shell patterns for the other folders from which test.sh takes programs, such as a virtual environment.

    One that the instruction names is the agent's to work on. A pattern matches nothing if the image lacks the folder.
    """
    script = step.script()
    prefixes = re.findall(r"(?<![\w}~/.$-])(/[\w./-]+?)/bin(?::|/(?:activate|python|pytest))", script)
    patterns = [f"{prefix}/bi[n]" for prefix in prefixes if prefix not in step.instruction]
    for name in re.findall(r"conda (?:activate|run -n) +([\w.-]+)", script):
        if name not in step.instruction:
            patterns.append(f"{{/opt,~}}/*/envs/{name}/bin")
    if ".local/bin" in script:
        patterns.append("~/.local/bin")
    return patterns


def module_name(file_name: str) -> str:
    """Return the module of an entry on Python's path: `json.py`, `json` and `json-1.0.dist-info` all give `json`."""
    return file_name.replace("-", ".").split(".")[0]
