"""What a run keeps of its weights: checkpoints as it goes, and the model at the end."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from atoll.core.errors import LearnerLost
from atoll.run.learners import trained_hash
from atoll.run.run import Interrupted, Run
from atoll.store.checkpoints import Checkpoint, Checkpoints
from atoll.store.exports import remove_export, write_export


class Saver:
    """`write` puts the learners in a checkpoint's folder."""

    def __init__(self, run: Run, write: Callable[[Path], None], resume: Checkpoint | None) -> None:
        self.run, self.write = run, write
        self.step = self._first_step = resume.step if resume else 0
        self.tasks: dict[str, Any] | None = resume.state["tasks"] if resume else None
        self._updates = run.learners.updates  # as of `step`
        folder, size = run.folder.path / "checkpoints", run.learners.checkpoint_bytes()
        self.checkpoints = Checkpoints(folder, run.plan.recipe.checkpoint, self.step, size)

    def reached(self, step: int, tasks: dict[str, Any]) -> None:
        """`tasks` is the scheduler's state as of that step."""
        self.step, self.tasks, self._updates = step, tasks, self.run.learners.updates

    async def save_if_due(self) -> None:
        if self.checkpoints.due(self.step):
            await self.save()

    @asynccontextmanager
    async def however_it_ends(self) -> AsyncIterator[None]:
        """Save the training that was done if the block is interrupted or fails."""
        try:
            yield
        except Interrupted:
            await self.save()
            raise
        except LearnerLost:
            raise  # its weights went with it
        except BaseException:
            # If saving fails too, as on a full disk, the first error is the one to report.
            with suppress(Exception):
                # After a part of a step, a resume would train that part twice.
                if self.run.learners.updates == self._updates and self.run.folder.step == self.step:
                    await self.save()
            with suppress(Exception):
                if self.step > self._first_step:
                    await self.export()
            raise

    async def save(self, again: bool = False) -> None:
        if again or self.step > self.checkpoints.step:
            seconds = await self.run.compute(self.checkpoints.save, self.step, {"tasks": self.tasks}, self.write)
            self.run.record("checkpoint", step=self.step, seconds=seconds)

    async def export(self) -> None:
        run, lora = self.run, self.run.plan.recipe.lora
        model, merged = run.folder.path / "model", run.folder.path / "merged"

        def write() -> None:
            with write_export(model) as draft:
                run.learners.actor.export(draft, False)
            if lora and lora.merge:
                with write_export(merged) as draft:
                    run.learners.actor.export(draft, True)
            else:
                remove_export(merged, like=model)  # an earlier finish may have left one

        await run.compute(write)
        served = run.rollouts.samplers["train"].weights
        if served and served.version >= self.step:
            run.record("model", step=served.version, hash=served.hash)
        else:
            run.record("model", step=self.step, hash=await run.compute(trained_hash, run.learners.actor))
