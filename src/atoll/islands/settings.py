"""The `[islands]` table of a recipe."""

import os
import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from atoll.core.errors import UserError
from atoll.core.settings import REFERENCE, Free, Input, Reference, Settings

Transport = Literal["fp32", "bf16", "int4"]
URL = re.compile(r"https?://(\[[\da-fA-F:]+\]|[\w-]+(\.[\w-]+)*)(:\d{1,5})?(/[\w./-]*)?", re.ASCII)
# A run that starts the other islands itself gives them a random secret in this variable. Unlike ATOLL_SECRET, it does
# not sign their event logs.
LOCAL_SECRET = "ATOLL_LOCAL_SECRET"


class IslandSettings(Settings):
    count: int = Field(default=2, ge=1, le=256)
    """How many islands train together. Each takes `steps` steps of `tasks_per_step` tasks."""
    index: int | None = Field(default=None, ge=0)
    """Which island this is, from 0. By default, all of them are started on this machine."""
    syncer: Free[Input[Reference | None]] = None
    """The URL of `atoll syncer`, or your own subclass of `atoll.Sync`. By default, a syncer is started here."""
    interval: int = Field(default=8, ge=1)
    """Steps between two exchanges of the same weights (H). They are sent in this many fragments, one per step."""
    delay: int = Field(default=1, ge=0)
    """Steps that an island trains between sending a fragment and mixing in the result (τ)."""
    mix: float = Field(default=0.5, ge=0, lt=1)
    """The share of its own weights that an island keeps when the global ones arrive (α)."""
    outer_lr: float = Field(default=1.0, gt=0, le=10)
    """The outer learning rate. 1, with no momentum, is plain averaging."""
    outer_momentum: float = Field(default=0.0, ge=0, lt=1)
    """The outer optimizer's Nesterov momentum."""
    transport: Transport = "fp32"
    """The number format of the weight changes that are sent. What `bf16` and `int4` round away is sent later."""
    quorum: Free[int | None] = Field(default=None, ge=1)
    """How many islands must contribute before a round can close. By default, all."""
    grace: Free[float] = Field(default=10.0, ge=0)
    """Seconds that a round with its quorum waits for the other live islands."""
    timeout: Free[float] = Field(default=600.0, gt=0)
    """Seconds without the syncer, or without a quorum of live islands, after which an island gives up. An island that
    makes no progress for this long, and ten times the longest update, is not live."""

    @field_validator("syncer")
    @classmethod
    def _url_or_class(cls, syncer: str | None) -> str | None:
        if syncer is not None and not URL.fullmatch(syncer) and not REFERENCE.fullmatch(syncer):
            raise ValueError("it should be a URL, such as http://host:7600, or file.py:Name")
        return syncer

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.index is not None and self.index >= self.count:
            raise ValueError(f"index counts from 0, so it must be under count = {self.count}")
        if self.index is not None and not self.syncer:
            raise ValueError("index needs syncer, the address that the islands meet at")
        if self.needed > self.count:
            raise ValueError(f"quorum cannot be over count = {self.count}")
        changed = self.model_dump(exclude_defaults=True)
        if self.own_class:
            if unused := sorted(changed.keys() - {"count", "index", "syncer", "interval", "timeout"}):
                raise ValueError(f"{unused[0]} has no effect on a sync of your own")
            return self
        if self.delay >= self.interval:
            raise ValueError(f"delay = {self.delay} must be under interval = {self.interval}")
        if self.needed == self.count and "grace" in changed:
            raise ValueError("grace has no effect unless quorum is under count")
        return self

    @property
    def needed(self) -> int:
        """The number of islands that make a quorum."""
        return self.quorum or self.count

    @property
    def own_class(self) -> str | None:
        """The reference to the user's subclass of `Sync`, if `syncer` is one."""
        return self.syncer if self.syncer and not URL.fullmatch(self.syncer) else None

    def agreed(self) -> dict[str, Any]:
        """Return the keys that must be the same for the syncer and every island."""
        values = self.model_dump(exclude={"index", "syncer", "quorum", "grace", "timeout"})
        return {f"islands.{key}": value for key, value in values.items()}


def shared_secret() -> bytes:
    secret = os.environ.get(LOCAL_SECRET) or os.environ.get("ATOLL_SECRET")
    if not secret:
        raise UserError("set ATOLL_SECRET to the same long random text for the syncer and for every island")
    return os.fsencode(secret)
