"""An episode in which the policy explores the workspace and proposes a task. Attempts at that task give the reward."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean, pvariance
from typing import Any

from atoll.core.environment import Grade, Observation, RunTrials, Session
from atoll.core.hints import with_hint
from atoll.core.records import Episode, Task
from atoll.core.sandbox import Sandbox
from atoll.envs.actions import tool
from atoll.envs.taskgen.gate import FORMAT, Proposal, Rejection, review
from atoll.envs.taskgen.solver import SolverEnvironment, WorkspaceSession, how_to_act

ACCEPTED = 0.1  # the reward for passing the gate
SUBMIT = tool(
    "submit", "Propose a task: what to do, and the Python source of its verifier.", task="string", verifier="string"
)
SYSTEM = """{how} Look around, and then write a new task for an agent that starts from the same state. \
Whatever you change is undone. The best tasks are solved only sometimes, and more often with the verifier's feedback. \
Propose it like this:

Task: what the agent must do or find out
```python
def verify({state}, answer):
    # {state} is {what} as the agent left it, and answer is the agent's last reply
    return passed, "feedback for an agent that failed"
```

passed is True, False or a number from 0 to 1. It must be False if the agent does nothing."""


def proposal_reward(bare: Sequence[float], hinted: Sequence[float], variance_weight: float) -> float:
    """Return 0.1 + α · Var(bare) + max(0, mean(hinted) − mean(bare)), with the population's variance.

    `bare` and `hinted` are the scores of the attempts without and with a hint. So a task earns most if it is solved
    only sometimes, and more often with its verifier's feedback.
    """
    gain_from_hints = fmean(hinted) - fmean(bare) if hinted else 0.0
    return ACCEPTED + variance_weight * pvariance(bare) + max(0.0, gain_from_hints)


@dataclass(frozen=True)
class ProposerEnvironment:
    solver: SolverEnvironment
    rollouts: int  # attempts at each accepted task without a hint, and as many again with one
    turns: int | None  # the most turns of an attempt
    variance_weight: float

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        async with self.solver.workspace.open_copy() as sandbox:
            yield ProposerSession(self, sandbox, task)


class ProposerSession(WorkspaceSession):
    def __init__(self, proposer: ProposerEnvironment, sandbox: Sandbox, brief: Task) -> None:
        workspace = proposer.solver.workspace
        how = how_to_act(workspace)
        if workspace.contents.is_database:
            system = SYSTEM.format(how=how, state="db", what="a sqlite3 connection to the database")
        else:
            system = SYSTEM.format(how=how, state="folder", what="the pathlib.Path of it")
        super().__init__(workspace, sandbox, brief.messages(system))
        self.tools = (*self.tools, SUBMIT)
        self._proposer = proposer
        self._proposal: Proposal | None = None  # the latest, or the one that was accepted
        self._rejection: Rejection | None = Rejection("format", "no task was proposed")
        self._row: dict[str, Any] = {}  # the accepted task, as a row of a task file
        self._bare: list[Episode] = []  # the attempts without a hint
        self._hinted: list[Episode] = []

    async def act(self, reply: str) -> Observation | None:
        if proposal := Proposal.parse(reply):
            return await self._propose(proposal)
        return await super().act(reply) or Observation(f"That is neither a command nor a task: {FORMAT}")

    async def _use_tool(self, name: str, *values: str) -> Observation:
        if name == "submit":
            return await self._propose(Proposal(*(value.strip() for value in values)))
        return await super()._use_tool(name, *values)

    async def _propose(self, proposal: Proposal) -> Observation:
        """Review a proposal, unless one has been accepted already or it repeats the last."""
        if self._rejection and proposal != self._proposal:
            self._rejection = await review(proposal, self.messages, self.workspace)
            self._proposal = proposal
        if self._rejection:
            return Observation(f"Rejected: {self._rejection.reason}")
        return Observation("Accepted.", done=True)

    async def trials(self, reply: str, play: RunTrials) -> None:
        """Have the policy attempt the accepted task, first without a hint and then with the verifier's feedback."""
        if proposal := Proposal.parse(reply):  # An outside agent's answer has not come through `act`.
            await self._propose(proposal)
        if self._rejection or not self._proposal:
            return
        proposer = self._proposer
        self._row = self._proposal._asdict()
        if proposer.turns:
            self._row["max_turns"] = proposer.turns
        task = Task("proposed", self._proposal.prompt, self._row)
        self._bare = await play(proposer.solver, [task] * proposer.rollouts)

        failures = [attempt for attempt in self._bare if attempt.reward != 1]
        hinted_tasks = [with_hint(task, attempt.info["feedback"]) for attempt in failures if "feedback" in attempt.info]
        # With no hint, a second round could differ from the first only by chance, and that would be rewarded.
        if hinted_tasks:
            self._hinted = await play(proposer.solver, list(islice(cycle(hinted_tasks), proposer.rollouts)))

    async def grade(self, reply: str, episode: Episode) -> Grade:
        if self._rejection:
            return Grade(0.0, {"gate": self._rejection.stage, "feedback": self._rejection.reason})
        bare = [attempt.reward or 0.0 for attempt in self._bare]
        hinted = [attempt.reward or 0.0 for attempt in self._hinted]
        attempts = self._bare + self._hinted
        info = {
            "gate": "passed",
            "task": self._row,
            "bare": bare,
            "hinted": hinted,
            "solver_replies": [[turn.text[:1000] for turn in attempt.turns] for attempt in attempts],
            "solver_tokens": sum(len(turn.completion_ids) for attempt in attempts for turn in attempt.turns),
        }
        return Grade(proposal_reward(bare, hinted, self._proposer.variance_weight), info)
