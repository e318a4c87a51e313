"""The recipe: the settings of every part of a run. `rules.py` checks that they fit together."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

import tomli_w
from pydantic import Field, PrivateAttr, SerializeAsAny, model_validator

from atoll.agents.base import AgentSettings
from atoll.agents.builtin import BuiltinSettings
from atoll.algorithms.base import Algorithm
from atoll.algorithms.distill import Distill
from atoll.algorithms.grpo import Grpo
from atoll.algorithms.hints import HintSettings
from atoll.algorithms.ppo import CriticMethod
from atoll.algorithms.taste import TasteSettings
from atoll.config.cloud import CloudSettings
from atoll.config.cluster import ClusterSettings
from atoll.config.tinker import TinkerSettings
from atoll.core import credentials
from atoll.core.endpoints import EndpointSettings
from atoll.core.objects import Objects
from atoll.core.records import Split
from atoll.core.settings import Free, Location, NotCopied, Settings
from atoll.core.vision import VisionSettings
from atoll.envs.base import EnvSettings
from atoll.gateway.gateway import GatewaySettings
from atoll.gateway.hosted.model import HostedSettings
from atoll.gateway.render import ChatSettings
from atoll.islands.settings import IslandSettings
from atoll.learn.settings import LearnerSettings
from atoll.model.settings import LoraSettings, ModelSettings
from atoll.report.trackers import TrackSettings
from atoll.sample.settings import ENGINE_KEYS, SamplerSettings, SamplingSettings
from atoll.store.checkpoints import CheckpointSettings


class EvalSettings(Settings):
    every: int | None = Field(default=None, ge=1)
    """Steps between evaluations. By default, there is one before training and one after."""
    samples: int = Field(default=4, ge=1)
    """Rollouts for each held-out task."""
    temperature: float | None = Field(default=None, ge=0)
    """The sampling temperature of an evaluation, where 0 is greedy. By default, as in training."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """Sample only from the likeliest tokens whose probabilities add up to this."""
    top_k: int | None = Field(default=None, ge=1)
    """Sample from this many of the likeliest tokens."""
    max_tokens: int | None = Field(default=None, ge=1)
    """The most tokens sampled in one turn. By default, as in training."""
    episode_tokens: int | None = Field(default=None, ge=1)
    """The most tokens sampled in one episode. By default, as in training."""
    sampler: SamplerSettings | None = None

    @model_validator(mode="after")
    def _check_greedy(self) -> Self:
        if self.temperature == 0 and (self.top_p or self.top_k):
            raise ValueError("top_p and top_k have no effect at temperature 0")
        return self


class Recipe(Settings):
    out: Free[NotCopied[Location]]
    """The run folder. By default, `runs/` and the recipe's name."""
    steps: Free[int] = Field(default=100, ge=0)
    """Training steps."""
    seed: int = 0
    """The seed for the order of tasks and for every sampled token."""
    max_lag: int = Field(default=0, ge=0)
    """How many steps old a trained token may be. With 0, rollouts and the learner take turns."""
    publish_every: int = Field(default=1, ge=1)
    """Steps between weight updates of the training sampler. At most `max_lag + 1`."""
    concurrency: Free[int] = Field(default=64, ge=1)
    """The most episodes that run at once."""
    repeatable: bool = False
    """Batch requests in lockstep, so that a run, interrupted or not, always ends with the same weights."""
    secrets: Free[list[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]] | None] = None
    """Names of environment variables to pass on to other machines. Their values are never stored."""
    model: ModelSettings
    hosted: HostedSettings | None = None
    lora: LoraSettings | None = None
    vision: VisionSettings | None = None
    sampling: SamplingSettings = SamplingSettings()
    sampler: Free[SamplerSettings] = SamplerSettings()
    chat: ChatSettings = ChatSettings()
    agent: SerializeAsAny[AgentSettings] = BuiltinSettings()
    algorithm: SerializeAsAny[Algorithm] = Grpo()
    hints: HintSettings | None = None
    taste: TasteSettings | None = None
    learner: Free[LearnerSettings] = LearnerSettings()
    checkpoint: Free[CheckpointSettings] = CheckpointSettings()
    eval: Free[EvalSettings] = EvalSettings()
    track: Free[TrackSettings | None] = None
    gateway: Free[GatewaySettings] = GatewaySettings()
    cluster: Free[ClusterSettings | None] = None
    cloud: Free[CloudSettings | None] = None
    tinker: TinkerSettings | None = None
    islands: IslandSettings | None = None
    envs: list[SerializeAsAny[EnvSettings]] = Field(min_length=1)

    _objects: Objects = PrivateAttr(default_factory=Objects)

    @property
    def objects(self) -> Objects:
        """The Python objects that its keys refer to. A pickled copy of the recipe brings their code along."""
        return self._objects

    def hold(self, objects: Objects) -> None:
        self._objects = objects

    @model_validator(mode="after")
    def _check_best(self) -> Self:
        may_leave_evaluation = self.islands is not None and self.islands.index is not None  # to another island
        if self.checkpoint.best is not None and not self.eval.every and not may_leave_evaluation:
            raise ValueError("checkpoint.best has no effect without eval.every")
        if self.checkpoint.best and self.tinker:
            raise ValueError("checkpoint.best cannot be used with [tinker]: only the latest states are kept there")
        return self

    @model_validator(mode="before")
    @classmethod
    def _hosted_needs_no_model(cls, values: Any) -> Any:
        hosted = values.get("hosted") if isinstance(values, dict) else None
        return {"model": ModelSettings(name=hosted.name), **values} if isinstance(hosted, HostedSettings) else values

    def holds_out_by_default(self, env: EnvSettings) -> bool:
        """Return whether some of this environment's `tasks` are held out, if there are enough of them."""
        # An island that was started by itself may have left the evaluations to another, and must train on the same set.
        is_single_island = self.islands is not None and self.islands.index is not None
        has_held_out = any(each.eval_tasks or each.hold_out for each in self.envs)
        return bool(env.tasks) and env.hold_out is None and not (env.has_episodes or has_held_out or is_single_island)

    def with_hold_out(self, counts: Mapping[int, int]) -> Self:
        """Return a copy in which the environments with these indices have this `hold_out`."""
        envs = list(self.envs)
        for index, count in counts.items():
            envs[index] = envs[index].model_copy(update={"hold_out": count})
        return self.model_copy(update={"envs": envs})

    def unused_tables(self) -> dict[str, str]:
        """Return the tables that have no effect with the rest of the recipe, each with the reason."""
        unused = {}
        has_held_out = any(env.eval_tasks or env.hold_out or self.holds_out_by_default(env) for env in self.envs)
        if not has_held_out and not self.hosted:
            unused["eval"] = "no [[envs]] has eval_tasks, and none of the training tasks is held out"
        if not self.agent.uses_gateway:
            unused["gateway"] = "the built-in agent calls the model in process"
        return unused

    @property
    def env_names(self) -> list[str]:
        """Each environment's `name`. By default that is its kind, with its index if another has the same kind."""
        kinds = [env.kind.rsplit(":", 1)[-1] for env in self.envs]
        return [
            env.name or (kind if kinds.count(kind) == 1 else f"{kind}-{index}")
            for index, (env, kind) in enumerate(zip(self.envs, kinds, strict=True))
        ]

    @property
    def critic_method(self) -> CriticMethod | None:
        """The algorithm, if it trains a critic."""
        return self.algorithm if isinstance(self.algorithm, CriticMethod) else None

    @property
    def distillation(self) -> Distill | None:
        """The algorithm, if it learns from a teacher."""
        return self.algorithm if isinstance(self.algorithm, Distill) else None

    @property
    def samplers(self) -> dict[Split, SamplerSettings]:
        """The training sampler, and the evaluation's if it has one of its own."""
        return {"train": self.sampler, "eval": self.eval.sampler} if self.eval.sampler else {"train": self.sampler}

    @property
    def outside_models(self) -> dict[str, list[EndpointSettings]]:
        """The models that write hints and those that judge, by the name of their table."""
        tables = {"hints": self.hints, "taste": self.taste}
        return {name: table.models for name, table in tables.items() if table and table.models}

    @property
    def learner_ranks(self) -> int:
        return self.cluster.learner_ranks if self.cluster else 1

    @property
    def island_index(self) -> int:
        return (self.islands.index or 0) if self.islands else 0

    @property
    def island_count(self) -> int:
        return self.islands.count if self.islands else 1

    @property
    def gpus_needed(self) -> int:
        """The number of GPUs that the run takes, if it runs on GPUs."""
        total = self.learner_ranks
        for sampler in self.samplers.values():
            if sampler.shares_gpu:
                continue
            total += sampler.gpus_needed
            if not sampler.is_server and self.cluster:  # outside a cluster, it is on the learner's GPU
                total += sampler.replicas
        return total

    @property
    def nccl_variables(self) -> dict[str, str]:
        """The environment variables that the learner needs before NCCL starts, to join its samplers' groups."""
        return {name: value for sampler in self.samplers.values() for name, value in sampler.nccl_variables.items()}

    @property
    def forwarded_variables(self) -> list[str]:
        """The names of the environment variables that other machines need."""
        optional: list[str] = []
        if any(sampler.urls for sampler in self.samplers.values()):
            optional += ENGINE_KEYS
        optional += [model.variable for models in self.outside_models.values() for model in models if model.variable]
        endpoints = [self.hosted, *(env.judge for env in self.envs)]
        optional += [endpoint.variable for endpoint in endpoints if endpoint and endpoint.variable]
        optional += self.variables
        return [*(self.secrets or ()), *(name for name in optional if name in os.environ)]

    def register_credentials(self) -> None:
        """Have this process hide the recipe's credentials wherever an error or a grade quotes them."""
        credentials.learn(self.hidden().values())
        credentials.learn_variables(self.forwarded_variables)

    def redacted(self, error: str) -> str:
        """Return the text of an error without any credential."""
        self.register_credentials()
        return credentials.redact_error(error)

    def resolved(self) -> dict[str, Any]:
        """Return every key that has a value and an effect. The result loads again as the same recipe."""
        return self.model_dump(mode="json", exclude_none=True, exclude=set(self.unused_tables()))

    def stored(self) -> dict[str, Any]:
        """Return `resolved()` with a placeholder for each credential, so that it is safe to store."""
        values, _ = credentials.hide(self.resolved())
        return dict(values)

    def hidden(self) -> dict[str, str]:
        """Return the credentials that `stored()` hides, as the environment variables with which it loads again."""
        _, variables = credentials.hide(self.resolved())
        return variables

    def toml(self) -> str:
        values = self.stored()
        has_carriage_return = "\\r" in repr(values)  # a multi-line string would lose it
        return tomli_w.dumps(values, multiline_strings=not has_carriage_return)
