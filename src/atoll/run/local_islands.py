"""The syncer and the other islands as processes on this machine, with their folders under `islands/`."""

import asyncio
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from typing import Self

import torch

from atoll.core.errors import RunError
from atoll.core.restarts import Death, keep_alive
from atoll.core.settings import is_url
from atoll.islands.settings import LOCAL_SECRET
from atoll.run.run import Run
from atoll.store.folder import ISLANDS
from atoll.store.objects import cache

RESTARTS = 3  # of a process that was killed
SAVE_SECONDS = 300  # for a process that is told to stop


class LocalIslands:
    """The run itself is island 0, and the only one that evaluates."""

    def __init__(self, run: Run) -> None:
        assert run.plan.recipe.islands
        self.run, self.settings, out = run, run.plan.recipe.islands, run.plan.recipe.out
        # The working folder of a run at a URL is removed when it ends, and the syncer's rounds must stay.
        self.folder = cache(ISLANDS, out) if is_url(out) else run.folder.path.absolute() / ISLANDS
        self.syncer = self.settings.syncer
        self.secret = "" if self.syncer else secrets.token_hex(32)
        self._spare = self.settings.count - self.settings.needed  # islands that the quorum can do without
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}

    async def __aenter__(self) -> Self:
        run, recipe = self.run, self.run.plan.recipe
        starts = [event["identity"] for event in run.folder.log.events if event["type"] == "start"]
        if len(starts) == 1 and is_url(recipe.out):  # what the cache has is of a run that was deleted
            shutil.rmtree(self.folder, ignore_errors=True)
        if not run.folder.has_trained and len(starts) > 1 and starts[-2] != starts[-1]:
            # Another recipe has taken the folder.
            for name in ["syncer", *range(1, starts[-2].get("islands", {}).get("count", 0))]:
                shutil.rmtree(self.folder / str(name), ignore_errors=True)
        (self.folder / "logs").mkdir(parents=True, exist_ok=True)
        async with AsyncExitStack() as stack:
            threads = await run.compute(torch.get_num_threads)
            share = max(1, threads // self.settings.count)
            await run.compute(torch.set_num_threads, share)
            stack.push_async_callback(run.compute, torch.set_num_threads, threads)
            variables, file = (
                {"OMP_NUM_THREADS": str(share), LOCAL_SECRET: self.secret, **recipe.hidden()},
                run.folder.path / "recipe.toml",
            )
            if not self.syncer:
                # The socket is ours, so a syncer that is started again has the same port.
                listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
                self.syncer, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
                words = ["syncer", str(file), "--folder", str(self.folder / "syncer"), "--fd", str(fd)]
                self._start("syncer", words, variables, fd)
            stack.push_async_callback(self._stop)
            no_eval = [f"envs.{n}.eval_tasks=" for n, env in enumerate(recipe.envs) if env.eval_tasks]
            for index in range(1, self.settings.count):
                words = ["train", str(file), f"out={recipe.out.rstrip('/')}/{ISLANDS}/{index}", *no_eval]
                words += [f"islands.index={index}", f"islands.syncer={self.syncer}", *["eval="] * bool(no_eval)]
                self._start(f"island {index}", words, variables | self._gpus(index))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def wait(self) -> None:
        """Until every island has finished."""
        if islands := [keeper for name, keeper in self._keepers.items() if name != "syncer"]:
            await self.run.unless_stopped(asyncio.wait(islands))

    def running(self) -> set[int]:
        """Return the islands whose processes have not ended."""
        return {index for index in range(1, self.settings.count) if not self._keepers[f"island {index}"].done()}

    def _gpus(self, index: int) -> dict[str, str]:
        """An equal share, if there are enough. Island 0 takes the first."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else [*map(str, range(torch.cuda.device_count()))]
        share = len(names) // self.settings.count
        return {"CUDA_VISIBLE_DEVICES": ",".join(names[index * share : (index + 1) * share])} if share else {}

    def _start(self, name: str, words: list[str], variables: dict[str, str], *fds: int) -> None:
        log = self.folder / "logs" / f"{name.replace(' ', '-')}.log"

        def spawn() -> None:
            with log.open("ab") as file:
                # In a session of its own, so that Ctrl-C reaches it only through us, and only once.
                self._processes[name] = subprocess.Popen(
                    [sys.executable, "-m", "atoll.cli.child", *words],
                    stdin=subprocess.PIPE,
                    stdout=file,
                    stderr=file,
                    env=os.environ | variables,
                    pass_fds=fds,
                    start_new_session=True,
                )

        async def live() -> Death | None:
            status = await _ended(self._processes[name])
            # Only a process that a signal killed is started again. One that failed would fail again.
            return Death(f"{name} got signal {-status}", is_final=status > 0) if status else None

        def replace(cause: str) -> None:
            self.run.record("replaced", part="process", cause=cause)
            spawn()

        async def keep() -> None:
            if await keep_alive(live, replace, RESTARTS + 1):
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                cause = f"{name} ended with status {self._processes[name].returncode}: {last_line} (see {log})"
                self._spare -= 1
                if name == "syncer" or self._spare < 0:
                    raise RunError(cause)
                self.run.record("lost", message=self.run.plan.recipe.redacted(cause))

        spawn()
        self._keepers[name] = self.run.tasks.create_task(keep())

    async def _stop(self) -> None:
        for keeper in self._keepers.values():
            keeper.cancel()
        for process in self._processes.values():
            process.terminate()  # an island saves
        deadline = time.monotonic() + SAVE_SECONDS
        try:
            for process in self._processes.values():
                await _ended(process, deadline)
        finally:
            for process in self._processes.values():
                process.kill()
                process.wait()


async def _ended(process: subprocess.Popen[bytes], deadline: float = float("inf")) -> int | None:
    while process.poll() is None and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    if process.stdin:
        process.stdin.close()
    return process.returncode
