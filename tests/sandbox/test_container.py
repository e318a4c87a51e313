"""The container sandbox, on real Podman and Docker engines."""

import asyncio
import contextlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from atoll.core.errors import EpisodeFailure, RunError, UserError
from atoll.core.load import CORES
from atoll.sandbox.container import Container
from atoll.sandbox.engine import RUN, connect
from atoll.sandbox.images import Images
from atoll.sandbox.machine import OUTPUT_LIMIT, MachineSpec
from tests.support import containers as support
from tests.support.containers import BASE, OUTSIDE, REGISTRY, api, containers
from tests.support.load import burn
from tests.support.sandboxes import Sleeper

either, podman, dockerd = support.either, support.podman, support.dockerd
pytestmark = pytest.mark.slow

PLAN = MachineSpec(Path("/nonexistent"), BASE, 120, 1, 128, None, "/srv", None, {}, (False,))
SLEEPERS = "cat /proc/[0-9]*/cmdline | tr '\\0' ' ' | grep -o 'sleep 7[0-9][0-9]' | xargs"


@contextlib.asynccontextmanager
async def sandbox(mounts=None, **changes):
    async with connect(None) as engine:
        box = Container(Images(engine), replace(PLAN, **changes), mounts or {})
        try:
            await box.start()
            await box.read_baseline()
            yield box
        finally:
            await box.close()
            await box.close()
            assert not await engine.find("containers", f"{RUN}={engine.run_id}")


async def output(box, command):
    return (await box.run(command, timeout=60)).output.strip()


async def test_commands_and_files(either, monkeypatch):
    monkeypatch.setenv("SECRET", "host")
    async with sandbox(env={"OF_TASK": "$a b"}, user="nobody", workdir="/tmp") as box:
        result = await box.run('echo "$PWD $OF_TASK $X"; echo é >&2; cat; exit 3', timeout=60, env={"X": "'x"})
        assert (result.exit_code, result.output) == (3, "/tmp $a b 'x\né\n")
        assert await output(box, "env | grep -e SECRET -e password") == ""
        await box.write({"a b/c": b"\0\xff"})
        assert await output(box, "ln -s 'a b/c' link && echo -n 1 >>link && touch 'a b/d' && whoami") == "nobody"
        assert await box.read("link") == await box.read("/tmp/a b/c") == b"\0\xff1"
        await output(box, "ln -s loop loop; mkfifo pipe")
        for path in ("missing", "a b", "loop", "pipe"):
            with pytest.raises(FileNotFoundError):
                await box.read(path)
        assert await output(box, "echo a\0b\ud800") == "ab?"
        assert (await box.run("#" * 200_000, timeout=60)).exit_code == 126


async def test_time_and_output_limits(either):
    async with sandbox() as box:
        await box.run("sleep 700 >/dev/null 2>&1 &", timeout=60)
        result = await box.run("echo before; trap '' TERM; env -i sleep 701 & sleep 702", timeout=1.5)
        assert (result.timed_out, result.output) == (True, "before\n")
        assert await output(box, SLEEPERS) == "sleep 700"
        result = await box.run("echo first; seq 200000", timeout=60)
        assert result.truncated and len(result.output) < OUTPUT_LIMIT + 10
        assert result.output.startswith("first\n1\n") and result.output.endswith("\n200000\n")
        result = await box.run("yes", timeout=300)
        assert (result.exit_code, result.timed_out, result.truncated) == (137, False, True)
        assert await output(box, SLEEPERS) == "sleep 700"


async def test_memory_and_cpu_limits_hold(either):
    async with sandbox(cpus=0.2, memory_mb=48) as box:
        assert (await box.run("head -c 10M /dev/zero | tail >/dev/null", timeout=60)).exit_code == 0
        assert (await box.run("head -c 200M /dev/zero | tail >/dev/null", timeout=60)).exit_code == 137
        # A busy machine can only lower this share.
        share = await output(box, "TIMEFORMAT=%P; time timeout 2 sh -c 'while :; do :; done'")
        assert 0 < float(share) < 30
    assert not Path("oom").exists()  # Podman's monitor marks the kill in its own working folder


async def test_destroying_the_sandbox_is_a_result_and_losing_it_a_failure(either):
    async with sandbox() as box:
        await box.run("kill -9 -1; kill -9 1; rmdir /srv", timeout=60)
        assert (await output(box, "echo alive")).endswith("alive")
        await box.run("rm /usr/bin/bash", timeout=60)
        result = await box.run("true", timeout=60)
        assert result.exit_code in (126, 127) and "bash" in result.output
        await box.engine.ask("POST", f"/containers/{box.id}/stop?t=0")
        assert (await box.run("true", timeout=60)).exit_code == 126
        await box.engine.ask("DELETE", f"/containers/{box.id}")
        with pytest.raises(EpisodeFailure, match="sandbox"):
            await box.run("true", timeout=60)


