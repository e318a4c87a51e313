"""The one loop. Synchronous training is `max_lag = 0`, and evaluation is the loop without a learner."""

import time

from atoll.report.statistics import summarise
from atoll.run.checkpoints import Checkpoint, Checkpoints
from atoll.run.run import Interrupted, Run
from atoll.run.scheduler import Scheduler
from atoll.run.update import Learners


async def train(run: Run, learners: Learners, resume: Checkpoint | None) -> None:
    recipe, algorithm, actor = run.plan.recipe, run.plan.recipe.algorithm, learners.actor

    async def publish(version: int) -> None:
        await run.publish(await run.compute(actor.publish, version))

    async def save() -> None:
        if step > checkpoints.step:
            seconds = await run.compute(checkpoints.save, step, state, learners.save)
            run.record("checkpoint", step=step, seconds=seconds)

    # The base policy is measured first, and again on a resume that changed what is evaluated.
    if not resume or not run.has_evaluated(0):
        await publish(0)
        await run.evaluate(0)
    step, state = (resume.step, {"tasks": resume.state["tasks"]}) if resume else (0, {"tasks": None})
    if resume:
        await run.compute(learners.load, resume.path)
        await publish(step)
    checkpoints = Checkpoints(run.folder.path / "checkpoints", recipe.checkpoint, step, learners.checkpoint_bytes())
    scheduler = Scheduler(
        run.training_group,
        run.pool,
        size=algorithm.tasks_per_step,
        max_lag=recipe.max_lag,
        steps=recipe.steps,
        drop_equal=getattr(algorithm, "drop_equal_groups", False),
        state=state["tasks"],
    )

    try:
        while step < recipe.steps:
            started = time.monotonic()
            batch = await run.unless_stopped(scheduler.take(step))
            state, sampled = {"tasks": batch.state}, time.monotonic()
            facts = await run.compute(learners.step, batch.groups, step)
            step += 1
            await publish(step)
            timing = {"seconds": time.monotonic() - started, "rollout_seconds": sampled - started}
            facts |= summarise(batch.episodes) | timing
            run.record("step", batch.episodes, f"train-{step:08d}", step=step, account=batch.account, **facts)
            if checkpoints.due(step):
                await save()
    except Interrupted:
        scheduler.stop()
        await save()
        raise
    finally:
        scheduler.stop()

    await save()
    await run.export(actor)
    await run.evaluate(step)
