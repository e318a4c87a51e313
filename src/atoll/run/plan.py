"""Everything about a run that can be read and checked before a model loads."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from atoll.core import plugins
from atoll.core.agent import Agent
from atoll.core.errors import UserError
from atoll.core.records import Check, Split, Task
from atoll.core.sampling import Budget
from atoll.envs.base import Context
from atoll.gateway.render import Renderer
from atoll.model.settings import context_length, fetch, layer_count
from atoll.run.files import file_hash
from atoll.run.recipe import Recipe

DEFAULT_CONTEXT = 4096  # for a model that does not state its own


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    tasks: dict[Split, list[tuple[int, Task]]]  # each with the index of its environment
    agent: Agent
    model: Path
    renderer: Renderer
    context: int

    @classmethod
    def make(cls, recipe: Recipe, splits: tuple[Split, ...]) -> "Plan":
        """The first of `splits` must have tasks. Raises `UserError`."""
        tasks: dict[Split, list[tuple[int, Task]]] = {"train": [], "eval": []}
        for split in splits:
            for index, env in enumerate(recipe.envs):
                if source := env.tasks if split == "train" else env.eval_tasks:
                    tasks[split] += [(index, task) for task in env.read(source, split)]
        if splits and not tasks[splits[0]]:
            key = "tasks" if splits[0] == "train" else "eval_tasks"
            raise UserError(f"there is nothing to {splits[0]} on: set envs.0.{key}")
        agent = recipe.agent.build()
        for reference in filter(None, (recipe.algorithm.credit, recipe.algorithm.loss)):
            plugins.load(reference)
        model = fetch(recipe.model.name)
        limit, wanted = context_length(model), recipe.sampling.context
        if limit and wanted and wanted > limit:
            raise UserError(f"sampling.context = {wanted} is over the model's own limit of {limit}")
        depth, kept = layer_count(model), recipe.with_critic and recipe.with_critic.critic.layers
        if depth and kept and kept > depth:
            raise UserError(f"algorithm.critic.layers = {kept}, but the model has only {depth}")
        return cls(recipe, tasks, agent, model, Renderer.load(model, recipe.chat), wanted or limit or DEFAULT_CONTEXT)

    def env_context(self, key: bytes = b"") -> Context:
        recipe = self.recipe
        training = recipe.algorithm.tasks_per_step * recipe.algorithm.group_size * (recipe.max_lag + 1)
        most = max(training * bool(self.tasks["train"]), len(self.tasks["eval"]) * recipe.eval.samples)
        return Context(min(recipe.concurrency, most), recipe.agent.needs(), key)

    def of_env(self, index: int, *splits: Split) -> list[Task]:
        return [task for split in splits for env, task in self.tasks[split] if env == index]

    def checks(self) -> list[Check]:
        checks = self.recipe.agent.doctor()
        for index, env in enumerate(self.recipe.envs):
            checks = checks + env.doctor(self.env_context(), self.of_env(index, "train", "eval"))
        return list(dict.fromkeys(checks))

    def notes(self) -> list[str]:
        """What the report must say about the tasks."""
        return [
            note for index, env in enumerate(self.recipe.envs) for note in env.findings(self.of_env(index, "train"))
        ]

    def identity(self) -> dict[str, Any]:
        """The recipe, with each set of training tasks as the hash of its content."""
        values = self.recipe.resolved()
        for index, env in enumerate(values["envs"]):
            env["tasks"] = digest([vars(task) for task in self.of_env(index, "train")])
        return values

    @cached_property
    def made_for(self) -> dict[str, Any]:
        """What a run's tokens, weights and critic are only good with."""
        made_for: dict[str, Any] = {
            "base_model": digest([file_hash(file) for file in sorted(self.model.glob("*.safetensors"))]),
            "tokenizer_or_template": self.renderer.fingerprint,
        }
        if algorithm := self.recipe.with_critic:
            made_for["value_head"] = [algorithm.critic.head, *(algorithm.critic.reward_range or (0, 1))]
            made_for["critic_depth"] = algorithm.critic.layers
        return made_for

    def evaluation(self) -> str:
        """A hash of all that an evaluation depends on, the weights aside. Only equal ones may be compared."""
        values = self.recipe.resolved()
        for env in values["envs"]:
            env.pop("tasks", None), env.pop("eval_tasks", None)
        tasks = [(env, vars(task)) for env, task in self.tasks["eval"]]
        return digest(
            [tasks, vars(self.budget("eval", 0)), *map(values.get, ("seed", "chat", "agent", "eval", "envs"))]
        )

    def budget(self, split: Split, seed: int, max_turns: int | None = None) -> Budget:
        sampling = self.recipe.sampling
        settings = sampling.model_dump(include={"temperature", "max_tokens", "episode_tokens"})
        if split == "eval":
            settings |= self.recipe.eval.model_dump(exclude={"samples"}, exclude_none=True)
        limit = self.recipe.agent.max_turns
        return Budget(seed=seed, context=self.context, max_turns=min(limit, max_turns or limit), **settings)
