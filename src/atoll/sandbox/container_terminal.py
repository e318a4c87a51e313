"""A terminal in a container, over a connection to the engine that stays open until the container closes."""

import asyncio
import json
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from atoll.core.clock import time_limit
from atoll.core.errors import EpisodeFailure, describe
from atoll.sandbox.engine import Engine
from atoll.sandbox.machine import INTERNAL_TIMEOUT, OUTPUT_LIMIT, ROOT
from atoll.sandbox.terminal import hooks
from atoll.sandbox.terminal.device import COLUMNS, ROWS
from atoll.sandbox.terminal.waiting import Foreground, Thread

# The engine closes a terminal when its first process ends, and a server that writes to it would then fail. So that
# process outlives the shell, and stays stopped.
_SHELL_WRAPPER = (
    f'trap : INT QUIT TERM; cd -- "$1"; exec 2>/dev/null; {hooks.SHELL} 2>&1; {hooks.REPORT_EXIT}; '
    "while kill -STOP $$; do :; done"
)
# An engine holds back the first of the keys with which a user leaves a terminal. By default that is Ctrl-P.
_DETACH_KEYS = "ctrl-^,ctrl-_,ctrl-^,ctrl-_,ctrl-^"

# These scripts use only bash's builtins. After `fields`, $1 is a process's state, $3 its group, and $6 the group
# that has its terminal's keyboard.
_FIND_JOB = r"""exec 2>/dev/null
fields() { stat=; read -rd '' stat <"$1/stat"; stat=${stat##*) }; }
shell=$1; fields /proc/$shell; set -- $stat; job=$6
[[ $stat && $1 != Z ]] || { echo gone; exit; }
"""
_DESCRIBE = r"""echo "$HOSTTYPE"
tty=/proc/$shell/fd/255; [[ -c $tty ]] || tty=/proc/$shell/fd/0
for process in /proc/[0-9]*; do
  fields $process; set -- $stat; [[ $3 == "$job" ]] || continue
  terminals= socket=
  for file in $process/fd/*; do
    [[ -S $file ]] && socket=1
    [[ $file -ef /dev/tty || -c $file && $file -ef $tty ]] && terminals+=" ${file##*/}"
  done
  for task in $process/task/*; do
    call= channel=; read -r call <$task/syscall; read -r channel <$task/wchan; fields $task
    echo "${stat%% *}|$call|$channel|$terminals|$socket"
  done
done"""
_SCRIPT_SECONDS = 10
_MAX_SCRIPT_OUTPUT = 1 << 20  # bytes


async def open_terminal(engine: Engine, container: str, *, user: str | None, workdir: str) -> "ContainerTerminal":
    terminal = ContainerTerminal(engine, container, user)
    try:
        await terminal.start(workdir)
    except BaseException:
        await terminal.close()
        raise
    return terminal


