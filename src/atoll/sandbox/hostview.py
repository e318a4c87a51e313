"""A bubblewrap sandbox as the host sees it, through /proc of its process 1."""

import os
import re
import shutil
from contextlib import suppress

from atoll.sandbox.jail import DISKS
from atoll.sandbox.limits import Limits

MAX_FILES = 100_000
_QUICK_TO_WIPE = 200  # files; with more, a new sandbox is cheaper


def over_limits(pid: int, limits: Limits) -> bool:
    """Resource limits hold for each process. This watches the memory of all together, and the number of files."""
    kilobytes = 0
    with suppress(OSError):
        processes = _processes(pid)
        for name in processes:
            with suppress(OSError):
                status = _read(f"/proc/{pid}/root/proc/{name}/status")
                kilobytes += sum(map(int, re.findall(rb"\nRss(?:Anon|Shmem):\s*(\d+)", status)))
        return bool(processes) and (kilobytes > limits.memory_mb << 10 or _files(pid) > MAX_FILES)
    return False


def frozen(pid: int) -> bool:
    """Whether process 1 is stopped, which only a signal from outside can do."""
    with suppress(OSError):
        return b"\nState:\tT" in _read(f"/proc/{pid}/status")
    return False


def wipe(pid: int) -> bool:
    """Remove every file, if that is quick and no process is left that could swap one for a link meanwhile."""
    with suppress(OSError):
        if _processes(pid) or _files(pid) > _QUICK_TO_WIPE:
            return False
        for disk in DISKS:
            for entry in list(os.scandir(f"/proc/{pid}/root{disk}")):
                (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
        return True
    return False


def state(pid: int) -> object:
    """What else a command could change that the next episode would feel. None if it cannot be read."""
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


def _files(pid: int) -> int:
    return sum(disk.f_files - disk.f_ffree for disk in (os.statvfs(f"/proc/{pid}/root{path}") for path in DISKS))


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(1 << 14)