@pytest.mark.parametrize("online", [(False,), (False, True)])
async def test_the_relay_is_the_only_address_until_the_network_is_connected(either, online, tmp_path):
    async def shout(reader, writer):
        writer.write((await reader.readline()).upper() * 100_000)
        writer.close()

    (tmp_path / "tool").write_text("mounted")
    server = await asyncio.start_server(shout, "127.0.0.1")
    async with server, sandbox({"/opt/tool": tmp_path / "tool"}, online=online) as box:
        port = await box.relay(server.sockets[0].getsockname()[1])
        talk = f"exec 3<>/dev/tcp/127.0.0.1/{port}; echo hi >&3; grep -c HI <&3"
        assert await asyncio.gather(*(output(box, talk) for _ in range(3))) == ["100000"] * 3
        assert "unreachable" in await output(box, f"cat <{OUTSIDE}")
        assert await output(box, "(echo x >/opt/tool) 2>/dev/null; cat /opt/tool") == "mounted"
        if any(online):
            await box.connect(True)
            assert await output(box, f"cat <{OUTSIDE}") == "outside"


async def test_a_spawned_process_runs_until_it_is_killed(either):
    async with sandbox() as box:
        process = await box.spawn("echo $X; touch up; sleep 703", env={"X": "x"})
        await output(box, "until [ -e up ]; do sleep 0.1; done")
        assert await output(box, SLEEPERS) == "sleep 703"
        await process.kill()
        result = await process.wait()
        assert (result.exit_code, result.output, await output(box, SLEEPERS)) == (137, "x\n", "")
        assert (await (await box.spawn("exit 4")).wait()).exit_code == 4
        left = await box.spawn("sleep 704")
    assert (await left.wait()).exit_code == 137


async def test_an_image_is_built_once_for_its_content(either, tmp_path, monkeypatch):
    builds, build = [], Images._build
    monkeypatch.setattr(Images, "_build", lambda *arguments: builds.append(arguments) or build(*arguments))
    for name in "abc":
        (tmp_path / name).mkdir()
        (tmp_path / name / "Dockerfile").write_text(f"FROM {BASE}\nCOPY . /data\n# {tmp_path}")
        (tmp_path / name / ".dockerignore").write_text("hidden")
        (tmp_path / name / "hidden").write_text("")
    (tmp_path / "c/extra").write_text("")
    async with connect(None) as one, connect(None) as two:
        runs = [Images(one), Images(two)]
        tags = await asyncio.gather(*(run.build(tmp_path / name, 120) for run in runs for name in "aab"))
        assert len(set(tags)) == len(builds) == 1
    async with sandbox(folder=tmp_path / "c", image=None, workdir=None) as box:
        assert (box.workdir, await output(box, "ls /data | xargs"), len(builds)) == ("/", "Dockerfile extra", 2)


@pytest.mark.parametrize(("step", "cause"), [("echo no such package; exit 1", "no such package"), ("sleep 9", "3 s")])
async def test_a_failed_build_is_a_sandbox_failure(dockerd, tmp_path, step, cause):
    (tmp_path / "Dockerfile").write_text(f"FROM {BASE}\nRUN {step}\n")
    with pytest.raises(EpisodeFailure, match=cause):
        async with sandbox(folder=tmp_path, image=None, build_timeout=3 if "sleep" in step else 120):
            pass


async def test_a_build_outlives_other_sandboxes_and_leaves_nothing_when_stopped(podman, tmp_path):
    async def episode():
        async with sandbox(online=(True,)) as box:
            await box.write({"a": b"b"})
            assert await box.read("a") == b"b"

    def stored():
        with api(podman) as client:
            return {each["Id"] for each in client.get("/v4.0.0/libpod/containers/json?all=1&external=1").json()}

    before, step = stored(), Sleeper()
    (tmp_path / "Dockerfile").write_text(f"FROM {BASE}\nRUN {step}\n")
    async with connect(None) as engine, contextlib.aclosing(Images(engine)) as images:
        build = asyncio.create_task(images.build(tmp_path, 200))
        while not (step.count() or build.done()):
            await asyncio.sleep(0.1)
        await asyncio.gather(*(episode() for _ in range(6)))
        assert not build.done(), build.exception()
    assert not step.count() and stored() == before


