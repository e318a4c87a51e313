"""Two real Ray nodes, in a network namespace that has nothing but loopback. The second sees none of the run's files."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.parts import require

HEAD, OTHER = "127.0.0.2", "127.0.0.3"
ADDRESS = f"{HEAD}:6379"


class Namespace:
    """`command` runs inside it, in `env`."""

    def __init__(self, pid, home):
        self.pid, self.home = pid, home
        # Without this file, Ray asks the clouds' metadata addresses where it is.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = os.environ | {
            "HOME": str(home),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "XDG_CACHE_HOME": str(home / "cache"),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "a-token-for-tests",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_worker_niceness": "0",  # or they starve beside other tests
        }

    def command(self, *words):
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, words)]

    def start_nodes(self, hidden):
        ray = [Path(sys.executable).with_name("ray"), "start", "--num-cpus=1", f"--object-store-memory={2**29}"]
        head = [*ray, "--head", f"--node-ip-address={HEAD}", "--include-dashboard=false"]
        other = [*ray, f"--address={ADDRESS}", f"--node-ip-address={OTHER}"]
        hide = "".join(f"mount -t tmpfs none {shlex.quote(str(folder))}; " for folder in hidden)
        for words in (head, ["unshare", "--mount", "sh", "-ec", f'{hide}exec "$@"', "sh", *other]):
            with (self.home / "start.log").open("w+") as log:
                done = subprocess.run(self.command(*words), env=self.env, cwd="/", stdout=log, stderr=log)
                assert done.returncode == 0, Path(log.name).read_text()

    def processes(self):
        own, inside = os.readlink(f"/proc/{self.pid}/ns/net"), []
        for process in psutil.process_iter():
            with suppress(OSError):
                inside += [process] * (process.pid != self.pid and os.readlink(f"/proc/{process.pid}/ns/net") == own)
        return inside


@contextmanager
def namespace():
    require(os.geteuid() == 0 and shutil.which("nsenter") and shutil.which("ip"), "root, nsenter and ip")
    holder = ["unshare", "--net", "sh", "-ec", "ip link set lo up; echo up; read _"]
    # Not under pytest's folder, whose path is too long for Ray's sockets.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home,
        subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
    ):
        assert process.stdout.readline() == b"up\n"
        space = Namespace(process.pid, Path(home))
        try:
            yield space
        finally:
            while left := space.processes():
                for each in left:
                    with suppress(psutil.Error):
                        each.kill()
