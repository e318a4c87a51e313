"""Save a run's weights: checkpoints as it goes, and the exported model at the end."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from atoll.core.errors import LearnerLost
from atoll.envs.file.replies import end_id
from atoll.model.chat_files import write_stop_ids, write_template
from atoll.run.learners import trained_hash
from atoll.run.run import Interrupted, Run
from atoll.store.checkpoints import Checkpoint, Checkpoints
from atoll.store.exports import remove_export, write_export


class Saver:
    """Knows the last whole step, and saves it. `write` puts the learners' state into a checkpoint's folder."""

    def __init__(self, run: Run, write: Callable[[Path], None], resume: Checkpoint | None) -> None:
        self.run = run
        self.write = write
        self.step = resume.step if resume else 0
        self._first_step = self.step
        self._scheduler_state: dict[str, Any] | None = resume.state["tasks"] if resume else None
        self._updates = run.learners.updates  # the count of optimizer updates at the end of `step`
        size = run.learners.checkpoint_bytes()
        self.checkpoints = Checkpoints(run.folder.path / "checkpoints", run.plan.recipe.checkpoint, self.step, size)

    def note_step(self, step: int, scheduler_state: dict[str, Any]) -> None:
        """Note that the learners have finished `step`, so that it can be saved."""
        self.step = step
        self._scheduler_state = scheduler_state
        self._updates = self.run.learners.updates

    async def save_if_due(self) -> None:
        if self.checkpoints.due(self.step):
            await self.save()

    @asynccontextmanager
    async def saving_on_error(self) -> AsyncIterator[None]:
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
        """Write a checkpoint, unless this step has one. `again` is for weights that changed within the step."""
        if again or self.step > self.checkpoints.step:
            state = {"tasks": self._scheduler_state}
            seconds = await self.run.compute(self.checkpoints.save, self.step, state, self.write)
            self.run.record("checkpoint", step=self.step, seconds=seconds)

    async def export(self) -> None:
        """Write the actor to `model/`, and with `lora.merge`, the base model with the adapter to `merged/`."""
        run = self.run
        lora = run.plan.recipe.lora
        model = run.folder.path / "model"
        merged = run.folder.path / "merged"

        def write() -> None:
            self._export_to(model, merged=False)
            if lora and lora.merge:
                self._export_to(merged, merged=True)
            else:
                remove_export(merged, like=model)  # an earlier finish may have left one

        await run.compute(write)
        served = run.rollouts.samplers["train"].weights
        if served and served.version >= self.step:
            run.record("model", step=served.version, hash=served.hash)
        else:
            run.record("model", step=self.step, hash=await run.compute(trained_hash, run.learners.actor))

    def _export_to(self, folder: Path, merged: bool) -> None:
        plan = self.run.plan
        renderer = plan.renderer
        with write_export(folder) as draft:
            self.run.learners.actor.export(draft, merged)
            # A learner copies the base model's files, which may describe another chat format than the one trained.
            if plan.recipe.chat.template:
                write_template(draft, renderer.source, renderer.decode([end_id(renderer)]))
            write_stop_ids(draft, renderer.stop_ids, plan.model)