class ContainerTerminal:
    output_limit = OUTPUT_LIMIT
    poll_interval = 0.2

    def __init__(self, engine: Engine, container: str, user: str | None) -> None:
        self._engine = engine
        self._container = container
        self._user = user
        self._reader: asyncio.StreamReader | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._exec: str | None = None
        self._sized = False

    async def start(self, workdir: str) -> None:
        """In a container that the agent has stopped, the terminal is left with nothing to read."""
        self._exec = await self._create_exec(
            Cmd=["bash", "-c", _SHELL_WRAPPER, "bash", workdir],
            User=self._user or "",
            Env=[f"{name}={value}" for name, value in hooks.VARIABLES.items()],
            WorkingDir="" if workdir == "." else "/",  # the agent may have deleted its working folder
            AttachStdin=True,
            DetachKeys=_DETACH_KEYS,
        )
        if not self._exec:
            return
        try:
            async with time_limit(INTERNAL_TIMEOUT):
                await self._attach()
        except (OSError, EOFError, asyncio.LimitOverrunError) as error:
            raise EpisodeFailure("sandbox", f"no terminal from {self._engine.address}: {describe(error)}") from error

    async def read(self) -> bytes:
        if not self._reader:
            return b""
        try:
            data = await self._reader.read(1 << 16)
        except OSError:
            return b""
        if data and not self._sized:  # an engine refuses this until the terminal is in use
            self._sized = True
            with suppress(EpisodeFailure):  # the shell may have ended already
                await self._engine.ask("POST", f"/exec/{self._exec}/resize", params={"h": ROWS, "w": COLUMNS})
        return data

    def write(self, data: bytes) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(data)

    async def foreground(self, shell: int) -> Foreground:
        # This runs as the agent, since root in a container may not look into another user's processes.
        printed = await self._run_script(_DESCRIBE, shell, self._user)
        first, *lines = printed.splitlines() or [""]  # the first line is the architecture, or "gone"
        threads = []
        for line in lines:
            with suppress(ValueError):
                state, call, channel, terminals, socket = line.split("|")
                descriptors = tuple(int(number) for number in terminals.split())
                threads.append(Thread(state, call, channel, descriptors, bool(socket)))
        return Foreground(first != "gone", first, threads)

    async def kill_foreground(self, shell: int, *, and_shell: bool = False) -> None:
        await self._run_script(f"((job > 1)) && kill -9 -- {shell if and_shell else ''} -$job", shell, ROOT)

    async def close(self) -> None:
        if self._writer:
            self._writer.transport.abort()

    async def _create_exec(self, **config: Any) -> str | None:
        """Return the id of a new command that has a terminal, or None if the container has stopped."""
        config |= {"Tty": True, "AttachStdout": True, "AttachStderr": True}
        container = f"/containers/{self._container}"
        created = await self._engine.ask("POST", f"{container}/exec", json=config, allow=[409, 500])
        if not created.is_error:
            return str(created.json()["Id"])
        if (await self._engine.ask("GET", f"{container}/json")).json()["State"]["Running"]:
            raise EpisodeFailure("sandbox", f"the engine refused a terminal: {created.text.strip()}")
        return None

    async def _attach(self) -> None:
        """Start the shell. After the answer's headers, the connection carries the terminal's bytes both ways."""
        scheme, _, where = self._engine.address.partition("://")
        if scheme == "unix":
            reader, self._writer = await asyncio.open_unix_connection(where)
        else:
            address = urlsplit(self._engine.address)
            reader, self._writer = await asyncio.open_connection(address.hostname, address.port)
        body = json.dumps({"Detach": False, "Tty": True})
        headers = [
            f"POST /exec/{self._exec}/start HTTP/1.1",
            f"Host: {self._engine.client.base_url.netloc.decode()}",
            "Connection: Upgrade",
            "Upgrade: tcp",
            "Content-Type: application/json",
            f"Content-Length: {len(body)}",
        ]
        self._writer.write("\r\n".join([*headers, "", body]).encode())
        status = (await reader.readuntil(b"\r\n\r\n")).split(b"\r\n")[0].decode(errors="replace")
        # 409 and 500 are how engines say that bash cannot be run, which may be the agent's doing.
        if status.split()[1:2] in (["101"], ["200"]):
            self._reader = reader
        elif status.split()[1:2] not in (["409"], ["500"]):
            raise EpisodeFailure("sandbox", f"the engine refused a terminal: {status}")

    async def _run_script(self, script: str, shell: int, user: str | None) -> str:
        """Return what a script about the shell's foreground job prints, or nothing if it cannot be run in time."""
        command = ["bash", "--norc", "-p", "-c", _FIND_JOB + script, "bash", str(shell)]
        created = await self._create_exec(Cmd=command, User=user or "", WorkingDir="/")
        if not created:
            return "gone"
        printed = b""
        options = {"Detach": False, "Tty": True}
        with suppress(TimeoutError):
            async with (
                time_limit(_SCRIPT_SECONDS),
                self._engine.stream("POST", f"/exec/{created}/start", json=options, allow=[409, 500]) as response,
            ):
                async for chunk in response.aiter_raw():
                    printed += chunk
                    if len(printed) > _MAX_SCRIPT_OUTPUT:
                        break
                return printed.decode(errors="replace")
        return ""
