"""The recipe: every part's settings, and the rules that span them."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

import tomli_w
from pydantic import Field, SerializeAsAny, model_validator

from atoll.agents.base import AgentSettings
from atoll.agents.builtin import BuiltinSettings
from atoll.agents.claude_code import ClaudeCodeSettings
from atoll.agents.codex import CodexSettings
from atoll.agents.command import CommandSettings
from atoll.agents.custom import CustomAgentSettings
from atoll.agents.function import FunctionSettings
from atoll.cloud.settings import CloudSettings
from atoll.core import credentials
from atoll.core.records import Split
from atoll.core.settings import REFERENCE, Location, Settings
from atoll.core.vision import VisionSettings
from atoll.envs.answer import AnswerSettings
from atoll.envs.base import EnvSettings
from atoll.envs.browser.settings import BrowserSettings
from atoll.envs.custom import CustomSettings
from atoll.envs.harbor import HarborSettings
from atoll.envs.harness import HarnessSettings
from atoll.envs.servers.settings import McpSettings, OpenEnvSettings, ServerSettings
from atoll.envs.shell import ShellSettings
from atoll.envs.shop.text import ShopSettings
from atoll.envs.taskgen import GeneratedSettings, TaskgenSettings
from atoll.gateway.gateway import GatewaySettings
from atoll.gateway.render import ChatSettings
from atoll.hosted import rules as hosted
from atoll.islands.settings import IslandSettings
from atoll.learn.settings import LearnerSettings, TinkerSettings
from atoll.model.settings import LoraSettings, ModelSettings
from atoll.run.cluster.settings import ClusterSettings
from atoll.run.config import presets
from atoll.run.config.algorithms import Algorithm
from atoll.run.config.harness import check_harness
from atoll.run.config.mixtures import check_mixture
from atoll.run.config.presets import Grpo, WithCritic
from atoll.run.config.rao import Rao, check_delegation
from atoll.run.config.rules import check_placement
from atoll.run.config.supervised import Distill, Dpo, Sft
from atoll.run.play.sources import FileSettings, check_sources
from atoll.run.revise.endpoints import EndpointSettings
from atoll.run.revise.hints import HintSettings
from atoll.run.revise.taste import TasteSettings
from atoll.run.store.checkpoints import CheckpointSettings
from atoll.run.trackers import TrackSettings
from atoll.sample.settings import ENGINE_KEYS, SamplerSettings, SamplingSettings

AGENTS: dict[str, type[Settings]] = {
    "builtin": BuiltinSettings,
    "command": CommandSettings,
    "function": FunctionSettings,
    "codex": CodexSettings,
    "claude-code": ClaudeCodeSettings,
}
ENVS: dict[str, type[Settings]] = {
    "shell": ShellSettings,
    "answer": AnswerSettings,
    "harbor": HarborSettings,
    "harness": HarnessSettings,
    "taskgen": TaskgenSettings,
    "generated": GeneratedSettings,
    "openenv": OpenEnvSettings,
    "mcp": McpSettings,
    "shop": ShopSettings,
    "browser": BrowserSettings,
    "file": FileSettings,
}
PRESETS: dict[str, type[Algorithm]] = {
    "grpo": Grpo,
    "dapo": presets.Dapo,
    "dr_grpo": presets.DrGrpo,
    "rloo": presets.Rloo,
    "reinforce_pp": presets.ReinforcePp,
    "gspo": presets.Gspo,
    "cispo": presets.Cispo,
    "gigpo": presets.Gigpo,
    "ppo": presets.Ppo,
    "sao": presets.Sao,
    "rao": Rao,
    "sft": Sft,
    "dpo": Dpo,
    "distill": Distill,
}
# The settings for a `kind` that names the user's own class.
CUSTOM: dict[str, type[Settings]] = {"agent": CustomAgentSettings, "envs": CustomSettings}
# Tables whose keys depend on one of them: that key, its default, and the settings for each of its values.
VARIANTS: dict[str, tuple[str, str | None, Mapping[str, type[Settings]]]] = {
    "agent": ("kind", "builtin", AGENTS),
    "algorithm": ("name", "grpo", PRESETS),
    "envs": ("kind", None, ENVS),
}


def variant(table: str, values: Mapping[str, Any]) -> type[Settings] | None:
    key, default, choices = VARIANTS[table]
    chosen = values.get(key, default)
    if not isinstance(chosen, str):
        return None
    return CUSTOM.get(table) if REFERENCE.fullmatch(chosen) else choices.get(chosen)


class EvalSettings(Settings):
    every: int | None = Field(default=None, ge=1)
    """Steps between evaluations. By default, there is one before training and one after."""
    samples: int = Field(default=4, ge=1)
    """Rollouts for each held-out task."""
    temperature: float | None = Field(default=None, ge=0)
    """By default, the training temperature. 0 is greedy."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """Sample from the likeliest tokens that hold this share."""
    top_k: int | None = Field(default=None, ge=1)
    """Sample from this many of the likeliest tokens."""
    max_tokens: int | None = Field(default=None, ge=1)
    """Tokens of one turn. By default, as in training."""
    episode_tokens: int | None = Field(default=None, ge=1)
    """Tokens sampled in one episode. By default, as in training."""
    sampler: SamplerSettings | None = None

    @model_validator(mode="after")
    def _greedy_has_no_choice(self) -> Self:
        if self.temperature == 0 and (self.top_p or self.top_k):
            raise ValueError("top_p and top_k have no effect at temperature 0")
        return self


class Recipe(Settings):
    out: Location
    """The run folder. By default, `runs/` and the recipe's name."""
    steps: int = Field(default=100, ge=0)
    """Training steps."""
    seed: int = 0
    """Decides the order of tasks and every sampled token."""
    max_lag: int = Field(default=0, ge=0)
    """How many steps old a trained token may be. With 0, rollouts and the learner take turns."""
    publish_every: int = Field(default=1, ge=1)
    """Steps between publications of the weights to the training sampler. At most `max_lag + 1`."""
    concurrency: int = Field(default=64, ge=1)
    """Episodes under way at once, at most."""
    repeatable: bool = False
    """Batch requests in lockstep, so that a run, broken or not, always ends with the same weights."""
    secrets: list[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]] | None = None
    """Names of environment variables to pass on to other machines. Their values are never stored."""
    model: ModelSettings
    lora: LoraSettings | None = None
    vision: VisionSettings | None = None
    sampling: SamplingSettings = SamplingSettings()
    sampler: SamplerSettings = SamplerSettings()
    chat: ChatSettings = ChatSettings()
    agent: SerializeAsAny[AgentSettings] = BuiltinSettings()
    algorithm: SerializeAsAny[Algorithm] = Grpo()
    hints: HintSettings | None = None
    taste: TasteSettings | None = None
    learner: LearnerSettings = LearnerSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    track: TrackSettings | None = None
    gateway: GatewaySettings = GatewaySettings()
    cluster: ClusterSettings | None = None
    cloud: CloudSettings | None = None
    tinker: TinkerSettings | None = None
    islands: IslandSettings | None = None
    envs: list[SerializeAsAny[EnvSettings]] = Field(min_length=1)

    @model_validator(mode="after")
    def _every_key_counts(self) -> Self:
        if self.tinker:
            hosted.check(self)
        check_placement(self)
        check_sources(self)
        check_mixture(self)
        check_harness(self)
        for table, why in self._idle_tables().items():
            if keys := sorted(getattr(self, table).model_fields_set):
                raise ValueError(f"{table}.{keys[0]} has no effect, since {why}")
        builtin = self.agent if isinstance(self.agent, BuiltinSettings) else None
        if builtin and not builtin.compaction and not self.algorithm.train_summaries:
            raise ValueError("algorithm.train_summaries has no effect without [agent.compaction]")
        check_delegation(self)
        if (self.hints or self.taste) and not self.algorithm.needs_rewards:
            table = "hints" if self.hints else "taste"
            raise ValueError(f"[{table}] has no effect with {self.algorithm.name}, which does not learn from rewards")
        if self.repeatable and (self.max_lag or not builtin or self.model.device not in ("auto", "cpu")):
            raise ValueError("repeatable needs max_lag = 0, the built-in agent and the CPU")
        if self.repeatable and any(isinstance(env, ServerSettings) for env in self.envs):
            raise ValueError("repeatable cannot hold with a tool server, where episodes wait their turn for a session")
        if len(set(self.env_names)) < len(self.envs):
            raise ValueError(f"two [[envs]] have the same name: {', '.join(self.env_names)}")
        return self

    def _idle_tables(self) -> dict[str, str]:
        idle = {}
        if not any(env.eval_tasks for env in self.envs):
            idle["eval"] = "no [[envs]] has eval_tasks"
        if not self.agent.uses_gateway:
            idle["gateway"] = "the built-in agent calls the model in process"
        return idle

    @property
    def env_names(self) -> list[str]:
        kinds = [env.kind.rsplit(":", 1)[-1] for env in self.envs]
        return [
            env.name or (kind if kinds.count(kind) == 1 else f"{kind}-{index}")
            for index, (env, kind) in enumerate(zip(self.envs, kinds, strict=True))
        ]

    @property
    def with_critic(self) -> WithCritic | None:
        return self.algorithm if isinstance(self.algorithm, WithCritic) else None

    @property
    def distills(self) -> Distill | None:
        return self.algorithm if isinstance(self.algorithm, Distill) else None

    @property
    def samplers(self) -> dict[Split, SamplerSettings]:
        return {"train": self.sampler, "eval": self.eval.sampler} if self.eval.sampler else {"train": self.sampler}

    @property
    def outside_models(self) -> dict[str, list[EndpointSettings]]:
        tables = {"hints": self.hints, "taste": self.taste}
        return {name: table.models for name, table in tables.items() if table and table.models}

    @property
    def share(self) -> tuple[int, int]:
        """This island's index, and how many there are."""
        return (self.islands.index or 0, self.islands.count) if self.islands else (0, 1)

    @property
    def gpus_needed(self) -> int:
        """If it runs on GPUs. Outside a cluster, an embedded sampler is on the learner's."""
        own = [each for each in self.samplers.values() if not each.shares_gpu]
        embedded = sum(each.replicas for each in own if each.kind == "embedded")
        return sum(each.gpus_needed for each in own) + (self.cluster.learner_ranks + embedded if self.cluster else 1)

    @property
    def passed_on(self) -> list[str]:
        """The environment variables that other machines need."""
        keys = [*ENGINE_KEYS] if any(each.urls for each in self.samplers.values()) else []
        keys += [model.variable for models in self.outside_models.values() for model in models if model.variable]
        keys += [name for env in self.envs for name in env.variables]
        return [*(self.secrets or ()), *filter(os.environ.__contains__, keys)]

    def know_credentials(self) -> None:
        """Have this process hide the recipe's credentials wherever an error or a grade quotes them."""
        credentials.learn(self.hidden().values())
        credentials.learn_variables(self.passed_on)

    def redacted(self, error: str) -> str:
        self.know_credentials()
        return credentials.redact_error(error)

    def resolved(self) -> dict[str, Any]:
        """Every key that has a value and an effect. It loads again as the same recipe."""
        return self.model_dump(mode="json", exclude_none=True, exclude=set(self._idle_tables()))

    def stored(self) -> dict[str, Any]:
        """`resolved`, with a placeholder for each credential. It loads again given the variables of `hidden`."""
        return dict(credentials.hide(self.resolved())[0])

    def hidden(self) -> dict[str, str]:
        return credentials.hide(self.resolved())[1]

    def toml(self) -> str:
        values = self.stored()
        return tomli_w.dumps(values, multiline_strings="\\r" not in repr(values))  # which such a string would lose
