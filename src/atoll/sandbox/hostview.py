"""Inspect and clean a bubblewrap sandbox from the host. `pid` is always the host's id for the sandbox's process 1."""

import os
import re
import shutil
from contextlib import suppress

from atoll.sandbox.jail import DISKS
from atoll.sandbox.limits import Limits

MAX_FILES = 100_000
_MAX_FILES_TO_WIPE = 200  # with more files, starting a new sandbox is cheaper


def over_limits(pid: int, limits: Limits) -> bool:
    """Check the memory of all processes together, and the number of files. The kernel only limits each process."""
    kilobytes = 0
    with suppress(OSError):
        processes = _processes(pid)
        for name in processes:
            with suppress(OSError):
                status = _read(f"/proc/{pid}/root/proc/{name}/status")
                kilobytes += sum(map(int, re.findall(rb"\nRss(?:Anon|Shmem):\s*(\d+)", status)))
        return bool(processes) and (kilobytes > limits.memory_mb << 10 or _file_count(pid) > MAX_FILES)
    return False


def frozen(pid: int) -> bool:
    """Return whether process 1 is stopped, which only a signal from outside can do."""
    with suppress(OSError):
        return b"\nState:\tT" in _read(f"/proc/{pid}/status")
    return False


def wipe(pid: int) -> bool:
    """Remove every file, and return True. Do so only if it is quick, and no process could swap in a link meanwhile."""
    with suppress(OSError):
        if _processes(pid) or _file_count(pid) > _MAX_FILES_TO_WIPE:
            return False
        for disk in DISKS:
            for entry in list(os.scandir(f"/proc/{pid}/root{disk}")):
                if entry.is_dir(follow_symlinks=False):
                    shutil.rmtree(entry.path)
                else:
                    os.unlink(entry.path)
        return True
    return False


def state(pid: int) -> object:
    """Return what else, besides files, a command could change for the next episode, or None if it cannot be read."""
    with suppress(OSError):
        disks = [f"/proc/{pid}/root{disk}" for disk in DISKS]
        return (
            [(os.stat(disk).st_mode, os.listxattr(disk)) for disk in disks],
            [os.stat(f"/proc/{pid}/root{path}").st_mode for path in ("/dev/pts", "/dev/pts/ptmx")],
            _read(f"/proc/{pid}/limits"),
            re.findall(rb"\btw \d+", _read(f"/proc/{pid}/net/sockstat")),  # ports that are not free yet
            os.getpriority(os.PRIO_PROCESS, pid),
            os.sched_getaffinity(pid),
            os.sched_getscheduler(pid),
        )
    return None


def _processes(pid: int) -> list[str]:
    return [name for name in os.listdir(f"/proc/{pid}/root/proc") if name.isdigit() and name != "1"]


def _file_count(pid: int) -> int:
    disks = [os.statvfs(f"/proc/{pid}/root{path}") for path in DISKS]
    return sum(disk.f_files - disk.f_ffree for disk in disks)


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(1 << 14)
