"""Run the syncer and the other islands as processes on this machine, with their folders under `islands/`."""

import asyncio
import os
import secrets
import shutil
import socket
import sys
from contextlib import AsyncExitStack
from typing import Self

import torch

from atoll.core.errors import RunError
from atoll.core.processes import Child
from atoll.core.restarts import Death, keep_alive
from atoll.core.settings import is_url
from atoll.islands.settings import LOCAL_SECRET
from atoll.run.run import Run
from atoll.store.folder import ISLANDS
from atoll.store.objects import cache

MAX_RESTARTS = 3  # for each process that is killed
SAVE_SECONDS = 300  # how long a process has to save after SIGTERM


class LocalIslands:
    """The run itself is island 0, and the only one that evaluates."""

    def __init__(self, run: Run) -> None:
        assert run.plan.recipe.islands
        self.run = run
        self.settings = run.plan.recipe.islands
        out = run.plan.recipe.out
        # The working folder of a run at a URL is removed when it ends, and the syncer's rounds must stay.
        self.folder = cache(ISLANDS, out) if is_url(out) else run.folder.path.absolute() / ISLANDS
        self.syncer = self.settings.syncer
        self.secret = "" if self.syncer else secrets.token_hex(32)
        self._losses_allowed = self.settings.count - self.settings.needed  # islands that the quorum can do without
        self._children: dict[str, Child] = {}
        self._supervisors: dict[str, asyncio.Task[None]] = {}

    async def __aenter__(self) -> Self:
        run = self.run
        recipe = run.plan.recipe
        self._remove_stale_folders()
        (self.folder / "logs").mkdir(parents=True, exist_ok=True)
        async with AsyncExitStack() as stack:
            threads = await run.compute(torch.get_num_threads)
            share = max(1, threads // self.settings.count)
            await run.compute(torch.set_num_threads, share)
            stack.push_async_callback(run.compute, torch.set_num_threads, threads)
            variables = {"OMP_NUM_THREADS": str(share), LOCAL_SECRET: self.secret, **recipe.hidden()}
            recipe_file = str(run.folder.path / "recipe.toml")
            objects_variables, objects_fds = stack.enter_context(recipe.objects.for_child())
            if not self.syncer:
                # The socket is ours, so a syncer that is started again has the same port.
                listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
                self.syncer = f"http://127.0.0.1:{listener.getsockname()[1]}"
                fd = listener.fileno()
                arguments = ["syncer", recipe_file, "--folder", str(self.folder / "syncer"), "--fd", str(fd)]
                self._start("syncer", arguments, variables, fd)
            stack.push_async_callback(self._stop)
            for index in range(1, self.settings.count):
                arguments = ["train", recipe_file, *self._overrides(index)]
                self._start(
                    f"island {index}", arguments, variables | objects_variables | self._gpus(index), *objects_fds
                )
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def wait(self) -> None:
        """Wait until every island has finished."""
        if islands := [task for name, task in self._supervisors.items() if name != "syncer"]:
            await self.run.unless_stopped(asyncio.wait(islands))

    def running(self) -> set[int]:
        """Return the islands whose processes have not ended."""
        return {index for index in range(1, self.settings.count) if not self._supervisors[f"island {index}"].done()}

    def _remove_stale_folders(self) -> None:
        run = self.run
        starts = [event["identity"] for event in run.folder.log.events if event["type"] == "start"]
        if len(starts) == 1 and is_url(run.plan.recipe.out):  # whatever the cache has is from a run that was deleted
            shutil.rmtree(self.folder, ignore_errors=True)
        if not run.folder.has_trained and len(starts) > 1 and starts[-2] != starts[-1]:
            # Another recipe has taken the folder.
            for name in ["syncer", *range(1, starts[-2].get("islands", {}).get("count", 0))]:
                shutil.rmtree(self.folder / str(name), ignore_errors=True)

    def _overrides(self, index: int) -> list[str]:
        """Return the settings in which island `index` differs from island 0."""
        recipe = self.run.plan.recipe
        no_eval = [f"envs.{number}.eval_tasks=" for number, env in enumerate(recipe.envs) if env.eval_tasks]
        overrides = [f"out={recipe.out.rstrip('/')}/{ISLANDS}/{index}", *no_eval]
        overrides += [f"islands.index={index}", f"islands.syncer={self.syncer}"]
        if no_eval:
            overrides.append("eval=")
        return overrides

    def _gpus(self, index: int) -> dict[str, str]:
        """Return the variable that gives an island an equal share of the GPUs, if there are enough for that."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else [str(number) for number in range(torch.cuda.device_count())]
        share = len(names) // self.settings.count
        return {"CUDA_VISIBLE_DEVICES": ",".join(names[index * share : (index + 1) * share])} if share else {}

    def _start(self, name: str, arguments: list[str], variables: dict[str, str], *fds: int) -> None:
        """Run the atoll command with `arguments`, and start it again whenever it is killed."""
        log = self.folder / "logs" / f"{name.replace(' ', '-')}.log"

        def spawn() -> None:
            command = [sys.executable, "-m", "atoll", *arguments]
            self._children[name] = Child(command, log=log, env=os.environ | variables, pass_fds=fds)

        async def live() -> Death | None:
            child = self._children[name]
            status = await child.wait()
            child.close()
            # Only a process that a signal killed is started again. One that failed would fail again.
            return Death(f"{name} got signal {-status}", is_final=status > 0) if status else None

        def replace(cause: str) -> None:
            self.run.record("replaced", part="process", cause=cause)
            spawn()

        async def supervise() -> None:
            if await keep_alive(live, replace, MAX_RESTARTS + 1):
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                cause = f"{name} ended with status {self._children[name].status}: {last_line} (see {log})"
                self._losses_allowed -= 1
                if name == "syncer" or self._losses_allowed < 0:
                    raise RunError(cause)
                self.run.record("lost", message=self.run.plan.recipe.redacted(cause))

        spawn()
        self._supervisors[name] = self.run.tasks.create_task(supervise())

    async def _stop(self) -> None:
        for task in self._supervisors.values():
            task.cancel()
        children = self._children.values()
        for child in children:
            child.process.terminate()  # the rest of its group is spared, since an island needs it to save
        try:
            await asyncio.gather(*(child.wait(SAVE_SECONDS) for child in children))
        finally:
            for child in children:
                child.close()
