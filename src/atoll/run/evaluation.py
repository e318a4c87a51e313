"""Evaluation: the loop without a learner, on the held-out tasks. It stores episodes as it goes, so that it resumes."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Any

from atoll.core.errors import Interrupted, RunError
from atoll.core.records import Episode
from atoll.rollout.crashes import Crashes, explain
from atoll.rollout.held_out import SAVE_SECONDS, HeldOutScheduler, results, stored_groups
from atoll.rollout.scheduler import Batch
from atoll.run.held_out_rows import score_rows
from atoll.run.loop import Stages, loop
from atoll.run.metrics import StepMetrics
from atoll.run.run import Run
from atoll.run.seen_tasks import duplicate_marks
from atoll.store.checkpoints import Checkpoint
from atoll.store.folder import PART


class Evaluation(Stages):
    """One pass over the held-out tasks, with the weights that the evaluation's samplers serve."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.samplers = run.rollouts.samplers["eval"]
        assert self.samplers.weights
        self.weights = self.samplers.weights
        self.name = f"eval-{self.weights.version:08d}-{len(run.folder.log.events)}"
        # A stored part of an evaluation is used again only if its event has these same fields.
        self.key = {"step": self.weights.version, "weights": self.weights.hash, "settings": run.plan.evaluation_hash}
        self.started = time.monotonic()
        stored = stored_groups(run.folder, self.key)
        self.resumed = len(stored)
        self.scheduler = HeldOutScheduler(run.rollouts, run.pools["eval"], self.name, stored)
        self._crashes = Crashes()
        self._interrupted = False
        self._show_progress()

    @property
    def weights_changed(self) -> bool:
        """True if a replica was replaced, and the new one could only be given newer weights."""
        return bool(self.samplers.weights and self.samplers.weights.hash != self.weights.hash)

    async def collect(self) -> Batch | None:
        if self._interrupted:
            raise Interrupted
        try:
            await self.run.unless_stopped(self.scheduler.wait(SAVE_SECONDS, self._on_episode))
        except Interrupted:
            self._interrupted = True  # raised again once what has finished is recorded
        if not self.scheduler.episodes_left and not self._interrupted:
            return None
        tasks = self.scheduler.take_finished()
        groups = [self.scheduler.groups[index] for index in tasks]
        return Batch(groups, [episode for group in groups for episode in group], state={"tasks": tasks})

    def record(self, batch: Batch, metrics: StepMetrics) -> None:
        if batch.episodes and not self.weights_changed:
            name = f"{self.name}-part-{len(self.run.folder.log.events)}"
            self.run.record(PART, batch.episodes, name, **self.key, **batch.state)

    def unstored(self) -> tuple[int, list[Episode]]:
        return self.weights.version, self.scheduler.ended

    async def finish(self) -> list[Episode]:
        """Record the whole evaluation, and return its episodes."""
        plan = self.run.plan
        # What is left in the cache would make the next step differ from that of a resumed run.
        await self.samplers.forget()
        groups = [group for _, group in sorted(self.scheduler.groups.items())]
        episodes = [episode for group in groups for episode in group]
        self.run.record(
            "eval",
            episodes,
            self.name,
            **self.key,
            **results(plan, groups, duplicate_marks(plan)),
            resumed=self.resumed,
            seconds=time.monotonic() - self.started,
        )
        if all(episode.failure for episode in episodes):
            raise RunError(f"every held-out episode failed, such as: {explain(episodes[0])}")
        return episodes

    def _on_episode(self, episode: Episode) -> None:
        plan = self.run.plan
        # A large evaluation must not keep a broken grader from stopping the run. Hints may yet rescue a weak policy.
        if self.weights.version == 0 and plan.tasks["train"] and not plan.recipe.hints:
            self._crashes.note_rewards([episode])
            self._crashes.count_before_first_grade([episode])
        self._show_progress()

    def _show_progress(self) -> None:
        total = len(self.scheduler.groups) * self.run.plan.recipe.eval.samples
        left = self.scheduler.episodes_left
        if left:
            progress = {"type": "evaluating", "step": self.weights.version, "done": total - left, "total": total}
            self.run.watcher(progress, ())


