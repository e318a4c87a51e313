"""`doctor --probe`: a few real steps that move no weights, to see what there is to learn and how long it takes."""

import asyncio
import datetime
import math
import random
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from atoll.algorithms.credit import constant, reward
from atoll.algorithms.trees import ask, trainable
from atoll.config.plan import Plan
from atoll.config.recipe import EvalSettings, Recipe
from atoll.core.records import Check, Episode, Event
from atoll.report.findings import episodes, rewards
from atoll.report.findings.history import History
from atoll.report.statistics import summarise
from atoll.rollout.groups import Play
from atoll.rollout.scheduler import Draw
from atoll.run import step
from atoll.run.api import launch_and_wait
from atoll.run.run import Run
from atoll.store.folder import RunFolder

Groups = list[list[Episode]]
# Steps are timed until there are this many, or they have taken this long.
STEPS, SECONDS = 3, 60.0
GROUPS = 8  # of each environment at a time, until one has a signal or there are enough to say that it has none


def probe_recipe(recipe: Recipe) -> list[Check]:
    """What `atoll doctor --probe` adds. It runs as one island, and leaves nothing behind."""
    found: list[Check] = []

    async def look(run: Run) -> None:
        found.extend(await Probe(run).checks())

    with tempfile.TemporaryDirectory(prefix="atoll-probe-") as scratch:
        # At a rate of 0 an update costs the same, and every rollout is of the model as it was given.
        still = recipe.algorithm.model_copy(update={"lr": 0.0})
        changes = {"out": f"{scratch}/run", "algorithm": still, "islands": None, "eval": EvalSettings()}
        plan = Plan.make(recipe.model_copy(update=changes), ("train",))
        with RunFolder.claim(Path(plan.recipe.out)) as folder:
            launch_and_wait(plan, folder, [], None, lambda launch: launch.run(look, trains=True))
    return found


