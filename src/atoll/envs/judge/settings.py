"""The `[envs.judge]` table."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from atoll.core.endpoints import EndpointSettings
from atoll.core.records import Check, Task
from atoll.core.settings import Free, Unscored

RUBRIC = """10: the task is done fully and correctly, with nothing needless.
5: it is partly done, or done with mistakes.
0: it is not done."""


class JudgeSettings(EndpointSettings):
    """There is no fallback model, since the scores of two judges cannot be compared."""

    rubric: str = Field(default=RUBRIC, pattern=r"\S", max_length=20_000)
    """What earns a high score, from 0 to 10. By default, doing the task fully and correctly."""
    mode: Unscored[Literal["score", "rank"]] = "score"
    """In training, `score` judges each episode alone, and `rank` a whole group in one call. Evaluations use `score`."""
    only: bool = True
    """The judge gives the whole reward. If false, its score is added to the environment's, which decides success."""
    weight: float = Field(default=1.0, gt=0)
    """The reward for full marks."""
    task_fields: list[str] | None = Field(default=None, min_length=1)
    """Columns of the task's row that the judge is shown too, such as a reference `answer`."""
    max_characters: int = Field(default=100_000, ge=1000)
    """The most characters of episodes in one call. An episode whose own replies take more gets the worst reward."""
    structured: bool = True
    """With `api = "openai"`, ask for the scores with a JSON schema. Turn it off for a server that takes none."""
    trial: Free[Unscored[bool]] = True
    """Before a run's first step, try giving the judge orders in a reply, and refuse to train if it obeys one."""

    def check(self, tasks: Sequence[Task]) -> Check:
        """Check that the judge has its key, and can be shown these tasks."""
        if self.key_problem:
            return Check("judge", False, f"{self.name} ({self.key_problem})")
        for task in tasks:
            if task.images:
                return Check("judge", False, f"task {task.id} has an image, and the judge is shown none")
            for name in self.task_fields or ():
                if name not in task.data:
                    return Check("judge", False, f"task {task.id} has no column {name!r} (judge.task_fields)")
        return Check("judge", True, self.name)
