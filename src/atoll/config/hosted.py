"""The plan of an evaluation of a hosted model. It needs none of the files of the recipe's own model."""

import random
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from atoll.config.identity import digest, evaluation_settings
from atoll.config.plan import Plan, check_requirements
from atoll.config.recipe import Recipe
from atoll.config.splits import Tasks, read_splits
from atoll.core.errors import UserError
from atoll.core.records import Check, Task
from atoll.gateway.hosted.model import HostedSettings
from atoll.gateway.render import Renderer
from atoll.tasks.leaks import training_duplicates

# An agent that compacts its history needs a number, and the API gives none. Only the server enforces a limit.
DEFAULT_CONTEXT = 128_000


class HostedPlan(Plan):
    """Its `eval` tasks are those of `hosted.split`. It has no `model` folder and no `renderer`."""

    @classmethod
    def of(cls, recipe: Recipe) -> "HostedPlan":
        """Raises `UserError`."""
        hosted = recipe.hosted
        assert hosted
        recipe, tasks = read_splits(recipe, ("train", "eval") if hosted.split == "train" else ("eval",))
        # It gets a folder of its own, so that the run in `out` never has another model's episodes among its own.
        suffix = "-hosted-train" if hosted.split == "train" else "-hosted"
        recipe = recipe.model_copy(update={"out": recipe.out.rstrip("/") + suffix})
        check_requirements(recipe)
        agent = recipe.agent.build()

        def plan_for(tasks: Tasks) -> HostedPlan:
            context = recipe.sampling.context or DEFAULT_CONTEXT
            return cls(recipe, tasks, agent, cast(Path, None), cast(Renderer, None), context)

        chosen = plan_for(tasks)._not_held_out() if hosted.split == "train" else tasks["eval"]
        if not chosen:
            raise UserError(f'there is no task for the hosted model with hosted.split = "{hosted.split}"')
        if hosted.max_tasks and hosted.max_tasks < len(chosen):
            indices = random.Random(recipe.seed).sample(range(len(chosen)), hosted.max_tasks)
            chosen = [chosen[index] for index in sorted(indices)]
        return plan_for({"train": [], "eval": chosen})

    def _not_held_out(self) -> list[tuple[int, Task]]:
        """Return the training tasks without any copy of a held-out one, whose solution must not be trained on."""
        copies = training_duplicates(self.comparable("eval"), self.comparable("train"))
        return [entry for entry, copy in zip(self.tasks["train"], copies, strict=True) if copy is None]

    @property
    def hosted(self) -> HostedSettings:
        assert self.recipe.hosted
        return self.recipe.hosted

    def checks(self) -> list[Check]:
        problem = self.hosted.key_problem
        unusable = [Check("hosted", False, problem)] if problem else []
        return unusable + self.machine_checks(self.env_context()) + self.judge_checks()

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"model": {"name": self.hosted.name}}

    @cached_property
    def made_for(self) -> dict[str, Any]:
        model = self.hosted.model_dump(include={"name", "url", "options"})
        return {"base_model": digest(model), "tokenizer_or_template": None, "adapter": None}

    @cached_property
    def evaluation_hash(self) -> str:
        tasks = self.hosted.split, self._listing("eval")
        return digest([self.made_for, tasks, vars(self.budget("eval", 0)), evaluation_settings(self.recipe)])
