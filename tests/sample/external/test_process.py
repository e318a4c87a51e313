import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from atoll.core.errors import RunError, UserError
from atoll.model.hardware import Hardware
from atoll.sample.external import connect, process
from atoll.sample.server import ReplicaSpec
from atoll.sample.settings import SamplerSettings

# A server that takes no notice of SIGTERM, and has a child.
STUBBORN = ["sh", "-c", "trap '' TERM; sleep 600 & echo $$ $!; wait"]


def replica(folder, command, kind="vllm"):
    return ReplicaSpec(
        SamplerSettings(kind=kind, command=command), folder, Hardware("cpu", "fp32"), None, 64, folder / "log"
    )


def pids(log):
    while not (log.exists() and log.read_text().endswith("\n")):
        time.sleep(0.01)
    return list(map(int, log.read_text().split()))


def wait_until_ended(numbers):
    for number in numbers:
        try:
            while psutil.Process(number).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
        except psutil.NoSuchProcess:
            pass


async def test_a_server_that_does_not_start(tmp_path):
    with pytest.raises(RunError, match=r"(?s)status 3 as it started.*out of memory"):
        await connect(replica(tmp_path, ["sh", "-c", "echo out of memory >&2; exit 3"])).__aenter__()
    with pytest.raises(UserError, match=r"install it, or set sampler\.command"):
        await connect(replica(tmp_path, [str(tmp_path / "absent")])).__aenter__()


async def test_what_a_started_server_is_given(kind, engines, model, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-a,7")
    given = replace(replica(tmp_path, engines.command(kind), kind), model=model, devices=(1, 2))
    async with connect(given) as server:
        (engine,) = engines.made
        assert engine.environment["CUDA_VISIBLE_DEVICES"] == "GPU-a,7"
        key = engine.environment[server.engine.admin_key]
        assert len(key) > 30 and key not in " ".join(psutil.Process(engine.pid).cmdline())
    assert not psutil.pid_exists(engine.pid)


@pytest.mark.parametrize("how", ["by its path", "on PATH", "by a link"])
async def test_a_server_finds_the_programs_of_its_own_environment(tmp_path, monkeypatch, how):
    for folder in ("env/bin", "links"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "env/pyvenv.cfg").touch()
    for name, text in {"env/bin/vllm": "ninja", "env/bin/ninja": "echo its own", "links/ninja": "echo other"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    if how == "by a link":
        (tmp_path / "links/vllm").symlink_to(tmp_path / "env/bin/vllm")
    last = f":{tmp_path}/env/bin" if how == "on PATH" else ""
    monkeypatch.setenv("PATH", f"{tmp_path}/links:/usr/bin:/bin{last}")
    with pytest.raises(RunError, match="its own"):
        await connect(replica(tmp_path, [f"{tmp_path}/env/bin/vllm"] if how == "by its path" else None)).__aenter__()


async def test_the_whole_group_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.01)
    async with process.started(STUBBORN, {"PATH": "/usr/bin:/bin"}, replica(tmp_path, None)):
        numbers = pids(tmp_path / "log")
    wait_until_ended(numbers)


@pytest.mark.slow
def test_nothing_outlives_a_killed_run(tmp_path):
    script = f"""
import asyncio, pathlib
from atoll.sample.external import connect
from atoll.sample.server import Hardware, ReplicaSpec, SamplerSettings
folder = pathlib.Path({str(tmp_path)!r})
settings = SamplerSettings(kind="vllm", command={STUBBORN}, folder=folder / "weights")
async def main():
    async with connect(ReplicaSpec(settings, folder, Hardware("cpu", "fp32"), None, 64, folder / "log")):
        pass
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script]) as run:
        numbers = pids(tmp_path / "log")
        while len(guards := psutil.Process(run.pid).children()) < 3:
            time.sleep(0.01)
        assert list((tmp_path / "weights").iterdir())
        run.kill()
    wait_until_ended([*numbers, *(guard.pid for guard in guards)])
    assert not list((tmp_path / "weights").iterdir())
