"""Real container engines for tests, from what scripts/containers.sh prepares.

Each engine is atoll's own private daemon, in network and mount namespaces of its own. All that a container can reach
there is a test server at OUTSIDE, and an image registry on the engine's loopback.
"""

import asyncio
import atexit
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest
import tomli_w

from atoll.sandbox.daemon import daemon
from tests.support.parts import require

REPOSITORY = Path(__file__).parents[2]
TOOLS, EXAMPLES = REPOSITORY / ".tools", REPOSITORY / "examples/harbor"
BASE = "debian:bookworm-slim"
PYTHON = "python:bookworm"  # the same, with Python, pip and pytest. `with_python` loads it
OUTSIDE = "/dev/tcp/192.0.2.1/7777"  # answers "outside"
REGISTRY = "localhost:5000"
PASS_IF_DONE = "[ -e /app/done ]; echo $(($? == 0)) >/logs/verifier/reward.txt"
ISOLATED = [
    *("unshare", "--net", "--mount", "sh", "-ec"),
    'mount -t tmpfs none /run; ip link set lo up; ip address add 192.0.2.1/32 dev lo; exec "$@"',
    "sh",
]


@functools.cache
def variables():
    """The environment in which the engines and their programs run."""
    ready = (TOOLS / "harbor/ready").exists() and shutil.which("podman") and os.geteuid() == 0
    require(ready, "root, and what scripts/containers.sh installs")
    home = tempfile.mkdtemp(prefix="atoll-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "registries.conf").write_text(f'[[registry]]\nlocation = "{REGISTRY}"\ninsecure = true\n')
    programs = [TOOLS / "docker" / name for name in ("usr/bin", "usr/sbin", "config/cli-plugins")]
    return {
        "PATH": os.pathsep.join([os.environ["PATH"], *map(str, programs)]),
        "XDG_CACHE_HOME": home,
        "XDG_RUNTIME_DIR": home,
        "CONTAINERS_CONF": str(TOOLS / "containers.conf"),
        "CONTAINERS_REGISTRIES_CONF": f"{home}/registries.conf",
        "DOCKER_CONFIG": str(TOOLS / "docker/config"),
        "HARBOR_TELEMETRY": "0",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }


@functools.cache
def _start(program):
    command = [*ISOLATED, sys.executable, "-m", "tests.support.containers", program]
    # Podman likes to pass a proxy on to its containers, and the tests look for this one's password there.
    pipe, env = subprocess.PIPE, os.environ | variables() | {"https_proxy": "http://user:password@127.0.0.1:1"}
    process = subprocess.Popen(command, cwd=REPOSITORY, env=env, stdin=pipe, stdout=pipe, text=True)
    atexit.register(process.communicate)
    address = process.stdout.readline().strip()
    assert address, f"{program} did not start"
    _load(address, BASE, "base.tar")
    return address


@functools.cache
def _load(address, name, file):
    with api(address) as client, (TOOLS / file).open("rb") as layer:
        if client.get(f"/images/{name}/json").is_error:
            query = {"fromSrc": "-", "repo": f"docker.io/library/{name}"}
            client.post("/images/create", params=query, content=layer).raise_for_status()


def with_python():
    """The `[environment]` table of a task on the image that has Python, in the engine that is in use."""
    _load(os.environ["DOCKER_HOST"], PYTHON, "python.tar")
    return {"docker_image": PYTHON, "memory_mb": 256}


def use(program, monkeypatch):
    """Make the test engine the default one, and return its address."""
    address = os.environ.get("ATOLL_TEST_ENGINE") or _start(program)
    for name, value in {**variables(), "DOCKER_HOST": address}.items():
        monkeypatch.setenv(name, value)
    if program == "podman":
        monkeypatch.setenv("PATH", f"{os.environ['XDG_CACHE_HOME']}/bin", prepend=os.pathsep)
    return address


@pytest.fixture(params=["podman", "dockerd"])
def either(request, monkeypatch):
    return use(request.param, monkeypatch)


@pytest.fixture
def podman(monkeypatch):
    return use("podman", monkeypatch)


@pytest.fixture
def dockerd(monkeypatch):
    return use("dockerd", monkeypatch)


def api(address):
    transport = httpx.HTTPTransport(uds=address.removeprefix("unix://"))
    return httpx.Client(transport=transport, base_url="http://engine", timeout=120)


def containers(address):
    with api(address) as client:
        return {each["Id"] for each in client.get("/containers/json?all=1").json()}


def write_task(folder, test=PASS_IF_DONE, files=(), **tables):
    """A task on the base image, solved by making /app/done. `tables` go into task.toml."""
    tables["environment"] = {"docker_image": BASE, "workdir": "/app", "memory_mb": 128, **tables.get("environment", {})}
    tables["environment"] = {key: value for key, value in tables["environment"].items() if value is not None}
    texts = {
        "task.toml": tomli_w.dumps(tables),
        "instruction.md": "Make /app/done.\n",
        "tests/test.sh": f"#!/bin/bash\n{test}\n",
        "solution/solve.sh": "#!/bin/bash\ntouch /app/done\n",
        **dict(files),
    }
    (folder / "environment").mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def _make_default(options):
    """Write a `podman` for which this engine's machine and store are the default ones, as a user's own are."""
    podman = shutil.which("podman")
    enter = shlex.join(["nsenter", f"--target={os.getpid()}", "--net", "--mount", "env", "-C"])
    (script := Path(os.environ["XDG_CACHE_HOME"], "bin/podman")).parent.mkdir()
    script.write_text(
        f'#!/bin/sh\ncase $1 in --url=*) exec {podman} "$@";; esac\n'
        f'exec {enter} "$PWD" {shlex.join([podman, *options])} "$@"\n'
    )
    script.chmod(0o755)


async def _serve(program):
    def answer(_, writer):
        writer.write(b"outside\n")
        writer.close()

    settings = Path(os.environ["XDG_CACHE_HOME"], "registry.yml")
    settings.write_text("version: 0.1\nstorage: {inmemory: {}}\nhttp: {addr: '127.0.0.1:5000'}\n")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["docker-registry", "serve", settings], **quiet) as registry:
        try:
            async with await asyncio.start_server(answer, "192.0.2.1", 7777), daemon(program) as found:
                if program == "podman":
                    _make_default(found.options)
                print(found.address, flush=True)
                await asyncio.to_thread(sys.stdin.read)
        finally:
            registry.terminate()


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