@pytest.mark.parametrize(
    "other", [{"Name": "another-machine"}, {"DockerRootDir": "/another"}, {"ServerVersion": "4.6.0"}]
)
async def test_a_podman_that_is_elsewhere_or_newer_builds_in_its_service(podman, tmp_path, other):
    (tmp_path / "Dockerfile").write_text(f"FROM {BASE}\nLABEL from={tmp_path}\n")
    async with connect(None) as engine:
        engine.info |= {"ServerVersion": "4.3.1"}
        assert await (images := Images(engine)).direct_build_command()
        engine.info |= other
        assert not await images.direct_build_command()
        assert await images.has(await images.build(tmp_path, 120))


async def test_a_missing_image_is_pulled(either):
    async with connect(None) as engine:
        images, repository = Images(engine), f"{REGISTRY}/tiny"
        await engine.ask("POST", f"/images/{await images.empty()}/tag", params={"repo": repository, "tag": "1"})
        await images._run_program("pushing", ["push", f"{repository}:1"], 60)
        await engine.ask("DELETE", f"/images/{repository}:1")
        assert not await images.has(f"{repository}:1")
        assert await images.has(await images.pull(f"{repository}:1", 60))
        with pytest.raises(EpisodeFailure, match="pulling"):
            await images.pull(f"{repository}:2", 60)


COMPOSE = f"""
services:
  main:
    environment: {{FROM_HOST: "${{SECRET:-unseen}}", PRICE: "$$5"}}
    volumes: [shared:/shared, "./note:/note", "${{HOST_VERIFIER_LOGS_PATH}}:${{ENV_VERIFIER_LOGS_PATH}}"]
    depends_on: [side]
  side:
    image: {BASE}
    container_name: fixed
    ports: ["7000:7000"]
    volumes: [shared:/shared]
    command:
      - perl
      - -MIO::Socket::INET
      - -e
      - '$$s = IO::Socket::INET->new(LocalPort => 7000, Listen => 5); open F, ">/shared/up";
        while ($$c = $$s->accept) {{ print $$c "side"; close $$c }}'
volumes: {{shared: {{name: fixed}}}}
"""


@pytest.mark.parametrize("online", [(True,), (False, True)])
async def test_a_compose_project(either, online, tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "host")
    (tmp_path / "docker-compose.yaml").write_text(COMPOSE)
    (tmp_path / "note").write_text("note")
    async with sandbox(folder=tmp_path, online=online, env={"OF_TASK": "$x"}) as box:
        ask = "until [ -e /shared/up ]; do sleep 0.1; done; cat </dev/tcp/side/7000"
        assert await output(box, ask) == "side"
        assert await output(box, "(: >/note) 2>&-; echo $FROM_HOST $PRICE $OF_TASK $(</note)") == "unseen $5 $x note"
        assert await output(box, "env | grep password") == ""
        assert (await output(box, f"cat <{OUTSIDE}") == "outside") == online[0]
        await box.connect(True)
        assert await output(box, f"cat <{OUTSIDE}") == "outside"
        for each in await box.engine.find("containers", f"{RUN}={box.engine.run_id}"):
            limits = (await box.engine.ask("GET", f"/containers/{each}/json")).json()["HostConfig"]
            assert (limits["Memory"], limits["PidsLimit"], bool(limits["PortBindings"])) == (2**27, 4096, False)
            assert limits["NanoCpus"] == 10**9 or limits["CpuQuota"] == 10**5
    with api(either) as client:
        assert "atoll-" not in "".join(each["Name"] for each in client.get("/networks").json())
        assert not client.get("/volumes").json()["Volumes"]


@pytest.mark.parametrize(
    "asks", ["privileged: true", "network_mode: host", "pid: host", "cap_add: [SYS_ADMIN]", "volumes: ['..:/up']"]
)
async def test_a_compose_file_may_not_reach_the_host(podman, tmp_path, asks):
    (tmp_path / "docker-compose.yaml").write_text(f"services:\n  main:\n    {asks}\n")
    with pytest.raises(EpisodeFailure, match="reaches outside the sandbox: main"):
        async with sandbox(folder=tmp_path):
            pass


async def test_nothing_is_left_whenever_a_start_is_cancelled(either):
    async def episode():
        async with sandbox():
            await asyncio.Event().wait()

    before = containers(either)
    for delay in (0.02, 0.08, 0.15, 0.3, 0.6):
        task = asyncio.create_task(episode())
        await asyncio.sleep(delay)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert containers(either) == before


