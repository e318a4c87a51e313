"""Keep the checkpoint that does best on held-out tasks. `report/best.py` has the rule that chooses it."""

from atoll.core.records import Event
from atoll.report.best import choosing_rows, evaluations_by_step, is_better
from atoll.run.saving import Saver
from atoll.store.checkpoints import best_steps, folder_name
from atoll.tasks.leaks import fingerprint


class BestKeeper:
    """Records a `best` event once a better checkpoint is on disk. Until then, retention spares the one before it."""

    def __init__(self, saver: Saver) -> None:
        self.saver = saver
        self.run = saver.run
        plan, folder = self.run.plan, self.run.folder
        self.kind = "eval" if plan.tasks["eval"] else "held_out"
        steps = best_steps(folder.log.live())
        # Tinker deletes all but the latest of its saved states.
        is_allowed = plan.recipe.checkpoint.best is not False and not plan.recipe.tinker
        self.is_on = is_allowed and bool(plan.recipe.eval.every or steps)
        self.step = steps.get(plan.evaluation_hash)
        if self.step and folder_name(self.step) not in folder.kept_checkpoints():
            self.step = None  # it was replaced by a checkpoint that was then damaged, or the user has deleted it

    async def update(self, evaluating: int | None = None) -> None:
        """Take note of new evaluations. `evaluating` is the step of one that is still running in the background."""
        if not self.is_on:
            return
        saver = self.saver
        best = self._best_evaluation()
        if best and best["step"] != self.step:
            if best["step"] == saver.step:
                await saver.save()
            self._record(best)
        if evaluating == saver.step:  # its result comes when the learner has other weights
            await saver.save()
        await saver.spare(evaluating)

    def _best_evaluation(self) -> Event | None:
        """Return the best evaluation among those whose weights are in a checkpoint, or still in the learner."""
        run = self.run
        evaluations = evaluations_by_step(run.folder.log.live(), self.kind, run.plan.evaluation_hash)
        best = evaluations.get(self.step) if self.step else None
        for step, evaluation in sorted(evaluations.items()):
            has_weights = step == self.saver.step or self.saver.checkpoints.has(step)
            if step > (self.step or 0) and has_weights and (not best or is_better(evaluation, best)):
                best = evaluation
        return best

    def _record(self, best: Event) -> None:
        tasks = self.run.plan.comparable_held_out()
        rows = choosing_rows(best) if self.kind == "eval" else list(range(len(tasks)))
        fingerprints = sorted({fingerprint(tasks[row]) for row in rows})
        self.run.record("best", step=best["step"], settings=best["settings"], rows=rows, fingerprints=fingerprints)
        self.step = best["step"]
