"""The delegation tree of one rollout: open child episodes within the limits, and give each a reward."""

import asyncio
import math
from dataclasses import dataclass, field, replace

from atoll.core.blame import blame
from atoll.core.delegation import CannotDelegate, DelegationSettings, Subtask
from atoll.core.errors import EpisodeFailure, LimitReached
from atoll.core.records import Episode
from atoll.core.sampling import Completion, Request, Sampler, derive_seed


@dataclass
class DelegationTree:
    """A root episode and its descendants.

    It is also the children's `Sampler`: it calls the root's sampler, within the token limit that all children share.
    """

    root: Episode
    sampler: Sampler
    limits: DelegationSettings | None
    in_turn: bool = False  # siblings work one after another, so that a run can repeat
    out_of_time: bool = False  # the agent goes on running, and its model calls are refused
    _tokens_spent: int = 0
    _reserved: dict[asyncio.Future[None], int] = field(default_factory=dict)  # the `max_tokens` of each running call

    def may_delegate(self, parent: Episode) -> bool:
        return self.limits is not None and parent.depth < self.limits.max_depth

    def open(self, parent: Episode, prompt: str) -> Episode:
        """Add a child episode for the sub-task `prompt`. Raises `CannotDelegate`."""
        number = sum(node.parent == parent.id for node in self.root.descendants)
        limits = self.limits
        if not limits:
            raise CannotDelegate("delegation is off: the recipe has no [agent.delegation]")
        if not self.may_delegate(parent):
            raise CannotDelegate("no deeper delegation is allowed: do it yourself")
        if number >= limits.max_children:
            raise CannotDelegate(f"the limit of {limits.max_children} sub-tasks is reached")
        if limits.max_tokens and self._tokens_spent >= limits.max_tokens:
            raise CannotDelegate(f"the sub-tasks have used their {limits.max_tokens} tokens")
        if not prompt.strip():
            raise CannotDelegate("the sub-task is empty")
        child = Episode(f"{parent.id}.{number}", parent.task_id, parent.group, parent.env, parent.split)
        child.seed = derive_seed(parent.seed, "child", number)
        child.task_hash = parent.task_hash
        child.prompt = prompt[-500:]
        child.parent = parent.id
        child.depth = parent.depth + 1
        child.parent_turn = len(parent.turns) - 1 if parent.turns else None
        self.root.descendants.append(child)
        return child

    async def generate(self, request: Request) -> Completion:
        limit = self.limits.max_tokens if self.limits else None
        if not limit:
            return await self.sampler.generate(request)
        # Calls that are running may yet use all that they were allowed.
        while self._reserved and self._tokens_spent + sum(self._reserved.values()) + request.max_tokens > limit:
            await asyncio.wait(self._reserved, return_when=asyncio.FIRST_COMPLETED)
        if self._tokens_spent >= limit:
            raise LimitReached("tokens", f"the sub-tasks have used their {limit} tokens")
        done = asyncio.get_running_loop().create_future()
        self._reserved[done] = min(request.max_tokens, limit - self._tokens_spent)
        try:
            completion = await self.sampler.generate(replace(request, max_tokens=self._reserved[done]))
            self._tokens_spent += completion.token_count
            return completion
        finally:
            del self._reserved[done]
            done.set_result(None)


async def judge(child: Episode, subtask: Subtask, answer: str) -> None:
    """Let the environment score a child. Its score replaces any that the agent gave. Raises `EpisodeFailure`."""
    try:
        score = await subtask.root.judge(subtask.prompt, answer, child)
        if score is not None and not math.isfinite(score):
            raise ValueError(f"the score of a sub-task must be a finite number or None, not {score!r}")
    except EpisodeFailure:
        raise
    except (Exception, SystemExit) as error:
        raise blame("grader", error) from error
    if score is not None:
        child.reward = float(score)
        child.info = {"judge": "environment"}


def finalize_children(root: Episode, threshold: float, trust_agent: bool = True) -> None:
    """Give the graded root's reward to each child that nobody judged, and set every child's `success`.

    An agent inside the sandbox is not trusted to judge, since the model's commands can read its key. Nor is a
    harness, which may pass its key to a sandbox of its own.
    """
    for child in root.descendants:
        if child.reward is None or (child.info == {"judge": "agent"} and not trust_agent):
            child.reward = root.reward
            child.info = {"judge": "root"}
        child.success = child.reward is not None and child.reward >= threshold