HOLD = """
import asyncio, signal, sys
from atoll.sandbox.engine import RUN, connect
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
async def main():
    async with connect(sys.argv[1]) as engine:
        config = {"Image": sys.argv[2], "Cmd": ["sleep", "300"], "Labels": {RUN: engine.run_id}}
        print(await engine.launch(config), flush=True)
        await asyncio.Event().wait()
asyncio.run(main())
"""


async def test_a_later_run_reaps_a_killed_one_and_nobody_else(either):
    command, before = [sys.executable, "-c", HOLD, either, BASE], containers(either)
    killed, live = (subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2))
    with api(either) as client, killed, live:
        config = {"Image": BASE, "Cmd": ["true"], "Labels": {RUN: "another-user"}}
        foreign = client.post("/containers/create", json=config).json()["Id"]
        try:
            orphan, working = (process.stdout.readline().strip() for process in (killed, live))
            killed.kill()
            killed.wait()
            assert containers(either) - before == {orphan, working, foreign}
            async with connect(None):
                assert containers(either) - before == {working, foreign}
            live.send_signal(2)  # Ctrl-C
            live.wait()
            assert containers(either) - before == {foreign}
        finally:
            killed.kill()
            live.kill()
            client.delete(f"/containers/{foreign}")


async def test_the_gate_fails_a_run_that_leaves_something(either):
    with api(either) as client:
        with pytest.raises(RunError, match="would not remove volumes/held"):
            async with connect(None) as engine:
                client.post("/volumes/create", json={"Name": "held", "Labels": {RUN: engine.run_id}})
                config = {"Image": BASE, "Cmd": ["true"], "HostConfig": {"Binds": ["held:/held"]}}
                foreign = client.post("/containers/create", json=config).json()["Id"]
        client.delete(f"/containers/{foreign}").raise_for_status()
        async with connect(None):
            assert not client.get("/volumes").json()["Volumes"]


async def test_an_engine_that_is_not_there_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(UserError, match=r"no answer from unix://.*none\.sock"):
        async with connect(f"unix://{tmp_path}/none.sock"):
            pass


PRIVATE = """
import asyncio, os, pathlib, signal, sys, psutil
from atoll.sandbox.engine import RUN, connect
from atoll.sandbox.images import Images
async def main():
    async with connect(sys.argv[1]) as engine:
        if sys.argv[2] == "killed":
            with open(sys.argv[3], "rb") as layer:
                await engine.ask("POST", "/images/create?fromSrc=-&repo=localhost/base:1", content=layer.read())
            images = Images(engine)
            assert bool(await images.direct_build_command()) == images.kills_builds
            built = await images.build(pathlib.Path(os.environ["XDG_CACHE_HOME"], "task"), 120)
            config = {"Image": built, "Cmd": ["perl", "-e", "$SIG{TERM} = sub {exit}; sleep 300"]}
            await engine.launch({**config, "Labels": {RUN: engine.run_id}})
            print(len(await engine.find("containers", RUN)), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        print(len(await engine.find("containers", RUN)), len((await engine.ask("GET", "/images/json")).json()))
    folder = os.path.dirname(engine.address.removeprefix("unix://"))
    print(sum(folder in " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])))
asyncio.run(main())
"""


@pytest.mark.parametrize("program", ["podman", "dockerd"])
def test_a_private_daemon_is_replaced_after_a_kill_keeps_its_images_and_stops(program, tmp_path, monkeypatch):
    for name, value in {**support.variables(), "XDG_CACHE_HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "task").mkdir()
    (tmp_path / "task/Dockerfile").write_text("FROM localhost/base:1\nRUN touch /built\n")
    twice = '"$0" -c "$1" $2 killed "$3"; "$0" -c "$1" $2 later'
    command = [*support.ISOLATED, "sh", "-c", twice, sys.executable, PRIVATE, program, support.TOOLS / "base.tar"]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.splitlines() == ["1", "0 2", "0"]


async def test_waiting_for_a_core_is_not_timed(either):
    async with sandbox(cpus=CORES) as box, contextlib.AsyncExitStack() as stack:
        for _ in range(3):  # the kernel shares the cores between containers, whatever each runs
            other = await stack.enter_async_context(sandbox(cpus=CORES))
            await other.spawn(f"for n in {{1..{CORES}}}; do while :; do :; done & done; wait")
        several = f"for n in {{1..{CORES}}}; do ({burn(0.6)}) & done; wait"
        assert not (await box.run(several, timeout=1)).timed_out
        assert (await box.run("while :; do :; done", timeout=0.3)).timed_out
