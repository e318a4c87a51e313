"""The settings of environments whose episodes start with a system prompt, worked examples, and the task's prompt."""

from dataclasses import replace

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
        return self._messages(task)

    def with_examples(self, task: Task) -> Task:
        if not self.examples:
            return task
        prompt = self._messages(task)
        return replace(task, prompt=prompt, data={**task.data, "prompt": prompt})

    @property
    def keys_in_content(self) -> tuple[str, ...]:
        return ("system", "examples") if self.examples else ()

    def _messages(self, task: Task) -> list[Message]:
        messages = task.messages(self.system)
        examples: list[Message] = []
        for request, reply in self.examples or ():
            examples += [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
        start = 1 if messages[0]["role"] == "system" else 0
        if messages[start : start + len(examples)] != examples:  # else the row has them already
            messages[start:start] = examples
        return messages
