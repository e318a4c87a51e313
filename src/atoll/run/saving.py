"""What a run keeps of its weights: checkpoints as it goes, and the model at the end."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from atoll.run.run import Run
from atoll.run.store.checkpoints import Checkpoint, Checkpoints
from atoll.storage.files import remove_folder, write_folder


class Saver:
    """`write` puts the learners in a checkpoint's folder."""

    def __init__(self, run: Run, write: Callable[[Path], None], resume: Checkpoint | None) -> None:
        self.run, self.write = run, write
        self.step = resume.step if resume else 0
        self.tasks: dict[str, Any] | None = resume.state["tasks"] if resume else None
        folder, size = run.folder.path / "checkpoints", run.learners.checkpoint_bytes()
        self.checkpoints = Checkpoints(folder, run.plan.recipe.checkpoint, self.step, size)

    async def reached(self, step: int, tasks: dict[str, Any]) -> None:
        """Save if that is due. `tasks` is the scheduler's state as of that step."""
        self.step, self.tasks = step, tasks
        if self.checkpoints.due(step):
            await self.save()

    async def save(self, again: bool = False) -> None:
        if again or self.step > self.checkpoints.step:
            seconds = await self.run.compute(self.checkpoints.save, self.step, {"tasks": self.tasks}, self.write)
            self.run.record("checkpoint", step=self.step, seconds=seconds)

    async def export(self) -> None:
        run = self.run

        def write(name: str) -> None:
            with write_folder(run.folder.path / name) as draft:
                run.learners.actor.export(draft, name == "merged")

        lora, served = run.plan.recipe.lora, run.rollouts.samplers["train"].weights
        assert served
        remove_folder(run.folder.path / "merged")  # an earlier finish may have left one
        for name in ["model", "merged"] if lora and lora.merge else ["model"]:
            await run.compute(write, name)
        run.record("model", step=served.version, hash=served.hash)
