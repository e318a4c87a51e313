"""Everything about a run that can be read and checked before a model loads."""

import hashlib
import json
import os
import shutil
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import atoll.envs
from atoll.core import extras, plugins
from atoll.core.agent import Agent
from atoll.core.errors import UserError
from atoll.core.fingerprint import fingerprint
from atoll.core.records import Check, Split, Task
from atoll.core.sampling import Budget
from atoll.core.settings import REFERENCE
from atoll.envs.base import Context
from atoll.envs.servers.settings import ServerSettings
from atoll.gateway.render import Renderer
from atoll.hosted import rules as hosted
from atoll.model.settings import context_length, fetch, layer_count
from atoll.run.config.mixtures import mix
from atoll.run.config.recipe import Recipe
from atoll.run.config.rules import check_images, check_model
from atoll.run.config.teacher import Teacher
from atoll.run.play.sources import FileSettings
from atoll.run.revise import stage
from atoll.storage.files import file_hash
from atoll.tasks.leaks import Row, first_copies, twins, words

DEFAULT_CONTEXT = 4096  # for a model that does not state its own


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def _references(values: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Where a resolved recipe names the user's code."""
    tables = [values["agent"], values.get("algorithm", {}), *values["envs"]]
    keys = ("kind", "function", "grader", "verifier", "sandbox", "credit", "loss", "group_hook")
    return [(table, key) for table in tables for key in keys if REFERENCE.fullmatch(table.get(key, ""))]


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    tasks: dict[Split, list[tuple[int, Task]]]  # each with the index of its environment
    agent: Agent
    model: Path
    renderer: Renderer
    context: int
    rows: list[Task] = field(default_factory=list)  # held out from files: they are scored, and not played
    teacher: Teacher | None = None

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
        teacher = Teacher.find(recipe.distills.teacher, model, weights) if recipe.distills else None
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
        for index, env in enumerate(recipe.envs):
            if isinstance(env, FileSettings) and env.tasks and "train" in splits:
                tasks["train"] += [(index, row) for row in env.rows(env.tasks, "train", recipe, renderer, context)]
            if isinstance(env, FileSettings) and env.eval_tasks and "eval" in splits:
                rows += env.rows(env.eval_tasks, "eval", recipe, renderer, context)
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
        cluster, tinker = self.recipe.cluster, self.recipe.tinker
        checks = [] if cluster and cluster.address else self.machine_checks(self.env_context())
        for each in [] if cluster and cluster.address else self.recipe.samplers.values():
            if each.gpus_needed and not shutil.which(program := (each.command or [each.kind])[0]):
                checks.append(Check("sampler", False, f"there is no program {program}: install it, or set command"))
        return checks + [*stage.checks(self)] + (hosted.doctor(tinker.url) if tinker else [])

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
        files = next((n for n, env in enumerate(self.recipe.envs) if env.kind == "file" and env.eval_tasks), 0)
        held_out = [*self.tasks["eval"], *((files, row) for row in self.rows)]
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
    def _row_hashes(self) -> list[str]:
        return [digest(FileSettings().content(row)) for row in self.rows]

    def _listing(self, split: Split) -> list[tuple[int, str, str]]:
        return [(env, task.id, each) for (env, task), each in zip(self.tasks[split], self.hashes[split], strict=True)]

    def identity(self) -> dict[str, Any]:
        """The recipe, with each set of training tasks as the hash of its content."""
        values = self.recipe.stored()
        for index, env in enumerate(values["envs"]):
            env["tasks"] = digest([row for row in self._listing("train") if row[0] == index])
            env.pop("database", None), env.pop("folder", None)  # their content is in each task's hash
        for table, key in _references(values):
            table[key] = os.path.basename(table[key])  # so that a project may move
        return values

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
        values = self.recipe.stored()
        del values["algorithm"]
        for table, key in _references(values):
            code = table[key]
            file, loaded = plugins.source(code), fingerprint(plugins.load(code))
            table[key] = [code.rsplit(":")[-1], file_hash(file) if file and file.is_file() else None, loaded]
        for env in values["envs"]:
            for key in (
                "tasks",
                "eval_tasks",
                "filter",
                "eval_filter",
                "columns",
                "weight",
                "minimum",
                "database",
                "folder",
            ):
                env.pop(key, None)
        folder, agent = values["agent"].pop("folder", "."), values["agent"]
        scripts = [file_hash(Path(folder, w)) for w in agent.get("command", ()) if os.path.isfile(Path(folder, w))]
        # Another version of atoll may grade otherwise.
        scripts += map(file_hash, sorted(Path(atoll.envs.__file__).parent.rglob("*.py")))
        for env, table in zip(self.recipe.envs, values["envs"], strict=True):
            if isinstance(env, ServerSettings):
                table["folder"] = [file_hash(Path(file)) for file in env.scripts]
                for key in ("key_variable", "secrets", "sessions", "start_timeout"):  # they change no reward
                    table.pop(key, None)
        values["chat"].pop("template", None)
        values["eval"] = self.recipe.eval.model_dump(exclude={"every", "sampler"})
        model = self.made_for["base_model"], self.renderer.fingerprint
        settings = map(values.get, ("seed", "chat", "agent", "eval", "envs", *["vision"] * ("vision" in values)))
        return digest(
            [model, self._listing("eval"), self._row_hashes, vars(self.budget("eval", 0)), scripts, *settings]
        )

    def budget(self, split: Split, seed: int, max_turns: int | None = None) -> Budget:
        sampling = self.recipe.sampling
        settings = sampling.model_dump(include={"temperature", "max_tokens", "episode_tokens"})
        if split == "eval":
            settings |= self.recipe.eval.model_dump(exclude={"samples", "every", "sampler"}, exclude_none=True)
        limit = self.recipe.agent.max_turns
        return Budget(seed=seed, context=self.context, max_turns=min(limit, max_turns or limit), **settings)
