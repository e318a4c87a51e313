"""Grade an episode's steps in turn, and decide whose fault it is when the tests give no reward."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from atoll.core.errors import EpisodeFailure
from atoll.core.sandbox import Result
from atoll.envs.harbor.guard import Subject
from atoll.envs.harbor.reference import OpenTrial, Reference
from atoll.envs.harbor.reward import single_reward
from atoll.envs.harbor.task import Step
from atoll.envs.harbor.trial import Trial
from atoll.envs.harbor.verifier import Verdict

MOST_LISTED = 20  # of the withheld paths, in an episode's `info`


@dataclass(frozen=True)
class Rules:
    """What the recipe says about an episode."""

    command_timeout: float
    agent_network: bool
    threshold: float
    reward_key: str | None
    variables: Mapping[str, str] = field(repr=False)

    def passes(self, verdict: Verdict) -> bool:
        with contextlib.suppress(ValueError):
            return bool(verdict.rewards) and single_reward(verdict.rewards or {}, self.reward_key) >= self.threshold
        return False


class Grading:
    def __init__(
        self, trial: Trial, rules: Rules, references: Callable[[], Awaitable[list[Reference]]], open_trial: OpenTrial
    ) -> None:
        self._trial, self._rules, self._references, self._open_trial = trial, rules, references, open_trial
        self._steps = trial.task.steps
        self._index = 0
        self._is_over = False
        self._rewards: list[dict[str, float]] = []  # of each step that was graded. One that scores 0 may have no keys
        self._info: dict[str, Any] = {}
        self._result = Result(126, "")  # of the last tests

    @property
    def step(self) -> Step:
        return self._steps[self._index]

    async def advance(self) -> bool:
        """Grade the current step, and begin the next. Returns False if there is none, or it may not be reached."""
        if self._is_over:
            return False
        rewards = await self._grade_step()
        self._rewards.append(rewards)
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
            self._info["broke_setup"], self._is_over = failure.detail, True
            self._rewards.append({})
        return not self._is_over

    def outcome(self) -> tuple[float, dict[str, Any], Result]:
        """The episode's reward, what to store with it, and how the last tests ended."""
        final = self._trial.task.config.multi_step_reward_strategy == "final"
        counted = self._rewards[-1:] if final else self._rewards
        keys = dict.fromkeys(key for rewards in counted for key in rewards)
        means = {key: sum(rewards.get(key, 0) for rewards in counted) / len(counted) for key in keys}
        info = dict(self._info)
        if means.keys() - {"reward"}:
            info["rewards"] = means
        if len(self._steps) > 1:
            info["steps"] = {step.name: rewards for step, rewards in zip(self._steps, self._rewards, strict=False)}
        try:
            reward = single_reward(means, self._rules.reward_key) if means and "forged" not in info else 0.0
        except ValueError as error:
            raise EpisodeFailure("grader", f"the verifier has no single reward, as {error}") from None
        return reward, info, self._result

    async def _grade_step(self) -> dict[str, float]:
        reference = (await self._references())[self._index]
        verifier = await self._trial.verifier(self.step)
        instructions = "\n".join(step.instruction for step in self._steps[: self._index + 1])

        def is_asked_for(subject: Subject) -> bool:
            if subject in reference.changed or verifier.guard.names_own_file(instructions, subject):
                return True
            # Only without a solution that passes must the instruction's words decide.
            return not reference.access and verifier.guard.names(instructions, subject)

        verdict = await verifier.run(reference.access or await verifier.default_access(), is_asked_for)
        self._result = verdict.result
        if verdict.withheld:
            self._info["withheld"] = verdict.withheld[:MOST_LISTED]
        if verdict.rewards is None:
            self._info["broke_verifier"] = f"the verifier {verdict.problem}; {await self._why_not_its_fault(reference)}"
            return {}
        if signs := sorted(verdict.signs - reference.signs):
            self._info["forged"] = "; ".join(signs[:MOST_LISTED])
            return {}
        return verdict.rewards

    async def _why_not_its_fault(self, reference: Reference) -> str:
        """Say how the verifier is known to work. Raises `EpisodeFailure` if it is not."""
        await self._trial.machine.close()  # the episode is over, and this frees its share of the machine
        async with self._open_trial(self._trial.task) as untouched:
            for step in self._steps[: self._index + 1]:
                with contextlib.suppress(EpisodeFailure):  # it may need the work of the steps before it
                    await untouched.begin(step)
            verifier = await untouched.verifier(self.step)
            control = await verifier.run(reference.access or await verifier.default_access(), lambda subject: True)
        if control.rewards is not None:
            return "it works in an untouched sandbox"
        # Under `set -e`, many tests stop at their first failure and write nothing.
        if reference.access and control.problem.startswith("wrote no reward file"):
            return "it works after the reference solution"
        ending = control.result.output.strip()[-500:]
        raise EpisodeFailure("grader", f"the verifier {control.problem}" + (f": {ending}" if ending else ""))
