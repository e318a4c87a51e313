"""The registry of methods. To add one, add the line that names its settings class."""

from atoll.algorithms.base import Algorithm
from atoll.core.settings import registry

PRESETS: dict[str, type[Algorithm]] = registry(
    "name",
    "atoll.algorithms.grpo:Grpo",
    "atoll.algorithms.dapo:Dapo",
    "atoll.algorithms.dr_grpo:DrGrpo",
    "atoll.algorithms.rloo:Rloo",
    "atoll.algorithms.maxrl:MaxRl",
    "atoll.algorithms.reinforce_pp:ReinforcePp",
    "atoll.algorithms.gspo:Gspo",
    "atoll.algorithms.cispo:Cispo",
    "atoll.algorithms.gigpo:Gigpo",
    "atoll.algorithms.ppo:Ppo",
    "atoll.algorithms.sao:Sao",
    "atoll.algorithms.rao:Rao",
    "atoll.algorithms.sft:Sft",
    "atoll.algorithms.dpo:Dpo",
    "atoll.algorithms.distill:Distill",
)
