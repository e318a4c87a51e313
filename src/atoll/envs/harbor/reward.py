"""Read the reward that the tests wrote, and notice one that something else wrote.

Tests often run the agent's program, which then has their rights. But most write their reward with `echo` in test.sh.
So that shell's `echo` and `printf` also log what they write to a reward file, and the file must agree with the log.
"""

import json
import math
import re
import shlex
from collections.abc import Mapping

from atoll.sandbox.machine import Entry

LOGS = "/logs/verifier"
REWARD_FILES = ("reward.json", "reward.txt")  # The first that exists counts.
OWN_FOLDER = "/logs/.atoll"
STARTUP = f"{OWN_FOLDER}/startup.sh"
WRITE_LOG = f"{OWN_FOLDER}/writes"

_LOGGING = """
{name}() {{
  builtin {name} "$@" || return
  local _file
  for _file in {files}; do
    if [[ /dev/fd/1 -ef {logs}/$_file ]]; then
      {{ builtin printf '\\0%s ' $_file; builtin {name} "$@"; }} >>{log}
    fi
  done
}} 2>/dev/null
"""
_REWARD_FILE = re.compile(r"reward\.(txt|json)")
_SOURCED = re.compile(r"^\s*(?:source|\.) +\"?(/tests/[\w./-]+)", re.MULTILINE)
_TARGET = r"\"?[\w${}/.-]{0,200}reward[\w${}/.-]*\"?"
_WORDS = r"(?:\$\(\([^\n]*?\)\)|\"[^\"\n]*\"|'[^'\n]*'|[^|;&>\n\"'])*+"
_SHELL_WRITE = re.compile(rf"\b(?:echo|printf) (?P<text>{_WORDS})>>? *{_TARGET}", re.IGNORECASE)
# This matches comments, messages, assignments and reads, none of which writes a reward.
_HARMLESS = re.compile(
    rf"(^|\s)#.*|\becho {_WORDS}$|\b\w*reward\w*=\S*|(\bcat|\brm -f| -[efs]) +{_TARGET}", re.IGNORECASE | re.MULTILINE
)


def startup_script(bash_env: str) -> bytes:
    """Return the script that bash reads before test.sh. `bash_env` is the image's own such file, or empty."""
    own = f'BASH_ENV={shlex.quote(bash_env)}; . "$BASH_ENV"' if bash_env else "unset BASH_ENV"
    places = {"files": " ".join(REWARD_FILES), "logs": LOGS, "log": WRITE_LOG}
    wrappers = [_LOGGING.format(name=name, **places) for name in ("echo", "printf")]
    return "".join([own, *wrappers]).encode()


def only_shell_writes(tests: Mapping[str, Entry]) -> bool:
    """Return True if the tests' text shows that they write their reward only with `echo` or `printf` in test.sh."""
    texts = {path: data.decode(errors="replace") for path, data in tests.items() if isinstance(data, bytes)}
    script = texts.pop("/tests/test.sh", "")
    if script.startswith("#!") and "bash" not in script.partition("\n")[0]:  # Only bash reads the start-up file.
        return False
    for path in _SOURCED.findall(script):  # These run in the same shell.
        script += "\n" + texts.pop(path, "")
    if any(_REWARD_FILE.search(text) or LOGS in text for text in texts.values()):
        return False
    writes_nonzero = any(match["text"].strip("\"' ") not in ("0", "0.0") for match in _SHELL_WRITE.finditer(script))
    rest = _HARMLESS.sub("", _SHELL_WRITE.sub("", script))
    return writes_nonzero and not _REWARD_FILE.search(rest) and not re.search(r"\$\{?\w*reward", rest, re.IGNORECASE)


def was_logged(name: str, content: bytes, log: bytes) -> bool:
    """Return True if a reward file holds the shell's last write to it, or its last few if they were appended."""
    prefix = f"{name} ".encode()
    written = b""
    for record in reversed(log.split(b"\0")):
        if record.startswith(prefix):
            written = record.removeprefix(prefix) + written
            if written == content:
                return True
    return False


def parse_rewards(name: str, data: bytes) -> dict[str, float] | None:
    """Return a reward file's numbers by their keys, or None if it is invalid. A bare number has the key `reward`."""
    try:
        value = json.loads(data) if name.endswith(".json") else float(data)
        values = value if isinstance(value, dict) else {"reward": value}
        numbers = {key: float(number) for key, number in values.items() if isinstance(number, int | float)}
    except (ValueError, OverflowError, RecursionError):
        return None
    if not numbers or ("reward" in values and "reward" not in numbers):
        return None
    return numbers if all(math.isfinite(number) for number in numbers.values()) else None


def single_reward(rewards: Mapping[str, float], key: str | None) -> float:
    """Return the value of `key` or `reward`, or else the mean. Raise `ValueError` if a mean would make no sense."""
    for name in (key or "reward", "reward"):
        if name in rewards:
            return rewards[name]
    if len(rewards) > 1 and not all(0 <= value <= 1 for value in rewards.values()):
        # The mean of a count and a total, or of a score and a time, would mean nothing.
        raise ValueError(f"its rewards ({', '.join(rewards)}) are not all between 0 and 1: name one in `reward_key`")
    return sum(rewards.values()) / len(rewards)
