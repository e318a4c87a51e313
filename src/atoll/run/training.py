"""A training run: what comes before the loop, the loop's stages, and what comes after it."""

import time
from contextlib import closing, suppress
from functools import partial
from itertools import cycle

from atoll.algorithms import replay
from atoll.algorithms.explanations import mark_untrained
from atoll.algorithms.followups import Followup
from atoll.core.errors import UserError
from atoll.core.records import Episode
from atoll.report.rollout_metrics import summarise
from atoll.rollout.followups import open_followups
from atoll.rollout.scheduler import Batch, Scheduler
from atoll.rollout.stalls import Mastered
from atoll.run import step
from atoll.run.best import BestKeeper
from atoll.run.evaluation import Evaluator
from atoll.run.islands import open_optimizer
from atoll.run.loop import Stages, loop
from atoll.run.metrics import StepMetrics
from atoll.run.overlap import Overlap, can_overlap
from atoll.run.run import Run
from atoll.run.saving import Saver
from atoll.run.seen_tasks import TrainingTasks
from atoll.run.step import RunOptimizer, StepSamples
from atoll.store.checkpoints import Checkpoint
from atoll.tasks.curriculum import Curriculum


class Training(Stages):
    def __init__(
        self,
        run: Run,
        scheduler: Scheduler,
        optimizer: RunOptimizer,
        saver: Saver,
        evaluator: Evaluator,
        best: BestKeeper,
    ) -> None:
        self.run = run
        self.scheduler = scheduler
        self.optimizer = optimizer
        self.saver = saver
        self.evaluator = evaluator
        self.best = best
        self.tasks = TrainingTasks(run.plan)
        self.step = saver.step  # the number of steps done, which is the version of the learner's weights
        self.replay = _restored_replay(run, self.step)
        self._started = 0.0  # when the current step began
        self._collected = 0.0  # when its batch was complete
        self._unrecorded: list[Episode] = []  # the episodes of that batch, until they are stored

    async def collect(self) -> Batch | None:
        if self.step >= self.run.plan.recipe.steps or self.optimizer.should_stop(self.step):
            return None
        self._started = time.monotonic()
        overlap = Overlap(self.run) if can_overlap(self.run.plan.recipe) else None
        try:
            batch = await self.run.unless_stopped(self.scheduler.take(self.step, overlap))
        except Mastered as end:
            name = f"train-{self.step:08d}-mastered"
            account = self.scheduler.tally()
            episodes = self.scheduler.unbatched()
            mark_untrained(episodes, "training had ended")
            self.run.record("mastered", episodes, name, step=self.step, message=str(end), account=account)
            return None
        self._collected = time.monotonic()
        self._unrecorded = batch.episodes
        return batch

    async def assign_credit(self, batch: Batch) -> StepSamples:
        replayed = []
        if self.replay:
            self.replay.note(self.step + 1, batch.episodes)
            replayed = self.replay.choose()
        # The publisher holds the lock on the weights, and runs `step.assign_credit` on the learner's thread.
        work = partial(step.assign_credit, self.run.learners, batch.groups, self.run.learners.credit, replayed)
        return await self.run.publisher.begin_step(work)

    async def train(self, samples: StepSamples) -> StepMetrics:
        # Likewise for `step.train`, which the optimizer calls. On an island, the outer sync follows it.
        metrics = await self.run.publisher.finish_step(partial(self.optimizer.step, samples, self.step))
        self.step += 1
        return metrics

    async def publish(self) -> None:
        await self.run.publisher.publish_if_due()

    def record(self, batch: Batch, metrics: StepMetrics) -> None:
        self.saver.note_step(self.step, batch.state)
        self._unrecorded = []
        reasons = metrics.skipped_batches or [metrics.skipped]
        for group, reason in zip(batch.groups, cycle(reasons)):  # the groups go to the mini-batches in turn
            if reason:
                mark_untrained(group, reason)
        self.run.record(
            "step",
            batch.episodes,
            f"train-{self.step:08d}",
            step=self.step,
            account=batch.account,
            fingerprints=self.tasks.fingerprints(batch.episodes),
            **metrics.as_event(),
            seconds=time.monotonic() - self._started,
            rollout_seconds=self._collected - self._started,
            **summarise(batch.episodes, self.run.plan.budget("train", 0)),
        )

    def unstored(self) -> tuple[int, list[Episode]]:
        """Return the number of the step that is under way, and the episodes that have ended and are not stored."""
        return self.step + 1, self._unrecorded + self.scheduler.unbatched()

    async def save(self) -> None:
        await self.saver.save_if_due()

    async def evaluate(self) -> None:
        await self.evaluator.if_due(self.step)
        await self.best.update(self.evaluator.step_in_background)


async def run_training(run: Run, resume: Checkpoint | None) -> None:
    """Evaluate the base model, train from the start or from `resume`, save the result, and evaluate that."""
    publisher = run.publisher
    evaluator = Evaluator(run)
    first_step = resume.step if resume else 0
    async with open_optimizer(run, resume) as optimizer, open_followups(run.rollouts, run.folder.path) as followups:
        if not resume and (inherited := TrainingTasks(run.plan).inherited()):
            run.record("inherited", **inherited)
        await evaluator.base_policy(resumes=bool(resume))
        if resume:
            await publisher.change(first_step, partial(run.learners.load, resume.path))
        await publisher.publish("train")
        await optimizer.start(first_step, resume)
        await evaluator.if_due(first_step)

        saver = Saver(run, optimizer.save, resume)
        best = BestKeeper(saver)
        await best.update(evaluator.step_in_background)
        async with saver.saving_on_error():
            with closing(_scheduler(run, followups, resume)) as scheduler:
                training = Training(run, scheduler, optimizer, saver, evaluator, best)
                with run.storing_on_error(training.unstored):
                    await loop(training)
            weights_changed = await optimizer.finish(training.step)
            await publisher.publish("train")

        await saver.save(again=weights_changed)
        await saver.export(finished=True)
        await evaluator.now()
        await best.update()
        saver.write_cards(finished=True)


def _restored_replay(run: Run, last_step: int) -> replay.Replay | None:
    limit = run.plan.recipe.algorithm.replay
    if not limit:
        return None
    restored = replay.Replay(limit, run.rollouts.family_of)
    for event in run.folder.log.live():
        if event["type"] == "step" and last_step - replay.STEPS < event["step"] <= last_step:
            with suppress(UserError):  # the checkpoint is whole, and the report names the lost file
                restored.note(event["step"], run.folder.read(event["file"], event["sha256"]))
    return restored


def _scheduler(run: Run, followups: list[Followup], resume: Checkpoint | None) -> Scheduler:
    recipe = run.plan.recipe
    state = resume.state["tasks"] if resume else None
    curriculum = None
    if recipe.algorithm.curriculum:
        curriculum = Curriculum(run.rollouts.mix.order, state["curriculum"] if state else None)
    return Scheduler(
        run.rollouts.training_group,
        run.pools["train"],
        size=recipe.algorithm.tasks_per_step,
        max_lag=recipe.max_lag,
        publish_every=recipe.publish_every,
        steps=recipe.steps,
        followups=followups,
        review=recipe.algorithm.build_review(),
        repeatable=recipe.repeatable,
        mixture=run.rollouts.mix.mixture,
        child_weight=recipe.algorithm.weight_of_children,
        curriculum=curriculum,
        state=state,
    )
