"""`doctor --probe`: a few real steps, to see what there is to learn, at which rate, and how long it takes."""

import asyncio
import datetime
import math
import random
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from atoll.algorithms.base import Algorithm
from atoll.algorithms.credit import constant, reward
from atoll.algorithms.trees import call_hook, trainable
from atoll.cli.doctor.learning_rate import check_rate, divergence_after, trial_rate
from atoll.config.plan import Plan
from atoll.config.recipe import EvalSettings, Recipe
from atoll.core.records import Check, Episode, Event
from atoll.placement.sampler_choice import choose_sampler
from atoll.report.findings import episodes, rewards
from atoll.report.findings.history import History
from atoll.report.rollout_metrics import summarise
from atoll.rollout.groups import PlannedEpisode
from atoll.rollout.scheduler import Draw
from atoll.run import step
from atoll.run.api import launch_and_wait
from atoll.run.run import Run
from atoll.store.folder import RunFolder

Groups = list[list[Episode]]
# Steps are timed until there are this many, or they have taken this long.
TIMED_STEPS = 3
TIMED_SECONDS = 60.0
# An environment's groups are run this many at a time, until rewards differ or there are enough to say that none will.
GROUPS_AT_ONCE = 8


class SampledStep(NamedTuple):
    groups: Groups  # those that can be trained on
    rollouts: float  # seconds
    publication: float  # seconds


def probe_recipe(recipe: Recipe) -> list[Check]:
    """Return the checks that `atoll doctor --probe` adds. The probe runs as one island, and leaves nothing behind."""
    checks: list[Check] = []

    async def probe(run: Run) -> None:
        checks.extend(await Probe(run, recipe.algorithm).checks())

    with tempfile.TemporaryDirectory(prefix="atoll-probe-") as scratch:
        algorithm = recipe.algorithm.model_copy(update={"lr": trial_rate(recipe.algorithm.lr), "lr_warmup": 0})
        changes = {"out": f"{scratch}/run", "algorithm": algorithm, "islands": None, "eval": EvalSettings()}
        plan = Plan.make(recipe.model_copy(update=changes), ("train",))
        # The probe has the sampler that the whole recipe would get.
        changes["sampler"] = choose_sampler(replace(plan, recipe=recipe)).recipe.sampler
        plan = replace(plan, recipe=recipe.model_copy(update=changes))
        with RunFolder.claim(Path(plan.recipe.out)) as folder:
            launch_and_wait(plan, folder, [], None, lambda launch: launch.run(probe, trains=True))
    return checks