class Evaluator:
    """Decides when to evaluate, and skips what the event log has already for the same weights and settings."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.plan = run.plan
        self.episodes: list[Episode] = []  # of the last evaluation that was waited for
        self._background: asyncio.Task[None] | None = None
        self._background_step = 0

    @property
    def step_in_background(self) -> int | None:
        """The step whose weights are being evaluated while training goes on, if any."""
        return self._background_step if self._background and not self._background.done() else None

    async def base_policy(self, resumes: bool) -> None:
        """Evaluate the policy before training. A resume does so again only if it has changed what is evaluated."""
        if not resumes or not self._is_done(0):
            await self.now()

    async def if_due(self, step: int) -> None:
        every = self.plan.recipe.eval.every
        if every and step % every == 0 and 0 < step < self.plan.recipe.steps and not self._is_done(step):
            await self.now(in_background=bool(self.plan.recipe.eval.sampler))

    async def now(self, again: bool = False, in_background: bool = False) -> None:
        """Evaluate the learner's weights. `in_background` needs samplers that training does not use."""
        run, plan = self.run, self.plan
        version = run.publisher.version
        if self._background:
            await run.unless_stopped(asyncio.wait([self._background]))
        if plan.rows and (again or not self._is_scored(version)):
            measures = await run.publisher.use(partial(score_rows, run.learners, plan))
            run.record("held_out", step=version, settings=plan.evaluation_hash, measures=measures)
            await run.publisher.publish_if_due()
        if not plan.tasks["eval"]:
            return
        await run.publisher.publish("eval")
        served = run.rollouts.samplers["eval"].weights
        assert served
        if not again and self._is_done(served.version, served.hash):
            return
        if in_background:
            self._background_step = served.version
            self._background = run.tasks.create_task(self._evaluate_in_background())
        else:
            self.episodes = await self._evaluate()

    async def _evaluate(self) -> list[Episode]:
        while True:
            evaluation = Evaluation(self.run)
            with self.run.storing_on_error(evaluation.unstored):
                await loop(evaluation)
            if not evaluation.weights_changed:
                return await evaluation.finish()

    async def _evaluate_in_background(self) -> None:
        with suppress(Interrupted):  # training is interrupted too, and must not be cancelled before it has saved
            await self._evaluate()

    def _is_done(self, step: int, weights: str | None = None) -> bool:
        if self.plan.tasks["eval"] and not self.run.folder.evaluation(step, self.plan.evaluation_hash, weights):
            return False
        return self._is_scored(step)

    def _is_scored(self, step: int) -> bool:
        """Return whether the held-out rows of a file, if there are any, have been scored with this step's weights."""
        if not self.plan.rows:
            return True
        wanted = {"type": "held_out", "step": step, "settings": self.plan.evaluation_hash}
        for event in reversed(self.run.folder.log.live()):
            if wanted.items() <= event.items():
                return True
            if event["type"] == "synced" and event["step"] == step > 0:
                return False  # the islands' last round changes the weights within a step
        return False


async def run_evaluation(run: Run, checkpoint: Checkpoint | None, baseline: dict[str, Any] | None) -> None:
    """`atoll eval` measures the base policy, unless `baseline` has its figures, and then the checkpoint."""
    evaluator = Evaluator(run)
    if not baseline:
        await evaluator.now()
    elif not run.folder.evaluation(0, run.plan.evaluation_hash):  # an interrupted evaluation has it already
        run.record("eval", **baseline)
    if checkpoint:
        step = max(checkpoint.step, 1)  # an island may hold the others' weights at step 0
        loaded = await run.publisher.change(step, partial(run.learners.load_policy, checkpoint.path))
        await run.publisher.publish_if_due()
        run.record("loaded", step=step, checkpoint=str(checkpoint.path), **loaded)
        await evaluator.now(again=True)
    if evaluator.episodes and all(episode.crash or episode.failure for episode in evaluator.episodes):
        raise RunError(f"no held-out episode was graded. The first error was {explain(evaluator.episodes[0])}")
