"""Episodes from a file or from an earlier run, in place of an agent's: `[[envs]]` with `kind = "file"`."""

import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

from atoll.core.environment import Environment, Session
from atoll.core.errors import UserError
from atoll.core.records import Episode, Split, Task
from atoll.core.settings import REFERENCE, Free
from atoll.envs.base import Context, EnvSettings, RowFormat
from atoll.envs.file.layouts import LEADS, recast, to_turns
from atoll.gateway.render import Renderer
from atoll.store.folder import refuse_differences
from atoll.store.places import is_run, open_run
from atoll.tasks.read import read_tasks


class FileSettings(EnvSettings):
    has_episodes: ClassVar[bool] = True
    limits_its_time: ClassVar[bool] = True
    only_prompt: ClassVar[bool] = True

    kind: Literal["file"] = "file"
    """Which environment."""
    threshold: Free[float] = 1.0
    """Of a run's episodes, those with this reward or more are used."""

    def read(self, source: str, split: Split) -> list[Task]:
        """Its rows need the algorithm and the model's template, so `rows` reads them."""
        return []

    def rows(self, source: str, split: Split, wanted: RowFormat) -> list[Task]:
        """Every row is rendered once here, so that a bad one is found before a model loads. Raises `UserError`."""
        pairs, renderer, context = wanted.paired, wanted.renderer, wanted.context
        answered = wanted.offline or split == "eval"

        def check(task: Task) -> None:
            if not answered and task.data.keys() & {"raw", "stored"}:
                raise ValueError("on-policy distillation needs a `prompt` or `messages` to answer")
            if answered and not task.data["answers"]:
                raise ValueError("`completion` is missing or empty")
            turns = [turn for answer in to_turns(task, renderer) for turn in answer] if answered else []
            if not all(turn.completion_ids for turn in turns):
                raise ValueError("the text has no tokens to train on")
            lengths = [turn.length for turn in turns]
            length = max(lengths or [1 + len(renderer.encode(renderer.render(task.messages(), task.data["tools"])))])
            if length > context:
                raise ValueError(f"the row takes {length} tokens, over the context of {context} (sampling.context)")

        if REFERENCE.fullmatch(source) or not is_run(source):
            if self.threshold != 1 and split == "train":
                raise UserError(f"threshold has no effect on {source}: it filters the episodes of a run")
            tasks = read_tasks(source, check, partial(recast, pairs=pairs), LEADS, self.columns)
            unchecked, kind = [task for task in tasks if task.images], "row"  # images are read last
        else:
            tasks = self._of_run(source, split, pairs, renderer)
            unchecked, kind = tasks, "episode"
        for task in unchecked:
            try:
                check(task)
            except ValueError as error:
                raise UserError(f"{source}, {kind} {task.id}: {error}") from None
        return tasks

    def preflight(self, source: str, split: Split, paired: bool) -> list[Task]:
        if not os.path.isfile(source):  # a run's folder, whose episodes need the model's template
            return []
        return read_tasks(source, self.check_task, partial(recast, pairs=paired), LEADS, self.columns)

    def _of_run(self, source: str, split: Split, pairs: bool, renderer: Renderer) -> list[Task]:
        """Its good episodes; or for pairs, each group's best against its worst. They keep their stored ids."""
        run, groups = open_run(source), dict[str, list[Episode]]()
        made_for = (run.last("start") or {}).get("made_for", {})
        refuse_differences(source, made_for, {"tokenizer_or_template": renderer.fingerprint})
        refused: set[str | None] = set()
        for episode in run.episodes():  # a child comes after its parent
            if episode.parent in refused or (episode.rejected and not episode.rejected.startswith("equal ")):
                refused.add(episode.id)
                continue
            usable = episode.reward is not None and any(turn.used for turn in episode.turns)
            if usable and episode.split == split and not (pairs and episode.parent):
                groups.setdefault(episode.group if pairs else episode.id, []).append(episode)
        tasks = []
        for group in groups.values():
            best, worst = (pick(group, key=lambda episode: episode.reward or 0.0) for pick in (max, min))
            if (best.verified or 0.0) >= self.threshold and not (pairs and best.reward == worst.reward):
                answers = [_unsampled(episode) for episode in (best, worst)[: 1 + pairs]]
                tasks.append(Task(best.id, best.prompt, {"answers": answers, "stored": True}))
        if not tasks:
            wanted = f"{split} episode with a reward of {self.threshold:g} or more (threshold)"
            raise UserError(f"{source} has no {wanted}" + " beside a worse one of its group" * pairs)
        return tasks

    def start(self, context: Context) -> AbstractAsyncContextManager[Environment]:
        return nullcontext(_Prompts())


def _unsampled(episode: Episode) -> list[dict[str, Any]]:
    turns = (replace(turn, logprobs=[], versions=[], values=None, reward=0.0, grammar=None) for turn in episode.turns)
    return [vars(turn) for turn in turns]


class _Prompt(Session):
    """For on-policy distillation, in which the teacher is the only judge."""

    def __init__(self, task: Task) -> None:
        self.messages, self.tools, self.max_turns = task.messages(), task.data["tools"], 1

    async def grade(self, reply: str, episode: Episode) -> float:
        return 0.0


class _Prompts:
    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        yield _Prompt(task)
