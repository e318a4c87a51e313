"""The agent's terminal, on real Podman and Docker engines."""

import asyncio
import contextlib
from dataclasses import replace
from pathlib import Path

import pytest

from atoll.sandbox.container import Container
from atoll.sandbox.engine import connect
from atoll.sandbox.images import Images
from atoll.sandbox.machine import ROOT, MachineSpec
from tests.support import containers as support
from tests.support.terminals import SCENARIOS, Typist, ended, programs_take_input, state_lasts

either, dockerd = support.either, support.dockerd
pytestmark = pytest.mark.slow

PLAN = MachineSpec(Path("/nonexistent"), support.BASE, 120, 1, 128, None, "/srv", None, {}, (False,))


@contextlib.asynccontextmanager
async def container(address=None, **changes):
    async with connect(address) as engine:
        box = Container(Images(engine), replace(PLAN, **changes), {})
        try:
            await box.start()
            await box.read_baseline()
            yield box
        finally:
            await box.close()


@contextlib.asynccontextmanager
async def over_tcp(address):
    """A loopback port that leads to the engine's socket."""

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def forward(reader, writer):
        engine_reader, engine_writer = await asyncio.open_unix_connection(address.removeprefix("unix://"))
        with contextlib.suppress(asyncio.CancelledError):  # the test is over
            await asyncio.gather(copy(reader, engine_writer), copy(engine_reader, writer))

    async with await asyncio.start_server(forward, "127.0.0.1") as server:
        yield f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def test_what_holds_at_any_terminal(either):
    async with container() as box:
        for scenario in SCENARIOS:
            await scenario(Typist(box))


async def test_over_tcp_as_a_user_who_is_not_root(either):
    async with over_tcp(either) as address, container(address, user="nobody") as box:
        typist = Typist(box)
        assert await typist.say("whoami >/dev/stdout") == "nobody"
        await state_lasts(typist)
        await programs_take_input(typist)


async def test_servers_go_on_and_can_print_after_their_shell_has_ended(either):
    server = "sh -ec 'echo begun; until [ -e /tmp/test ]; do sleep 0.05; done; seq 100000; touch /tmp/{}; sleep 600'"
    async with container() as box:
        typist = Typist(box)
        await typist.say(server.format("first") + " &")
        assert (await typist.say("exit 0")).endswith(ended(0))
        await typist.say(server.format("second") + " &")
        await typist.begin(server.format("third"))
        test = "cd /tmp; touch test; until [ -e first -a -e second -a -e third ]; do sleep 0.05; done"
        assert (await box.run(test, timeout=120)).exit_code == 0


async def test_a_profile_keeps_the_images_path_and_bash_is_all_that_is_needed(either):
    async with container(env={"PATH": "/opt/venv/bin:/usr/bin:/bin"}) as box:
        await box.write({"/root/.bashrc": b'[ -z "$PS1" ] && return; echo Welcome; PS1="$ "; PATH=/conda:$PATH'})
        await box.execute("mkdir /x; mv /usr/bin/* /x; /x/mv /x/bash /usr/bin", user=ROOT)
        typist = Typist(box)
        assert (await typist.say("echo $PATH")).startswith("/conda:/opt/venv/bin:/usr/local/")
        assert "(waiting for input" in await typist.say("read line")
        await typist.key("type[]")
        assert await typist.say("/x/rm /usr/bin/bash; exit 0") == ended(0)
        assert (await typist.say("echo a")).endswith("(not run, since no shell could be started)")
