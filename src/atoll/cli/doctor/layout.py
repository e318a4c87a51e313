"""Try to divide a recipe's models among the learner's ranks, with no weights and no other process."""

from functools import partial

import psutil

from atoll.config.plan import Plan
from atoll.core.records import Check
from atoll.learn.division import divide
from atoll.learn.ranks import Ranks
from atoll.model.hardware import Hardware
from atoll.model.lora import Adapter
from atoll.model.network import Network
from atoll.model.size import list_weights


def check_layout(plan: Plan, hardware: Hardware) -> Check:
    """Raise the `UserError` that the learner would, if a model cannot be divided as `[learner]` asks."""
    recipe = plan.recipe
    folders = [plan.model, plan.teacher.folder] if plan.teacher else [plan.model]
    # The trials' random weights are views of one fp32 tensor, which is as large as the largest weight.
    needed = 4 * max(weight.shape.numel() for folder in folders for weight in list_weights(folder, None))
    if hardware.device == "cpu" and needed > psutil.virtual_memory().available / 2:
        return Check("sharding", True, f"not tried, since that takes {needed / 1e9:.0f} GB of this machine's memory")
    ranks = Ranks.of(recipe.learner, hardware.device, recipe.learner_ranks)
    adapt = partial(Adapter, settings=recipe.lora) if recipe.lora else None
    divide(
        Network(plan.model, hardware, adapt=adapt, vision=recipe.vision, frozen_share=recipe.model.frozen_share), ranks
    )
    if plan.teacher:
        divide(Network(plan.teacher.folder, hardware, vision=recipe.vision), ranks)
    return Check("sharding", True, f"the model can be divided among {ranks.size} ranks")
