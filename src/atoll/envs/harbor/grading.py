"""Grade an episode's steps in turn, and decide whose fault it is when the tests give no reward."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from atoll.core.errors import EpisodeFailure
from atoll.core.sandbox import Result
from atoll.envs.harbor.guard import Subject
from atoll.envs.harbor.reference import OpenTrial, Reference
from atoll.envs.harbor.reward import single_reward
from atoll.envs.harbor.task import Step
from atoll.envs.harbor.trial import Trial
from atoll.envs.harbor.verifier import VerifierReport

MAX_LISTED = 20  # An episode's `info` lists at most this many withheld paths, or signs of forgery.


@dataclass(frozen=True)
class Rules:
    """The settings that an episode needs from the recipe."""

    command_timeout: float
    agent_network: bool
    threshold: float
    reward_key: str | None
    variables: Mapping[str, str] = field(repr=False)  # the values of the recipe's `secrets`

    def passes(self, report: VerifierReport) -> bool:
        if not report.rewards:
            return False
        try:
            return single_reward(report.rewards, self.reward_key) >= self.threshold
        except ValueError:
            return False


class Outcome(NamedTuple):
    reward: float
    info: dict[str, Any]  # what is stored with the episode
    result: Result  # how the last tests ended


class Grading:
    """Tracks which step an episode is at, and the rewards of the steps before it."""

    def __init__(
        self, trial: Trial, rules: Rules, references: Callable[[], Awaitable[list[Reference]]], open_trial: OpenTrial
    ) -> None:
        self._trial = trial
        self._rules = rules
        self._references = references
        self._open_trial = open_trial
        self._steps = trial.task.steps
        self._index = 0
        self._is_over = False
        self._step_rewards: list[dict[str, float]] = []  # A step that scores 0 may have no keys.
        self._info: dict[str, Any] = {}
        self._last_result = Result(126, "")

    @property
    def step(self) -> Step:
        return self._steps[self._index]

    async def advance(self) -> bool:
        """Grade the current step, and begin the next. Return False if there is none, or the agent may not go on."""
        if self._is_over:
            return False
        rewards = await self._grade_step()
        self._step_rewards.append(rewards)
        falls_short = any(rewards.get(key, -math.inf) < least for key, least in self.step.min_rewards.items())
        self._is_over = not rewards or falls_short or self._index + 1 == len(self._steps)
        if self._is_over:
            return False
        self._index += 1
        try:
            await self._trial.begin(self.step)
        except EpisodeFailure as failure:
            if failure.kind != "environment":
                raise
            # Harbor leaves such a step out of the mean, so that an agent could keep its score by breaking the set-up.
            self._info["broke_setup"] = failure.detail
            self._is_over = True
            self._step_rewards.append({})
        return not self._is_over

    def outcome(self) -> Outcome:
        """Combine the steps' rewards into the episode's."""
        final = self._trial.task.config.multi_step_reward_strategy == "final"
        counted = self._step_rewards[-1:] if final else self._step_rewards
        keys = dict.fromkeys(key for rewards in counted for key in rewards)
        means = {key: sum(rewards.get(key, 0) for rewards in counted) / len(counted) for key in keys}
        info = dict(self._info)
        if means.keys() - {"reward"}:
            info["rewards"] = means
        if len(self._steps) > 1:
            info["steps"] = {step.name: rewards for step, rewards in zip(self._steps, self._step_rewards, strict=False)}
        try:
            reward = single_reward(means, self._rules.reward_key) if means and "forged" not in info else 0.0
        except ValueError as error:
            raise EpisodeFailure("grader", f"the verifier has no single reward, as {error}") from None
        return Outcome(reward, info, self._last_result)

    async def _grade_step(self) -> dict[str, float]:
        """Run the current step's tests. Return no rewards if the agent broke them or forged the result."""
        reference = (await self._references())[self._index]
        verifier = await self._trial.verifier(self.step)
        instructions = "\n".join(step.instruction for step in self._steps[: self._index + 1])

        def is_asked_for(subject: Subject) -> bool:
            if subject in reference.changed or verifier.guard.names_own_file(instructions, subject):
                return True
            # The instruction's words decide only if no solution that passes shows what the task needs.
            return not reference.access and verifier.guard.names(instructions, subject)

        report = await verifier.run(reference.access or await verifier.default_access(), is_asked_for)
        self._last_result = report.result
        if report.withheld:
            self._info["withheld"] = report.withheld[:MAX_LISTED]
        if report.rewards is None:
            proof = await self._prove_verifier_works(reference)
            self._info["broke_verifier"] = f"the verifier {report.problem}; {proof}"
            return {}
        if signs := sorted(report.signs - reference.signs):
            self._info["forged"] = "; ".join(signs[:MAX_LISTED])
            return {}
        return report.rewards

    async def _prove_verifier_works(self, reference: Reference) -> str:
        """Return the evidence that the agent, and not the task, broke the verifier. Or else raise `EpisodeFailure`."""
        await self._trial.machine.close()  # The episode is over, and this frees its share of the machine.
        async with self._open_trial(self._trial.task) as untouched:
            for step in self._steps[: self._index + 1]:
                with contextlib.suppress(EpisodeFailure):  # Its set-up may need the work of earlier steps.
                    await untouched.begin(step)
            verifier = await untouched.verifier(self.step)
            control = await verifier.run(reference.access or await verifier.default_access(), lambda subject: True)
        if control.rewards is not None:
            return "it works in an untouched sandbox"
        # Under `set -e`, many tests stop at their first failure and write nothing.
        if reference.access and control.problem.startswith("wrote no reward file"):
            return "it works after the reference solution"
        ending = control.result.output.strip()[-500:]
        detail = f"{control.problem}: {ending}" if ending else control.problem
        raise EpisodeFailure("grader", f"the verifier {detail}")
