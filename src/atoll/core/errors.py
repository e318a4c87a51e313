"""The three ways things go wrong: the user's input, one episode, or the whole run."""

from typing import Literal

FailureClass = Literal["sandbox", "environment", "grader", "agent", "sampler", "timeout", "worker"]


class UserError(Exception):
    """A mistake in what the user gave. The command prints the message and exits 2."""


class RunError(Exception):
    """The run cannot go on. The command prints the message and exits 1."""


class Interrupted(Exception):
    """The user asked the run to stop."""


class Outage(Exception):
    """Raise this in an agent, a grader or an environment when a service that it needs is down.

    The episode then gets no reward. After another exception it would rank with the worst of its group.
    """


class EpisodeFailure(Exception):
    """Something broke one episode. Unless this is a `Crash`, it was not the policy, and the episode has no reward."""

    traceback: str | None = None

    def __init__(self, kind: FailureClass, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind: FailureClass = kind
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class Crash(EpisodeFailure):
    """An agent, a grader or an environment broke on what the policy said, so the episode gets the worst reward."""


class Lost(EpisodeFailure):
    """A sampler or a rollout worker died. It is replaced, and the episode is run again."""


class LearnerLost(RunError):
    """A learner rank died. The run goes on from its last checkpoint."""


class LimitReached(Exception):
    """The policy used up a budget. The episode ends, and is graded as usual."""

    def __init__(self, limit: Literal["turns", "tokens", "context"], detail: str) -> None:
        super().__init__(limit, detail)
        self.limit = limit
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


def describe(error: BaseException) -> str:
    """Return one line that names the cause, for an error raised by code that is not ours."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