@dataclass
class Probe:
    run: Run
    groups: Groups = field(default_factory=list)

    def __post_init__(self) -> None:
        self.recipe, self.algorithm = self.run.plan.recipe, self.run.plan.recipe.algorithm
        self._drawn = [0] * len(self.run.rollouts.mixture.weights)
        # A step takes its rollouts `concurrency` at a time, so one such wave tells the time of all.
        wave = max(math.ceil(self.recipe.concurrency / self.algorithm.group_size), self.algorithm.mini_batches)
        self.size = min(self.algorithm.tasks_per_step, wave)

    async def checks(self) -> list[Check]:
        await self.run.publisher.publish("train")
        await self._step(every_row=True)  # the first compiles kernels and makes the optimizer's state
        times = [await self._step()]
        while len(times) < STEPS and sum(map(sum, times)) < SECONDS:
            times.append(await self._step())
        slower = self._redraws()
        homes = sorted({env for env, _ in self.run.plan.tasks["train"]})
        return [*[await self._signal(env) for env in homes], *self._warnings(), self._time(times, slower)]

    async def _play(self, groups: Sequence[list[tuple[Episode, Play]]]) -> Groups:
        pool, ended = self.run.pools["train"], asyncio.Semaphore(0)
        jobs = [pool.submit(play, ended.release) for group in groups for _, play in group]

        async def wait() -> None:
            for _ in jobs:
                await ended.acquire()
                pool.check()

        await self.run.unless_stopped(wait())
        played = [[episode for episode, _ in group] for group in groups]
        for group, hook in product(played, self.algorithm.own_hooks()):  # it may change rewards
            if kept := trainable(group):
                ask(hook, kept)
        self.groups += played
        return played

    def _draw(self) -> Draw:
        return Draw.first(self.run.rollouts.mixture.due(self._drawn), self._drawn)

    async def _step(self, every_row: bool = False) -> tuple[float, float, float]:
        """The seconds of its rollouts, its update and its publication."""
        run, started = self.run, time.monotonic()
        played = await self._play([run.rollouts.drawn(self._draw()) for _ in range(self.size)])
        graded = trainable if self.algorithm.needs_rewards else lambda group: [e for e in group if e.status == "ok"]
        groups, sampled = [*filter(None, map(graded, played))], time.monotonic()
        # A row with no advantage costs nothing, and a step of such rows would say little of a run that learns.
        every_row |= self._redraws() > 1 or not self._varied(groups)
        learned = await run.publisher.change(run.publisher.version + 1, partial(self._learn, groups, every_row))
        await run.publisher.publish_if_due()
        return sampled - started, learned, time.monotonic() - sampled - learned

    def _learn(self, groups: Groups, every_row: bool) -> float:
        learners, started = self.run.learners, time.monotonic()
        credit = constant if every_row and self.algorithm.needs_rewards else learners.credit
        if groups:
            step.train(learners, step.assign_credit(learners, groups, credit), learners.warmup_steps)
        return time.monotonic() - started

    def _varied(self, groups: Groups) -> int:
        """How many have a reward that differs from what it is compared with."""
        scores = [{reward(e) for e in group if e.reward is not None} for group in groups]
        if self.algorithm.name in rewards.ACROSS_TASKS:
            return len(groups) * (len(set().union(*scores)) > 1)
        return sum(len(each) > 1 for each in scores)

    def _redraws(self) -> float:
        """The groups that are sampled for each that is trained."""
        return len(self.groups) / max(1, self._varied(self.groups)) if self.algorithm.redraws else 1

    def _summary(self, groups: Groups) -> Event:
        return {"type": "step", **summarise([e for group in groups for e in group], self.run.plan.budget("train", 0))}

    async def _signal(self, env: int) -> Check:
        name, label = self.recipe.env_names[env], f"signal in {self.recipe.env_names[env]}"
        tasks = [index for index, (home, _) in enumerate(self.run.plan.tasks["train"]) if home == env]
        order = random.Random(self.recipe.seed).sample(tasks, min(len(tasks), 2 * rewards.ENOUGH))
        while True:
            own = [group for group in self.groups if group[0].env == name]
            if not self.algorithm.needs_rewards and own:
                graded = any(episode.status == "ok" for group in own for episode in group)
                told = f"{self.algorithm.name} needs no rewards" if graded else "every episode failed"
                return Check(label, graded, told)
            if len(own) >= (GROUPS if self._varied(own) else rewards.ENOUGH):
                break
            group, size = partial(self.run.rollouts.group, "train"), self.algorithm.group_size
            numbers = range(len(own), len(own) + GROUPS - len(own) % GROUPS)
            await self._play([group(order[n % len(order)], f"probe-{env}-{n}", size, "probe", n) for n in numbers])
        summary = self._summary(own)
        if not summary["groups"]:
            return Check(label, False, f"all {summary['episodes']} episodes failed")
        if not (varied := self._varied(own)):
            told = rewards.explain(self._history, "no_signal", "None", [summary], name).message
            helped = bool(self.recipe.hints or self.recipe.taste or self.algorithm.credit)
            return Check(label, helped, told + " Hints, a judge or your own credit may yet give one." * helped)
        across = self.algorithm.name in rewards.ACROSS_TASKS
        told = f"rewards differ {'among' if across else f'within {varied} of'} {len(own)} groups"
        return Check(label, True, f"{told}; mean reward {summary['reward']:.2f}, success {summary['success']:.2f}")

    @property
    def _history(self) -> History:
        return History(self.run.folder.log.events)

    def _warnings(self) -> list[Check]:
        """They fail nothing, since a run can learn despite them."""
        facts: list[Any] = [self._history, "the probe", [self._summary(self.groups)]]
        found = [*episodes.failures(*facts), *episodes.limits(*facts)]
        return [Check(each.code, True, each.message) for each in found]

    def _time(self, times: list[tuple[float, float, float]], slower: float) -> Check:
        recipe, scale = self.recipe, self.algorithm.tasks_per_step / self.size
        rollouts, learner, publication = map(median, zip(*times, strict=True))
        rollouts, learner = rollouts * scale * slower, learner * scale + publication
        # With a lag they overlap, but on a CPU they share its cores.
        overlap = recipe.max_lag and self._history.start["device"] != "cpu"
        seconds = max(rollouts, learner) if overlap else rollouts + learner
        told = f"about {seconds:.1f} s: {rollouts:.1f} s of rollouts and {learner:.1f} s in the learner"
        told += f", scaled from {self.size} of its {self.algorithm.tasks_per_step} tasks" * (scale > 1)
        whole = datetime.timedelta(seconds=round(seconds * recipe.steps))
        return Check("step time", True, f"{told}; {whole} for {recipe.steps} steps, without evaluations")
