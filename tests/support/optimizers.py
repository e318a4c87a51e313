"""A recipe's learner, and what a few updates do to the weights that one process holds."""

from atoll.placement.models import make_actor, make_critic
from tests.support.tensors import forest


def build(recipe, folder, hardware):
    return (make_critic if recipe.critic_method else make_actor)(recipe, folder, hardware)


def updates(recipe, folder, hardware):
    learner = build(recipe, folder, hardware)
    learner.frees_gradients = False
    masters = learner.optimizer.masters

    def copies(part):
        return {name: part(master).detach().to("cpu", copy=True) for name, master in masters.items()}

    found = {"start": copies(lambda master: master), "gradients": {}}
    for seed in range(3):
        learner.step(forest(seed)[:4])
        found["gradients"][seed] = copies(lambda master: master.grad)
    return found | {"end": copies(lambda master: master)}
