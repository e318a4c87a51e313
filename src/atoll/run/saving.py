"""Save a run's weights: checkpoints as it goes, and the exported model at the end."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from atoll.config.models import is_rebuilt, write_chat_format
from atoll.core.errors import Interrupted, LearnerLost
from atoll.core.settings import is_url
from atoll.model.saving import name_base_model
from atoll.report.card import model_card
from atoll.run.learners import trained_hash
from atoll.run.run import Run
from atoll.store.cards import write_card
from atoll.store.checkpoints import Checkpoint, Checkpoints, best_steps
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
        self.checkpoints.spared = set(best_steps(run.folder.log.live()).values())

    def note_step(self, step: int, scheduler_state: dict[str, Any]) -> None:
        """Note that the learners have finished `step`, so that it can be saved."""
        self.step = step
        self._scheduler_state = scheduler_state
        self._updates = self.run.learners.updates

    async def spare(self, candidate: int | None) -> None:
        """Let retention spare the best checkpoint, and that of the step `candidate`, which may yet become the best."""
        spared = set(best_steps(self.run.folder.log.live()).values())
        if candidate:
            spared.add(candidate)
        if spared != self.checkpoints.spared:
            self.checkpoints.spared = spared
            await self.run.compute(self.checkpoints.prune)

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
                    await self.export(finished=False)
            raise

    async def save(self, again: bool = False) -> None:
        """Write a checkpoint, unless this step has one. `again` is for weights that changed within the step."""
        if again or self.step > self.checkpoints.step:
            state: dict[str, Any] = {"tasks": self._scheduler_state}
            if self.run.plan.recipe.chat.template:  # so that the checkpoint can be served once that file is gone
                state["chat_template"] = self.run.plan.renderer.source
            seconds = await self.run.compute(self.checkpoints.save, self.step, state, self.write)
            self.run.record("checkpoint", step=self.step, seconds=seconds)

    async def export(self, finished: bool) -> None:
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
        self.write_cards(finished)

    def write_cards(self, finished: bool) -> None:
        """Write the card of each exported model. `finished` says that nothing is left to do but to evaluate it."""
        folder, lora = self.run.folder, self.run.plan.recipe.lora
        events = folder.log.live()
        if finished:  # a report has a verdict only after this event, which is the last thing that a run writes
            events.append({"type": "stop", "reason": "finished"})
        card = partial(model_card, folder.name, folder.file("recipe.toml"), events, self.step)
        if lora and lora.merge:
            write_card(folder.path / "merged", card(is_adapter=False))
        write_card(folder.path / "model", card(is_adapter=bool(lora)))

    def _export_to(self, folder: Path, merged: bool) -> None:
        plan = self.run.plan
        with write_export(folder) as draft:
            self.run.learners.actor.export(draft, merged)
            write_chat_format(draft, plan.renderer)
            # peft cannot load a run, a checkpoint or an adapter as a base model, so it gets the whole model.
            is_local_run = plan.parent is not None and not is_url(plan.recipe.model.name)
            if plan.recipe.lora and not merged and (is_local_run or is_rebuilt(plan.model)):
                name_base_model(draft, plan.model)
