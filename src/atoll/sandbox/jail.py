"""Build the bwrap command line, which decides what a sandboxed process can see and do."""

import errno
import os
import platform
import re
import shutil
import signal
import struct
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from atoll.sandbox.limits import ENV, WORKDIR, WRITABLE, Limits

# Not all of /usr: projects and their secrets live in /usr/src and /usr/local.
_SYSTEM = (
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib64", "libexec", "share", "include")),
    *("/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"),
)
DISKS = (*WRITABLE, "/dev/shm")
_ACCOUNTS = {"/etc/passwd": f"agent:x:1000:1000::{WORKDIR}:/bin/bash\n", "/etc/group": "agent:x:1000:\n"}

# System calls that reach into another process, read the user's keyring, or hold memory that no limit counts.
# Each has two numbers, and an architecture's entry says which is its own, and gives its AUDIT_ARCH code.
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_REFUSED = {
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "memfd_create": (319, 279),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "semget": (64, 190),
    "io_uring_setup": (425, 425),
}
# prlimit is refused for process 1 alone. A limit on its CPU time is the one way for a command to get it killed.
_PRLIMIT = (302, 261)


def launch(
    script: str, limits: Limits, mounts: Mapping[str, Path], control: int, output: int
) -> subprocess.Popen[bytes]:
    """Start bash on `script` as process 1 of a new sandbox. bwrap reports its pid, or its error, on `control`."""
    with ExitStack() as stack:
        passed_fds = [output]

        def pass_fd(fd: int) -> str:
            stack.callback(os.close, fd)
            passed_fds.append(fd)
            return str(fd)

        prefix, sources = _unprivileged(list(mounts.values()))
        prefix = [*_default_signals(), *prefix]
        arguments = [*prefix, _program("bwrap"), "--info-fd", pass_fd(os.dup(control)), *_layout(limits)]
        for path, text in _ACCOUNTS.items():
            arguments += ["--file", pass_fd(_pipe_with(text.encode())), path]
        for path, source in zip(mounts, sources, strict=True):
            arguments += ["--ro-bind", source, path]
        # A writable root would let a command replace /bin or the loader under the task's check.
        arguments += ["--remount-ro", "/", "--seccomp", pass_fd(_pipe_with(_seccomp())), "/bin/bash", "--norc", "-c"]
        # This is not a `core.processes.Child`: sandboxes start often, a guard would add a process to each, and
        # `--die-with-parent` already has the kernel do the guard's job.
        # It has no preexec_fn and no user=, since either would make Python fork this process, model and all.
        return subprocess.Popen(
            [*arguments, script, "bash"],
            stdin=control,
            stdout=control,
            stderr=control,
            pass_fds=passed_fds,
            env={name: value for name, value in ENV.items() if name != "LANG"},
            cwd="/",
            start_new_session=True,
        )


@cache
def process_limit() -> int:
    """Return the limit on a sandbox's processes and threads."""
    release = tuple(int(number) for number in re.findall(r"\d+", platform.release())[:2])
    if release >= (5, 14):
        return 256
    # Before Linux 5.14 the limit counts the user's threads outside the sandbox too.
    machine_threads = int(Path("/proc/loadavg").read_text().split()[3].split("/")[1])
    return 1024 + machine_threads


def _default_signals() -> list[str]:
    """Return a command prefix that restores the default handling of signals, if one is needed.

    A run that was started in the background ignores Ctrl-C, and every program in its sandboxes would too.
    """
    from_keys = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGHUP)
    if any(signal.getsignal(number) == signal.SIG_IGN for number in from_keys) and _env_resets_signals():
        return [_program("env"), "--default-signal"]
    return []


@cache
def _env_resets_signals() -> bool:
    """GNU's `env` has this option from version 8.31."""
    return subprocess.run([_program("env"), "--default-signal", "true"], capture_output=True).returncode == 0


def _unprivileged(sources: list[Path]) -> tuple[list[str], list[str]]:
    """Return a command prefix that gives up root, and the paths at which the mounts' `sources` are then found.

    Root is exempt from the process limit and owns the host's /dev/null, so root's sandboxes run as nobody.
    """
    if os.geteuid():
        return [], [str(source) for source in sources]
    prefix = [_program("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups"]
    staged = [f"/mnt/{index}" for index in range(len(sources))]
    if sources:  # they may lie in a folder that only root can enter
        binds = []
        for source, path in zip(sources, staged, strict=True):
            binds += ["--ro-bind", str(source), path]
        prefix = [_program("bwrap"), "--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", "/mnt", *binds, *prefix]
    return prefix, staged


@cache
def _layout(limits: Limits) -> list[str]:
    arguments = ["--unshare-all", "--unshare-user", "--disable-userns", "--die-with-parent", "--as-pid-1"]
    arguments += ["--uid", "1000", "--gid", "1000", "--hostname", "sandbox"]
    for path in _SYSTEM:
        if os.path.islink(path) and os.path.isdir(path):
            arguments += ["--symlink", os.readlink(path), path]
        elif os.path.exists(path):
            arguments += ["--ro-bind", path, path]
    # Hiding /proc/1 keeps commands out of the memory of the shell that will run the check.
    arguments += ["--proc", "/proc", "--tmpfs", "/proc/1", "--remount-ro", "/proc/1"]
    arguments += ["--dev", "/dev", "--remount-ro", "/dev"]
    for path in DISKS:
        arguments += ["--size", str(limits.memory_mb * 2**20 // 4), "--tmpfs", path]
    return arguments


@cache
def _seccomp() -> bytes:
    """Return a classic BPF program that answers ENOSYS to `_REFUSED`, and to every call of another architecture."""
    if platform.machine() not in _ARCHITECTURES:
        raise OSError(f"the {platform.machine()} architecture is not supported")
    column, architecture = _ARCHITECTURES[platform.machine()]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    numbers = [row[column] for row in _REFUSED.values()]
    # An instruction is (opcode, instructions to skip if true, instructions to skip if false, operand).
    program = [
        (load, 0, 0, 4),  # the architecture
        (if_equal, 0, len(numbers) + 6, architecture),
        (load, 0, 0, 0),  # the call's number
        (if_at_least, len(numbers) + 4, 0, 0x40000000),  # the x32 ABI
        *((if_equal, len(numbers) + 3 - index, 0, number) for index, number in enumerate(numbers)),
        (if_equal, 0, 2, _PRLIMIT[column]),
        (load, 0, 0, 16),  # its first argument
        (if_equal, 1, 0, 1),
        (answer, 0, 0, 0x7FFF0000),  # allow
        (answer, 0, 0, 0x00050000 | errno.ENOSYS),  # refuse
    ]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


@cache
def _program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise FileNotFoundError(f"{name} is not installed")
    return path


def _pipe_with(data: bytes) -> int:
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    return reader
