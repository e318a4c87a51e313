"""The `[sampling]` and `[sampler]` tables."""

import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from atoll.core.settings import Free, LocalPath, NotCopied, Settings

# No user or password, since a recipe is stored with its run.
SERVER_URL = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:(?P<port>\d+))?(/[\w./~-]*)?", re.ASCII)
ENGINE_KEYS = ("VLLM_API_KEY", "SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY")


class SamplingSettings(Settings):
    temperature: float = Field(default=1.0, ge=0.01)
    """Training samples from the whole distribution at this temperature."""
    max_tokens: int = Field(default=512, ge=1)
    """Tokens of one turn, at most."""
    episode_tokens: int | None = Field(default=None, ge=1)
    """Tokens sampled in one episode, at most."""
    context: int | None = Field(default=None, ge=16)
    """Prompt and reply of one turn together, at most. By default, the model's own limit."""
    cache_mb: Free[int | None] = Field(default=None, ge=1)
    """Size of the prefix cache. By default 1,024, or a quarter of a GPU's free memory. One sequence always fits."""


class SamplerSettings(Settings):
    kind: Literal["embedded", "vllm", "sglang"] = "embedded"
    """The engine."""
    replicas: int = Field(default=1, ge=1)
    """Copies of it that the run starts. An episode stays on one."""
    gpus: int = Field(default=1, ge=1)
    """GPUs of each replica, with tensor parallelism."""
    command: list[str] | None = Field(default=None, min_length=1)
    """What stands for `vllm serve` or `sglang serve`, if the engine lives in an environment of its own."""
    args: list[str] | None = None
    """More arguments for that program."""
    urls: list[str] | None = Field(default=None, min_length=1)
    """Servers that are running already, one for each replica."""
    transfer: Literal["disk", "collective"] = "disk"
    """How full weights reach a server: through files, or the engine's own broadcast from the learner."""
    folder: NotCopied[LocalPath | None] = None
    """Where weights or adapters are written for a server. With `urls`, the servers must see it at the same path."""
    shares_gpu: bool = False
    """Take turns with the learner on its GPUs."""

    @field_validator("urls")
    @classmethod
    def _are_servers(cls, urls: list[str] | None) -> list[str] | None:
        if not all((match := SERVER_URL.fullmatch(url)) and int(match["port"] or 0) < 65536 for url in urls or ()):
            raise ValueError("each must be like http://host:8000, with no password: keys come from the environment")
        roots = urls and [url.rstrip("/").removesuffix("/v1") for url in urls]
        if roots and len(set(roots)) < len(roots):
            raise ValueError("a server is named twice")
        return roots

    @model_validator(mode="after")
    def _every_key_counts(self) -> Self:
        idle: dict[str, str] = {}
        if self.transfer == "collective":
            idle["folder"] = "a collective transfer writes no files"
        if self.urls:
            idle |= dict.fromkeys(("replicas", "gpus", "command", "args"), "the servers of urls are running already")
        if self.kind == "embedded":
            keys = ("gpus", "command", "args", "urls", "transfer", "folder", "shares_gpu")
            idle = dict.fromkeys(keys, 'kind is "embedded", and not "vllm" or "sglang"')
        for key, why in idle.items():
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} has no effect, since {why}")
        if self.shares_gpu and self.urls:
            raise ValueError("shares_gpu is for servers that the run starts, and not for urls")
        if self.shares_gpu and self.transfer == "collective":
            raise ValueError('shares_gpu needs transfer = "disk": a broadcast cannot have both its ends on one GPU')
        if self.urls and self.transfer == "disk" and not self.folder:
            raise ValueError("urls needs a folder that the servers see at the same path, to read new weights from")
        return self

    @property
    def count(self) -> int:
        return len(self.urls) if self.urls else self.replicas

    @property
    def gpus_needed(self) -> int:
        """By the servers that the run starts."""
        return 0 if self.kind == "embedded" or self.urls else self.replicas * self.gpus
