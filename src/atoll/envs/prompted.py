"""The settings of environments whose episodes start with a system prompt, worked examples, and the task's prompt."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from atoll.core.records import Message, Task
from atoll.envs.base import EnvSettings


class PromptedSettings(EnvSettings):
    system: str | None = None
    """The system prompt, for tasks whose prompt is a string."""
    examples: list[tuple[str, str]] | None = Field(default=None, min_length=1)
    """Worked examples that come before every task's prompt, each as `["a request", "a good reply"]`."""

    def opening(self, task: Task) -> list[Message]:
        """Return the messages that start an episode."""
        return self._with_examples(task)

    def content(self, task: Task) -> Any:
        """A task is the same whether its examples are written in its row or in the recipe."""
        if self.examples:
            prompt = self._with_examples(task)
            task = replace(task, prompt=prompt, data={**task.data, "prompt": prompt})
        return super().content(task)

    @property
    def keys_in_content(self) -> tuple[str, ...]:
        return ("system", "examples") if self.examples else ()

    def _with_examples(self, task: Task) -> list[Message]:
        messages = task.messages(self.system)
        examples: list[Message] = []
        for request, reply in self.examples or ():
            examples += [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
        start = 1 if messages[0]["role"] == "system" else 0
        if messages[start : start + len(examples)] != examples:  # else the row has them already
            messages[start:start] = examples
        return messages
