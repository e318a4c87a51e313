"""Add a hint to a task's prompt."""

from dataclasses import replace

from atoll.core.images import with_paragraph
from atoll.core.records import Task

MAX_HINT = 2000  # characters


def with_hint(task: Task, hint: str) -> Task:
    """Return the task with the hint, cut to `MAX_HINT`, at the end of its prompt."""
    note = f"Hint: {hint.strip()[:MAX_HINT]}"
    if isinstance(task.prompt, str):
        return replace(task, prompt=f"{task.prompt}\n\n{note}")
    *before, last = task.messages()
    if last["role"] != "user":
        return replace(task, prompt=[*before, last, {"role": "user", "content": note}])
    # The hint joins the last message, since some templates refuse two user messages in a row.
    return replace(task, prompt=[*before, {**last, "content": with_paragraph(last["content"], note)}])
