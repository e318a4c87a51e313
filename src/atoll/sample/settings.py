"""The `[sampling]` and `[sampler]` tables."""

import os
import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from atoll.core.settings import Free, LocalPath, NotCopied, Settings

# A URL may have no user or password, since a recipe is stored with its run.
SERVER_URL = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:(?P<port>\d+))?(/[\w./~-]*)?", re.ASCII)
ENGINE_KEYS = ("VLLM_API_KEY", "SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY")
CUMEM = "NCCL_CUMEM_ENABLE"


class SamplingSettings(Settings):
    temperature: float = Field(default=1.0, ge=0.01)
    """Training samples from the whole distribution at this temperature."""
    max_tokens: int = Field(default=512, ge=1)
    """The most tokens that are sampled in one turn."""
    episode_tokens: int | None = Field(default=None, ge=1)
    """The most tokens that are sampled in one episode."""
    context: int | None = Field(default=None, ge=16)
    """The most tokens in the prompt and reply of one turn together. By default, the model's own limit."""
    cache_mb: Free[int | None] = Field(default=None, ge=1)
    """The prefix cache in MB. By default 1,024, or a quarter of a GPU's free memory. One sequence always fits."""
    routing_replay: Free[bool | None] = None
    """Train a mixture with the experts that the sampler chose. By default it is on wherever that is possible."""


class SamplerSettings(Settings):
    kind: Literal["auto", "embedded", "vllm", "sglang"] = "auto"
    """The inference engine. `auto` takes vLLM or SGLang on CUDA, if one is installed and can serve the recipe."""
    replicas: int = Field(default=1, ge=1)
    """The number of copies of the engine that the run starts. An episode stays on one of them."""
    gpus: int = Field(default=1, ge=1)
    """The number of GPUs for each replica, which uses them with tensor parallelism."""
    command: list[str] | None = Field(default=None, min_length=1)
    """The command to run in place of `vllm serve` or `sglang serve`, if the engine is installed elsewhere."""
    args: list[str] | None = None
    """Extra arguments for the engine's command."""
    urls: list[str] | None = Field(default=None, min_length=1)
    """The URLs of servers that are already running. Each is one replica."""
    transfer: Literal["disk", "collective"] | None = None
    """How full weights reach a server. By default in files, or with `shares_gpu` on CUDA in the GPU's memory."""
    folder: NotCopied[LocalPath | None] = None
    """Where weights or adapters are written for a server. With `urls`, the servers must see it at the same path."""
    shares_gpu: bool = False
    """Run on the learner's GPUs, and take turns with it."""

    @field_validator("urls")
    @classmethod
    def _normalise_urls(cls, urls: list[str] | None) -> list[str] | None:
        if not urls:
            return urls
        for url in urls:
            match = SERVER_URL.fullmatch(url)
            if not match or int(match["port"] or 0) >= 65536:
                raise ValueError("each must be like http://host:8000, with no password: keys come from the environment")
        roots = [url.rstrip("/").removesuffix("/v1") for url in urls]
        if len(set(roots)) < len(roots):
            raise ValueError("a server is named twice")
        return roots

    @model_validator(mode="after")
    def _refuse_unused_or_conflicting_keys(self) -> Self:
        unused: dict[str, str] = {}  # the reason why each key would have no effect
        if self.transfer == "collective":
            unused["folder"] = "a collective transfer writes no files"
        if self.urls:
            start_keys = ("replicas", "gpus", "command", "args")
            unused |= dict.fromkeys(start_keys, "the servers of urls are running already")
        if not self.is_server:
            keys = ["gpus", "command", "args", "urls", "folder", "shares_gpu"]
            if self.transfer != "disk":  # the recipes of stored runs have that value with every kind
                keys.append("transfer")
            unused = dict.fromkeys(keys, f'kind is "{self.kind}", and not "vllm" or "sglang"')
        for key, why in unused.items():
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} has no effect, since {why}")
        if self.shares_gpu and self.urls:
            raise ValueError("shares_gpu is for servers that the run starts, and not for urls")
        if self.shares_gpu and self.transfer == "collective":
            raise ValueError('shares_gpu cannot go with "collective": a broadcast cannot have both ends on one GPU')
        if self.urls and self.transfer != "collective" and not self.folder:
            raise ValueError("urls needs a folder that the servers see at the same path, to read new weights from")
        return self

    @property
    def is_server(self) -> bool:
        """Whether it is vLLM or SGLang. `auto` stands for the embedded sampler, unless a run's start replaces it."""
        return self.kind in ("vllm", "sglang")

    @property
    def nccl_variables(self) -> dict[str, str]:
        """The environment variables that the learner and the servers must agree on, and have before NCCL starts."""
        if self.kind != "sglang" or self.transfer != "collective":
            return {}
        # SGLang's default is 0 and NCCL's is 1, and ends that differ cannot connect. This flag of SGLang's forces 1.
        if "--enable-symm-mem" in (self.args or ()):
            return {CUMEM: "1"}
        return {CUMEM: os.environ.get(CUMEM, "0")}

    @property
    def count(self) -> int:
        """The number of replicas."""
        return len(self.urls) if self.urls else self.replicas

    @property
    def gpus_needed(self) -> int:
        """The number of GPUs for all the servers that the run starts."""
        return 0 if not self.is_server or self.urls else self.replicas * self.gpus
