"""An agent that is a Python function, and calls the gateway with any SDK."""

from typing import Literal

from atoll.agents import reward
from atoll.agents.outside import Assignment, OwnAgentSettings
from atoll.core import objects, plugins
from atoll.core.agent import Agent, Policy
from atoll.core.blame import blame
from atoll.core.environment import Session
from atoll.core.errors import Crash, UserError
from atoll.core.settings import Reference
from atoll.core.user_code import Call
from atoll.envs.harness import scorecard_of


class FunctionSettings(OwnAgentSettings):
    kind: Literal["function"] = "function"
    """Your own Python function, called once for each episode."""
    function: Reference
    """The function, as `file.py:name` or `package.module:name`. It takes the assignment, and may be async."""

    def build(self) -> Agent:
        function = plugins.load(self.function)
        if problem := plugins.signature_error(function, "assignment"):
            raise UserError(f"{objects.with_names(self.function)} must take one argument, the assignment: {problem}")

        async def agent(policy: Policy, session: Session) -> str | None:
            async with policy.serve(session) as endpoint:
                try:
                    answer = await Call()(function, Assignment.of(session, endpoint, policy.budget))
                except Exception as error:
                    raise blame("agent", error) from error
            scorecard = scorecard_of(session)
            if scorecard:
                scorecard.report = reward.from_value(answer)
                return None
            if answer is None or isinstance(answer, str):
                return answer
            advice = 'only an environment of kind "harness" takes a reward from the agent'
            raise Crash("agent", f"it returned {answer!r:.80}, not text or None ({advice})")

        return agent