class Probe:
    """All rollouts come before the first update, so that each is of the model as it was given."""

    def __init__(self, run: Run, algorithm: Algorithm) -> None:
        self.run = run
        self.recipe = run.plan.recipe
        self.algorithm = algorithm  # as the user gave it. The run's has the trial's learning rate.
        self.groups: Groups = []  # all that have been run
        self._drawn_by_set = [0] * len(run.rollouts.mix.mixture.weights)
        # A real step runs its rollouts `concurrency` at a time, so the time of that many can be scaled to all.
        groups_at_once = math.ceil(self.recipe.concurrency / self.algorithm.group_size)
        self.tasks_per_step = min(self.algorithm.tasks_per_step, max(groups_at_once, self.algorithm.mini_batches))

    async def checks(self) -> list[Check]:
        await self.run.publisher.publish("train")
        await self._sample_step()  # not timed, since it compiles kernels
        steps = [await self._sample_step()]
        while len(steps) < TIMED_STEPS and sum(sampled.rollouts for sampled in steps) < TIMED_SECONDS / 2:
            steps.append(await self._sample_step())
        draws_per_group = self._draws_per_trained_group()  # before the groups below, which a step would not draw
        envs = sorted({env for env, _ in self.run.plan.tasks["train"]})
        signals = [await self._check_signal(env) for env in envs]

        # The first update is not timed either, since it makes the optimizer's state.
        rate = await self.run.publisher.use(self._trial_step)
        updates: list[float] = []
        for sampled in steps:
            if sum(updates) < TIMED_SECONDS / 2:
                # A row with no advantage costs nothing, and a step of such rows would say little of a run that learns.
                every_row = draws_per_group > 1 or not self._count_with_signal(sampled.groups)
                updates.append(await self.run.publisher.use(partial(self._train, sampled.groups, every_row)))
        return [*signals, *self._warnings(), *rate, self._check_time(steps, updates, draws_per_group)]

    async def _sample_step(self) -> SampledStep:
        started = time.monotonic()
        finished = await self._run_groups([self._next_group() for _ in range(self.tasks_per_step)])
        sampled = time.monotonic()
        # The weights are the same, but the samplers take them and empty their caches as in a real step.
        publisher = self.run.publisher
        await publisher.change(publisher.version + 1, lambda: None)
        await publisher.publish_if_due()
        return SampledStep(self._usable(finished), sampled - started, time.monotonic() - sampled)

    def _trial_step(self) -> list[Check]:
        """Train on a step's worth of groups, and recommend a learning rate from how far that moves the policy."""
        groups = self._usable(self.groups)
        across_tasks = self.algorithm.compares_across_tasks
        with_signal = [group for group in groups if self._count_with_signal(groups if across_tasks else [group])]
        trained = with_signal[: min(self.tasks_per_step, len(groups) // 2)] if self.algorithm.needs_rewards else []
        if len(trained) < self.algorithm.mini_batches:
            self._train(groups[: self.tasks_per_step], train_every_row=True)
            return []
        names = {group[0].group for group in trained}
        others = [group for group in groups if group[0].group not in names]
        divergence = divergence_after(self.run.learners, others, partial(self._train, trained, train_every_row=False))
        return check_rate(self.algorithm, divergence)

    def _usable(self, groups: Groups) -> Groups:
        return [kept for kept in map(self._trainable, groups) if kept]

    def _next_group(self) -> list[PlannedEpisode]:
        task_set = self.run.rollouts.mix.mixture.furthest_behind(self._drawn_by_set)
        return self.run.rollouts.training_group(Draw.next_from(task_set, self._drawn_by_set))

    async def _run_groups(self, planned: Sequence[list[PlannedEpisode]]) -> Groups:
        pool = self.run.pools["train"]
        ended = asyncio.Semaphore(0)
        jobs = [pool.submit(member.run, ended.release) for group in planned for member in group]

        async def wait() -> None:
            for _ in jobs:
                await ended.acquire()
                pool.check()

        await self.run.unless_stopped(wait())
        groups = [[member.episode for member in group] for group in planned]
        await asyncio.gather(*(self.run.rollouts.judges.rank(group) for group in groups))
        hooks = self.algorithm.user_hooks()  # they may change rewards
        for group in groups:
            for hook in hooks:
                if kept := trainable(group):
                    call_hook(hook, kept)
        self.groups += groups
        return groups

    def _trainable(self, group: list[Episode]) -> list[Episode]:
        if self.algorithm.needs_rewards:
            return trainable(group)
        return [episode for episode in group if episode.status == "ok"]

    def _train(self, groups: Groups, train_every_row: bool) -> float:
        """Train on the groups as a step after any warm-up would, and return the seconds that it took."""
        started = time.monotonic()
        learners = self.run.learners
        credit = constant if train_every_row and self.algorithm.needs_rewards else learners.credit
        if groups:
            step.train(learners, step.assign_credit(learners, groups, credit), learners.warmup_steps)
        return time.monotonic() - started

    def _count_with_signal(self, groups: Groups) -> int:
        """Return how many of the groups have a reward that differs from those that it is compared with."""
        distinct = [{reward(episode) for episode in group if episode.reward is not None} for group in groups]
        if self.algorithm.compares_across_tasks:
            return len(groups) if len(set().union(*distinct)) > 1 else 0
        return sum(len(values) > 1 for values in distinct)

    def _draws_per_trained_group(self) -> float:
        if not self.algorithm.replaces_equal_groups:
            return 1
        return len(self.groups) / max(1, self._count_with_signal(self.groups))

    async def _check_signal(self, env: int) -> Check:
        """Check that the environment gives the algorithm something to learn from."""
        name = self.recipe.env_names[env]
        label = f"signal in {name}"
        groups = await self._enough_groups(env)
        if not self.algorithm.needs_rewards:
            if any(episode.status == "ok" for group in groups for episode in group):
                return Check(label, True, f"{self.algorithm.name} needs no rewards")
            return Check(label, False, "every episode failed")

        summary = self._summary(groups)
        if not summary["groups"]:
            return Check(label, False, f"all {summary['episodes']} episodes failed")
        with_signal = self._count_with_signal(groups)
        if not with_signal:
            detail = rewards.explain(self._history, "no_signal", "No signal", [summary], name).message
            if self.recipe.hints or self.recipe.taste or self.algorithm.credit:
                return Check(label, True, f"{detail} Hints, a judge or your own credit may yet give one.")
            return Check(label, False, detail)
        where = "among" if self.algorithm.compares_across_tasks else f"within {with_signal} of"
        means = f"mean reward {summary['reward']:.2f}, success {summary['success']:.2f}"
        return Check(label, True, f"rewards differ {where} {len(groups)} groups; {means}")

    async def _enough_groups(self, env: int) -> Groups:
        """Return the environment's groups, after running more until there are enough to judge its rewards."""
        name = self.recipe.env_names[env]
        tasks = [index for index, (task_env, _) in enumerate(self.run.plan.tasks["train"]) if task_env == env]
        order = random.Random(self.recipe.seed).sample(tasks, min(len(tasks), 2 * rewards.MIN_GROUPS))
        while True:
            groups = [group for group in self.groups if group[0].env == name]
            if groups and not self.algorithm.needs_rewards:
                return groups
            needed = GROUPS_AT_ONCE if self._count_with_signal(groups) else rewards.MIN_GROUPS
            if len(groups) >= needed:
                return groups
            next_multiple = (len(groups) // GROUPS_AT_ONCE + 1) * GROUPS_AT_ONCE
            size = self.algorithm.group_size
            planned = [
                self.run.rollouts.group("train", order[n % len(order)], f"probe-{env}-{n}", size, "probe", n)
                for n in range(len(groups), next_multiple)
            ]
            await self._run_groups(planned)

    def _warnings(self) -> list[Check]:
        """Report failed episodes and limits that were met. These checks pass, since a run can learn despite them."""
        summaries = [self._summary(self.groups)]
        findings = [
            *episodes.failures(self._history, "the probe", summaries),
            *episodes.limits(self._history, "the probe", summaries),
        ]
        return [Check(finding.code, True, finding.message) for finding in findings]

    def _check_time(self, steps: list[SampledStep], updates: list[float], draws_per_group: float) -> Check:
        scale = self.algorithm.tasks_per_step / self.tasks_per_step
        rollouts = median(sampled.rollouts for sampled in steps) * scale * draws_per_group
        learner = median(updates) * scale + median(sampled.publication for sampled in steps)
        # With a lag the two overlap, but on a CPU they share its cores.
        overlap = self.recipe.max_lag > 0 and self._history.start["device"] != "cpu"
        total = max(rollouts, learner) if overlap else rollouts + learner
        detail = f"about {total:.1f} s: {rollouts:.1f} s of rollouts and {learner:.1f} s in the learner"
        if scale > 1:
            detail += f", scaled from {self.tasks_per_step} of its {self.algorithm.tasks_per_step} tasks"
        whole_run = datetime.timedelta(seconds=round(total * self.recipe.steps))
        return Check("step time", True, f"{detail}; {whole_run} for {self.recipe.steps} steps, without evaluations")

    def _summary(self, groups: Groups) -> Event:
        """Summarise the groups as a `step` event would."""
        members = [episode for group in groups for episode in group]
        return {"type": "step", **summarise(members, self.run.plan.budget("train", 0))}

    @property
    def _history(self) -> History:
        return History(self.run.folder.log.events)
