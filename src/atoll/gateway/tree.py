"""One rollout's tree of episodes: it opens children within the limits, and gives each its own success."""

import asyncio
import math
from dataclasses import dataclass, field, replace

from atoll.core.blame import blame
from atoll.core.delegation import CannotDelegate, DelegationSettings, Subtask
from atoll.core.errors import EpisodeFailure, LimitReached
from atoll.core.records import Episode
from atoll.core.sampling import Completion, Request, Sampler, derive_seed


@dataclass
class Tree:
    """It is also the children's sampler: the root's, within the tokens that they share."""

    root: Episode
    sampler: Sampler
    limits: DelegationSettings | None
    in_turn: bool = False  # siblings work one after another, so that a run can repeat
    out_of_time: bool = False  # the agent goes on running, and its model calls are refused
    _spent: int = 0
    _promised: dict[asyncio.Future[None], int] = field(default_factory=dict)

    def may_delegate(self, parent: Episode) -> bool:
        return self.limits is not None and parent.depth < self.limits.max_depth

    def open(self, parent: Episode, prompt: str) -> Episode:
        """Raises `CannotDelegate`."""
        number = sum(node.parent == parent.id for node in self.root.descendants)
        if not (limits := self.limits):
            raise CannotDelegate("delegation is off: the recipe has no [agent.delegation]")
        if not self.may_delegate(parent):
            raise CannotDelegate("no deeper delegation is allowed: do it yourself")
        if number >= limits.max_children:
            raise CannotDelegate(f"the limit of {limits.max_children} sub-tasks is reached")
        if limits.max_tokens and self._spent >= limits.max_tokens:
            raise CannotDelegate(f"the sub-tasks have used their {limits.max_tokens} tokens")
        if not prompt.strip():
            raise CannotDelegate("the sub-task is empty")
        child = Episode(f"{parent.id}.{number}", parent.task_id, parent.group, parent.env, parent.split)
        child.seed, child.task_hash = derive_seed(parent.seed, "child", number), parent.task_hash
        child.prompt, child.parent, child.depth = prompt[-500:], parent.id, parent.depth + 1
        child.parent_turn = len(parent.turns) - 1 if parent.turns else None
        self.root.descendants.append(child)
        return child

    async def generate(self, request: Request) -> Completion:
        if not (most := self.limits and self.limits.max_tokens):
            return await self.sampler.generate(request)
        # Calls that are running may yet use all that they were allowed.
        while self._promised and self._spent + sum(self._promised.values()) + request.max_tokens > most:
            await asyncio.wait(self._promised, return_when=asyncio.FIRST_COMPLETED)
        if self._spent >= most:
            raise LimitReached("tokens", f"the sub-tasks have used their {most} tokens")
        done = asyncio.get_running_loop().create_future()
        self._promised[done] = min(request.max_tokens, most - self._spent)
        try:
            completion = await self.sampler.generate(replace(request, max_tokens=self._promised[done]))
            self._spent += len(completion.ids)
            return completion
        finally:
            del self._promised[done]
            done.set_result(None)


async def judge(child: Episode, subtask: Subtask, answer: str) -> None:
    """The environment's word replaces the agent's. Raises `EpisodeFailure`."""
    try:
        score = await subtask.root.judge(subtask.prompt, answer, child)
        if score is not None and not math.isfinite(score):
            raise ValueError(f"the score of a sub-task must be a finite number or None, not {score!r}")
    except EpisodeFailure:
        raise
    except (Exception, SystemExit) as error:
        raise blame("grader", error) from error
    if score is not None:
        child.reward, child.info = float(score), {"judge": "environment"}


def settle(root: Episode, threshold: float, trust_agent: bool = True) -> None:
    """Once the root is graded: a child that nobody judged shares its outcome.

    An agent inside the sandbox is not trusted to judge, since the model's commands can read its key. Nor is a
    harness, which may hand its key to a sandbox of its own.
    """
    for child in root.descendants:
        if child.reward is None or (child.info == {"judge": "agent"} and not trust_agent):
            child.reward, child.info = root.reward, {"judge": "root"}
        child.success = child.reward is not None and child.reward >= threshold
