"""A sandbox of Linux namespaces, in which real programs run.

One bwrap serves a whole episode. Its process 1, which nothing inside can kill, is the driver: a bash that evaluates
what we send over a socket. A command is a fork of that shell, so it costs no start of a program.
"""

import asyncio
import os
import re
import secrets
import signal
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from atoll.core.clock import limit_by, time_limit
from atoll.core.errors import EpisodeFailure, describe
from atoll.core.load import CoreShare, Load, load_of
from atoll.core.sandbox import Needs, Process, Result
from atoll.sandbox import hostview, jail
from atoll.sandbox.bubblewrap_terminal import BubblewrapTerminal
from atoll.sandbox.limits import ENV, FILE_LIMIT, FLOOD, KILLED, WORKDIR, Capture, Limits, absolute, clean, writable
from atoll.sandbox.netns import Relay, listen_inside
from atoll.sandbox.terminal import hooks
from atoll.sandbox.terminal.device import NoShell

# This is one line, so that a command's errors count lines from 1. USR1 ends the running command, USR2 every process.
_DRIVER = (
    "set -m; trap 'kill -9 -- -$!' USR1; trap 'kill -9 -1' USR2; "
    'trap : INT; echo ready; while read -r -N 10 _code && read -r -N $((10#$_code)) _code; do eval "$_code"; done'
)
# `wait` knows nothing of grandchildren. While they die, the driver sleeps in `read`, since nothing is sent meanwhile.
_END_ALL = "kill -9 -1 && wait; while kill -9 -1; do wait; read -t 0.002; done"
# The shell sets its locale itself, which saves the two programs before it from loading one.
_SHELL_VARIABLES = hooks.VARIABLES | {
    "LANG": "C",
    "ATOLL_HOOKS": f"LANG={ENV['LANG']};{hooks.VARIABLES['ATOLL_HOOKS']}",
}
_DRIVER_SECONDS = 60.0  # the time limit of the sandbox's own work
_LIMIT_CHECK_SECONDS = 0.25


class _Reply(NamedTuple):
    """The driver's answer to a piece of shell code."""

    status: int
    output: bytes
    timed_out: bool = False


