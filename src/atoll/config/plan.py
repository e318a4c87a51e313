"""Everything about a run that can be read and checked before a model loads."""

import os
import shutil
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from atoll.algorithms.hints import as_hint
from atoll.config import tinker
from atoll.config.identity import digest, evaluation_settings, training_identity
from atoll.config.mixtures import mix
from atoll.config.model_rules import check_images, check_model
from atoll.config.recipe import Recipe
from atoll.config.teacher import TeacherFiles
from atoll.core import extras, plugins
from atoll.core.agent import Agent
from atoll.core.errors import UserError
from atoll.core.records import Check, Split, Task
from atoll.core.sampling import Budget
from atoll.envs.base import Context, RowFormat
from atoll.gateway.render import Renderer
from atoll.model.settings import context_length, fetch, layer_count
from atoll.store.files import file_hash
from atoll.tasks.columns import find
from atoll.tasks.leaks import Row, first_copies, twins, words

DEFAULT_CONTEXT = 4096  # for a model that does not state its own


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    tasks: dict[Split, list[tuple[int, Task]]]  # each with the index of its environment
    agent: Agent
    model: Path
    renderer: Renderer
    context: int
    rows: list[Task] = field(default_factory=list)  # held out from files: they are scored, and not played
    teacher: TeacherFiles | None = None

    @classmethod
    def make(cls, recipe: Recipe, splits: tuple[Split, ...], weights: bool = True) -> "Plan":
        """The first of `splits` must have tasks. Raises `UserError`."""
        key = "tasks" if "train" in splits else "eval_tasks"
        if splits and not any(getattr(env, key) for env in recipe.envs):
            raise UserError(f"there is nothing to {splits[0]} on: set envs.0.{key}")
        tasks: dict[Split, list[tuple[int, Task]]] = {"train": [], "eval": []}
        for split in splits:
            for index, env in enumerate(recipe.envs):
                if source := env.tasks if split == "train" else env.eval_tasks:
                    tasks[split] += [(index, task) for task in env.read(source, split)]
            recipe.agent.check_tasks([task for _, task in tasks[split]], split)
        if recipe.track:
            recipe.track.require()
        if recipe.cluster:
            extras.require("ray", "cluster", "[cluster]")
        if unset := [name for name in recipe.secrets or () if name not in os.environ]:
            raise UserError(f"secrets names {unset[0]}, which is not in the environment")
        agent = recipe.agent.build()
        for reference in filter(None, (recipe.algorithm.credit, recipe.algorithm.loss, recipe.algorithm.group_hook)):
            plugins.load(reference)
        model = fetch(recipe.model.name, weights and not recipe.tinker)
        teacher = TeacherFiles.find(recipe.distills.teacher, model, weights) if recipe.distills else None
        limit = min(filter(None, map(context_length, [model, teacher.folder if teacher else model])), default=None)
        wanted = recipe.sampling.context
        if limit and wanted and wanted > limit:
            raise UserError(f"sampling.context = {wanted} is over the model's own limit of {limit}")
        check_model(recipe, model)
        depth, kept = layer_count(model), recipe.with_critic and recipe.with_critic.critic.layers
        if depth and kept and kept > depth:
            raise UserError(f"algorithm.critic.layers = {kept}, but the model has only {depth}")
        renderer, context = Renderer.load(model, recipe.chat, recipe.vision), wanted or limit or DEFAULT_CONTEXT
        rows: list[Task] = []
        row_format = RowFormat(recipe.algorithm.paired, recipe.algorithm.offline, renderer, context)
        for index, env in enumerate(recipe.envs):
            if env.has_episodes and env.tasks and "train" in splits:
                tasks["train"] += [(index, row) for row in env.rows(env.tasks, "train", row_format)]
            if env.has_episodes and env.eval_tasks and "eval" in splits:
                rows += env.rows(env.eval_tasks, "eval", row_format)
        check_images(recipe, renderer, teacher, [*(task for each in tasks.values() for _, task in each), *rows])
        if recipe.islands and "train" in splits:
            recipe.islands.check(len(tasks["train"]))
            mix(recipe, [env for env, _ in tasks["train"]])
        return cls(recipe, tasks, agent, model, renderer, context, rows, teacher)

    def env_context(self, key: bytes = b"") -> Context:
        recipe = self.recipe
        training = recipe.algorithm.tasks_per_step * recipe.algorithm.group_size * (recipe.max_lag + 1)
        most = max(training * bool(self.tasks["train"]), len(self.tasks["eval"]) * recipe.eval.samples)
        return Context(min(recipe.concurrency, most) * len(recipe.samplers), recipe.agent.needs(), key)

    def of_env(self, index: int, *splits: Split) -> list[Task]:
        return [task for split in splits for env, task in self.tasks[split] if env == index]

    def checks(self) -> list[Check]:
        """Of this machine. On a running cluster, each rollout worker checks its own as it starts."""
        recipe, checks = self.recipe, list[Check]()
        if not (recipe.cluster and recipe.cluster.address):
            checks += self.machine_checks(self.env_context())
            for sampler in recipe.samplers.values():
                program = sampler.command[0] if sampler.command else sampler.kind
                if sampler.gpus_needed and not shutil.which(program):
                    checks.append(Check("sampler", False, f"there is no program {program}: install it, or set command"))
        if self.tasks["train"]:  # an evaluation has no hints and no judge
            checks += self._followup_checks()
        if recipe.tinker:
            checks += tinker.doctor(recipe.tinker.url)
        return checks

    def _followup_checks(self) -> list[Check]:
        checks, hints = [], self.recipe.hints
        if (
            hints
            and hints.sources == ["task"]
            and not any(as_hint(find(t.data, "hint")) for _, t in self.tasks["train"])
        ):
            checks.append(Check("hints", False, "[hints] has no effect: no training task has a `hint` of text"))
        for table, models in self.recipe.outside_models.items():
            names = [f"{model.name} ({model.key_problem})" if model.key_problem else model.name for model in models]
            # A fallback needs no key until it is asked.
            checks.append(Check(table, not models[0].key_problem, ", then ".join(names)))
        return checks

    def machine_checks(self, context: Context) -> list[Check]:
        checks = self.recipe.agent.doctor()
        for index, env in enumerate(self.recipe.envs):
            checks = checks + env.doctor(context, self.of_env(index, "train", "eval"))
        return list(dict.fromkeys(checks))

    def notes(self) -> list[str]:
        """What the report must say about the tasks."""
        return [note for n, env in enumerate(self.recipe.envs) for note in env.findings(self.of_env(n, "train"))]

    def leaks(self) -> dict[str, dict[str, Any]]:
        """For each environment, how many of its held-out tasks are trained on in any, and one such pair."""
        held_out = [*self.tasks["eval"], *((self._rows_env, row) for row in self.rows)]
        sizes, leaks = Counter(env for env, _ in held_out), dict[int, dict[str, Any]]()
        for (env, task), twin in zip(held_out, self._twins, strict=True):
            if twin:
                leak = leaks.setdefault(env, {"count": 0, "of": sizes[env], "held_out": task.id, "train": twin.id})
                leak["count"] += 1
                leak.setdefault("prompt", words(task)[-80:])
        return {self.recipe.env_names[env]: leak for env, leak in leaks.items()}

    @cached_property
    def held_out_rows(self) -> dict[str, list[Any]]:
        """What an evaluation says of the held-out tasks that are copies or are trained on, if any are."""
        copy_of = first_copies(self._hashed("eval"))
        trained_on = [twin is not None for twin in self._twins[: len(copy_of)]]
        facts: dict[str, list[Any]] = {"copy_of": copy_of} if len(set(copy_of)) < len(copy_of) else {}
        return facts | ({"trained_on": trained_on} if any(trained_on) else {})

    @cached_property
    def _twins(self) -> list[Task | None]:
        """For each held-out task and then each held-out row, a training task that is the same."""
        return twins(self._hashed("train"), [*self._hashed("eval"), *map(Row, self.rows, self._row_hashes)])

    def _hashed(self, split: Split) -> list[Row]:
        envs, agent = self.recipe.envs, self.recipe.agent
        pairs = zip(self.tasks[split], self.hashes[split], strict=True)
        return [Row(task, each, envs[env].only_prompt and not agent.fields_of(task)) for (env, task), each in pairs]

    @cached_property
    def hashes(self) -> dict[Split, list[str]]:
        """Of each task's content."""
        envs = self.recipe.envs
        return {split: [digest(envs[env].content(task)) for env, task in rows] for split, rows in self.tasks.items()}

    @cached_property
    def _rows_env(self) -> int:
        """The index of the environment under whose name held-out rows are reported."""
        return next((n for n, env in enumerate(self.recipe.envs) if env.has_episodes and env.eval_tasks), 0)

    @cached_property
    def _row_hashes(self) -> list[str]:
        return [digest(self.recipe.envs[self._rows_env].content(row)) for row in self.rows]

    def _listing(self, split: Split) -> list[tuple[int, str, str]]:
        return [(env, task.id, each) for (env, task), each in zip(self.tasks[split], self.hashes[split], strict=True)]

    def identity(self) -> dict[str, Any]:
        """The recipe, with each set of training tasks as the hash of its content."""
        listing = self._listing("train")
        hashes = [digest([row for row in listing if row[0] == index]) for index in range(len(self.recipe.envs))]
        return training_identity(self.recipe, hashes)

    @cached_property
    def made_for(self) -> dict[str, Any]:
        """What a run's tokens, weights and critic are only good with."""
        recipe = self.recipe
        # A hosted model is known by its name, since its weights never come here.
        weights = [recipe.model.name] if recipe.tinker else map(file_hash, sorted(self.model.glob("*.safetensors")))
        made_for: dict[str, Any] = {
            "base_model": digest([file_hash(self.model / "config.json"), *weights]),
            "tokenizer_or_template": self.renderer.fingerprint,
        }
        if algorithm := recipe.with_critic:
            critic = algorithm.critic
            made_for["value_head"] = [critic.head, *(critic.reward_range or (0, 1)), critic.sees_logprobs]
            made_for["critic_depth"] = critic.layers
        if self.teacher:
            made_for["teacher"] = digest([*map(file_hash, sorted(self.teacher.folder.glob("*.safetensors")))])
        made_for["adapter"] = recipe.lora and recipe.lora.model_dump(exclude={"merge"})
        return made_for

    @cached_property
    def evaluation(self) -> str:
        """A hash of all that an evaluation depends on but the trained weights: the user's code too, as it was at the
        start. Only equal ones may be compared."""
        model = self.made_for["base_model"], self.renderer.fingerprint
        held_out = self._listing("eval"), self._row_hashes
        return digest([model, held_out, vars(self.budget("eval", 0)), evaluation_settings(self.recipe)])

    def budget(self, split: Split, seed: int, max_turns: int | None = None) -> Budget:
        sampling = self.recipe.sampling
        settings = sampling.model_dump(include={"temperature", "max_tokens", "episode_tokens"})
        if split == "eval":
            settings |= self.recipe.eval.model_dump(exclude={"samples", "every", "sampler"}, exclude_none=True)
        limit = self.recipe.agent.max_turns
        return Budget(seed=seed, context=self.context, max_turns=min(limit, max_turns or limit), **settings)