class BubblewrapSandbox:
    workdir = WORKDIR

    def __init__(self, limits: Limits, needs: Needs) -> None:
        self._limits = limits
        self._needs = needs
        self._lock = asyncio.Lock()
        self._bwrap: subprocess.Popen[bytes] | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._limit_check: asyncio.TimerHandle | None = None
        self._relays: list[Relay] = []
        self._terminals: list[BubblewrapTerminal] = []
        self._pid = 0  # the driver's, as the host sees it
        self._output = 0  # the pipe from which the commands' output is read
        self._closed = False
        self._gave_up = False  # commands kept the driver from answering, so it was killed

    async def start(self) -> None:
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                self._reader, self._writer = await asyncio.open_connection(sock=ours, limit=2 * FILE_LIMIT)
                self._output, output = os.pipe()
                try:
                    os.set_blocking(self._output, False)
                    os.fchmod(output, 0o666)  # or another user could not open /dev/stdout
                    script = f"exec 3>&{output}- 2>/dev/null; {_DRIVER}"
                    self._bwrap = jail.launch(script, self._limits, self._needs.mounts, theirs.fileno(), output)
                finally:
                    os.close(output)
            async with time_limit(_DRIVER_SECONDS):
                greeting = await self._reader.readuntil(b"ready\n")
            self._pid = int(re.findall(rb'"child-pid": *(\d+)', greeting)[0])
        except asyncio.IncompleteReadError as error:
            message = re.sub(r"(?s)\{.*\}", "", error.partial.decode(errors="replace")).strip()
            raise EpisodeFailure("sandbox", message or "bwrap ended with no message") from None
        except OSError as error:
            raise EpisodeFailure("sandbox", describe(error)) from error
        with suppress(OSError):  # if the machine runs out of memory, the sandbox goes before the run
            Path(f"/proc/{self._pid}/oom_score_adj").write_text("1000")
        self._initial_state = hostview.state(self._pid)

    async def run(self, command: str, *, timeout: float, env: Mapping[str, str] | None = None) -> Result:
        loop = asyncio.get_running_loop()
        capture = Capture(self._limits.output)

        def collect() -> None:
            capture.add(self._drain())
            if capture.size > FLOOD:
                loop.remove_reader(self._output)
                self._signal(signal.SIGUSR1)

        async with self._lock:
            self._require_open()
            self._start_checking_limits()
            self._drain()  # discard what earlier commands' children have printed since
            loop.add_reader(self._output, collect)
            try:
                # It waits twice, since a signal to the driver ends a wait early.
                reply = await self._ask(f"{self._job(command, env, '&3')} wait $! || wait $!", timeout)
            finally:
                if not self._closed:
                    loop.remove_reader(self._output)
            capture.add(self._drain())
            was_killed = reply.timed_out or capture.size > FLOOD
            return capture.result(KILLED if was_killed else reply.status, timed_out=reply.timed_out)

    async def write(self, files: Mapping[str, bytes]) -> None:
        steps = []
        for name, data in files.items():
            path = writable(name)
            folder = quote(os.path.dirname(path))
            # Latin-1 passes any byte unchanged to the driver, whose locale is C.
            text = quote(data.replace(b"\\", b"\\\\").replace(b"\0", b"\\0000").decode("latin-1"))
            where = f"{{ [ -d {folder} ] || mkdir -p {folder}; }} && >{quote(path)} printf %b "
            steps.append(where.encode() + text.encode("latin-1"))
        if steps:
            async with self._lock:
                # After a command, a path may be a named pipe, on which only a fork can afford to wait.
                script = b"{ %b; } 2>&1 %b" % (b" && ".join(steps), b"& wait $!" if self._has_run_commands else b"")
                reply = await self._ask(script)
            if reply.status:
                raise OSError(f"cannot write in the sandbox: {reply.output.decode(errors='replace').strip()[-300:]}")

    async def read(self, path: str) -> bytes:
        where = quote(clean(absolute(path)))
        async with self._lock:
            reply = await self._ask(f"[ -f {where} ] && head -c {FILE_LIMIT + 1} {where} & wait $!")
        if reply.status:
            raise FileNotFoundError(path)
        if len(reply.output) > FILE_LIMIT:
            raise OSError(f"{path} is over {FILE_LIMIT >> 20} MB")
        return reply.output

    async def spawn(self, command: str, *, env: Mapping[str, str] | None = None) -> Process:
        log = f"/tmp/.{secrets.token_hex(4)}.log"
        async with self._lock:
            self._start_checking_limits()
            reply = await self._ask(f"{self._job(command, env, log)} echo $!")
        return _Spawned(self, int(reply.output or 0), log)

    async def terminal(self) -> BubblewrapTerminal:
        """Start a login shell on a new terminal. It has a command's limits, and lasts until `quiesce`."""
        async with self._lock:
            self._require_open()
            try:
                terminal = BubblewrapTerminal(self._pid, self._limits.output, self._status_of)
            except OSError as error:
                # A command may have taken every terminal, or the right to open one.
                if self._has_run_commands and self.alive:
                    raise NoShell(error.strerror) from error
                raise EpisodeFailure("sandbox", f"no terminal could be opened: {describe(error)}") from error
            self._start_checking_limits()
            self._terminals.append(terminal)
            # The shell is not the job itself, since the leader of a process group cannot begin a session.
            job = f"{self._prepare(_SHELL_VARIABLES)}; setsid -c {hooks.SHELL} <&1 2>&1; {hooks.REPORT_EXIT}"
            await self._ask(f"({job}) </dev/null 1<>{terminal.path} 3>&- &")
        return terminal

    async def relay(self, port: int) -> int:
        self._require_open()
        relay = Relay(port)
        self._relays.append(relay)
        return await relay.serve(await listen_inside(self._pid))

    async def quiesce(self) -> None:
        """End every process, and keep the files."""
        await self._status_of(_END_ALL)
        self._close_terminals()

    def core_share(self) -> CoreShare:
        return CoreShare(self.load)

    async def load(self) -> Load:
        """Measure the CPU use of the sandbox's processes."""
        return load_of(self._pid)

    async def recycle(self) -> bool:
        """Make the sandbox as new, for a fraction of the cost of starting one. If that fails, it must be closed."""
        if not self.alive or self._lock.locked() or self._relays:
            return False
        assert self._writer
        # Commands are forks of the driver, so it starts again to forget the check and the files.
        request = f"{_END_ALL}; exec /bin/bash --norc -c {quote(_DRIVER)} bash".encode()
        self._writer.write(b"%010d%b" % (len(request), request))
        try:
            async with asyncio.timeout(5):
                await self._reader.readuntil(b"ready\n")
        except (EOFError, OSError, asyncio.LimitOverrunError):
            return False
        self._close_terminals()
        if self._limit_check:
            self._limit_check.cancel()
        self._limit_check = None
        if not hostview.wipe(self._pid) or self._initial_state is None:
            return False
        return hostview.state(self._pid) == self._initial_state

    @property
    def _has_run_commands(self) -> bool:
        return self._limit_check is not None

    @property
    def alive(self) -> bool:
        return not self._closed and self._bwrap is not None and self._bwrap.poll() is None

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._limit_check:
            self._limit_check.cancel()
        for relay in self._relays:
            relay.close()
        self._close_terminals()
        if self._writer:
            self._writer.transport.abort()
        if self._output:
            asyncio.get_running_loop().remove_reader(self._output)
            os.close(self._output)
        if self._bwrap:
            if self._pid:
                self._signal(signal.SIGKILL)  # the kernel ends the namespace with its process 1, then bwrap exits
            elif self._bwrap.poll() is None:
                os.killpg(self._bwrap.pid, signal.SIGKILL)
            await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self._bwrap.wait))

    def _job(self, command: str, env: Mapping[str, str] | None, output: str) -> str:
        """Return shell code that starts `command` in the background, in a process group of its own."""
        # A fork would inherit the driver's `$$`.
        how = "exec bash -c" if "$$" in command else "eval --"
        return clean(f"({self._prepare(env)}; {how} {quote(command)}) </dev/null >{output} 2>&1 3>&- &")

    def _prepare(self, env: Mapping[str, str] | None) -> str:
        """Return shell code that gives a fork of the driver a command's limits, folder and variables."""
        variables = " ".join(quote(f"{name}={value}") for name, value in {"LANG": ENV["LANG"], **(env or {})}.items())
        return (
            f"set +m; unset _code; ulimit -c 0 -d {self._limits.memory_mb << 10} -u {jail.process_limit()}; "
            f"cd {WORKDIR} || exit; export {variables}"
        )

    def _close_terminals(self) -> None:
        while self._terminals:
            self._terminals.pop().close()

    async def _status_of(self, code: str) -> int:
        async with self._lock:
            return (await self._ask(code)).status

    async def _ask(self, code: str | bytes, timeout: float = _DRIVER_SECONDS) -> _Reply:
        """Have the driver evaluate `code`. The caller holds the lock."""
        self._require_open()
        assert self._writer
        mark = secrets.token_hex(8).encode()
        request = b'%b\nprintf "%b%%03d" $?' % (code.encode() if isinstance(code, str) else code, mark)
        self._writer.write(b"%010d%b" % (len(request), request))
        answer = asyncio.ensure_future(self._answer(mark))
        try:
            with suppress(TimeoutError):
                async with limit_by(timeout, self.core_share()):
                    await asyncio.wait([answer])
            timed_out = not answer.done()
        finally:  # on cancellation too: the files must still be there to grade
            await self._interrupt(answer)
        if reply := answer.result():
            return _Reply(reply.status, reply.output, timed_out)
        # The driver has died. That counts as the command's result, unless no command can have caused it.
        self._require_open()
        assert self._bwrap
        with suppress(subprocess.TimeoutExpired):  # it lets go of the socket a moment before it has a status
            await asyncio.to_thread(self._bwrap.wait, 5)
        status = self._bwrap.poll() or 0
        if not self._has_run_commands or status < 0 or (status == KILLED and not self._gave_up):
            raise EpisodeFailure("sandbox", "the sandbox was ended from outside")
        return _Reply(KILLED, b"", timed_out)

    async def _answer(self, mark: bytes) -> _Reply | None:
        try:
            printed = await self._reader.readuntil(mark)
            return _Reply(int(await self._reader.readexactly(3)), printed.removesuffix(mark))
        except (EOFError, OSError, ValueError, asyncio.LimitOverrunError):
            return None

    async def _interrupt(self, answer: asyncio.Future[_Reply | None]) -> None:
        """Until the driver answers, kill the command, then every process, and at last the driver itself."""
        try:
            for attempt in range(200):
                if answer.done():
                    return
                self._gave_up = attempt >= 150
                if self._gave_up or hostview.frozen(self._pid):
                    self._signal(signal.SIGKILL)
                else:
                    self._signal(signal.SIGUSR1 if attempt < 50 else signal.SIGUSR2)
                with suppress(TimeoutError):
                    async with time_limit(0.1):
                        await asyncio.wait([answer])
            raise EpisodeFailure("sandbox", "a command could not be ended")
        finally:
            answer.cancel()

    def _drain(self) -> bytes:
        with suppress(BlockingIOError):
            if not self._closed:
                return os.read(self._output, 1 << 20)
        return b""

    def _signal(self, number: int) -> None:
        if self._bwrap and self._bwrap.poll() is None:  # while bwrap lives, the pid is still the driver's
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def _start_checking_limits(self) -> None:
        if not self._limit_check:
            self._limit_check = asyncio.get_running_loop().call_later(_LIMIT_CHECK_SECONDS, self._check_limits)

    def _check_limits(self) -> None:
        if hostview.over_limits(self._pid, self._limits):
            self._signal(signal.SIGUSR2)
        self._limit_check = asyncio.get_running_loop().call_later(_LIMIT_CHECK_SECONDS, self._check_limits)

    def _require_open(self) -> None:
        if self._closed:
            raise EpisodeFailure("sandbox", "the sandbox is closed")


@dataclass
class _Spawned:
    sandbox: BubblewrapSandbox
    pid: int
    log: str
    result: Result | None = None

    async def wait(self) -> Result:
        while self.result is None:
            if await self.sandbox._status_of(f"kill -0 {self.pid}") == 0:
                await asyncio.sleep(0.05)
                continue
            code = await self.sandbox._status_of(f"wait {self.pid}")
            log = await self.sandbox.run(f"[ -f {self.log} ] && cat {self.log}", timeout=_DRIVER_SECONDS)
            self.result = self.result or Result(code, log.output, truncated=log.truncated)
        return self.result

    async def kill(self) -> None:
        if self.pid and not self.sandbox._closed:
            await self.sandbox._status_of(f"kill -9 -- -{self.pid}")
