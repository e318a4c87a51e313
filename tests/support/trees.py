"""Trees of episodes: made by hand, or played by the real worker against a script."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from atoll.config.plan import Plan
from atoll.config.recipe import Recipe
from atoll.config.tables import build
from atoll.core.records import Episode
from atoll.rollout.groups import Rollouts
from atoll.rollout.judging import Judges
from atoll.rollout.worker import open_worker
from tests.support.outside import renderer
from tests.support.scripted import ScriptedSampler


def tree(name, reward, *children):
    """Each child is its success, or a tuple of that and its own children."""
    root = Episode(name, "task", "group", reward=reward)

    def grow(parent, children):
        for number, child in enumerate(children):
            own, *below = child if isinstance(child, tuple) else (child,)
            node = Episode(f"{parent.id}.{number}", "task", "group", reward=own, parent=parent.id)
            node.depth = parent.depth + 1
            root.descendants.append(node)
            grow(node, below)

    grow(root, children)
    return root


@asynccontextmanager
async def playing(plan):
    """`await play(script, index)` gives the root episode of a task, and the sampler that followed the script."""
    async with open_worker(plan, plan.env_context(b"k" * 32)) as worker:

        async def play(script, index=0):
            sampler = ScriptedSampler(plan.renderer, script)

            @asynccontextmanager
            async def lease(_):
                yield sampler

            rollouts = Rollouts(plan, worker, {"train": SimpleNamespace(lease=lease)}, None, Judges(plan, {}))
            ((root, run),) = rollouts.group("train", index, "g", 1)
            await run()
            return root, sampler

        yield play


def small_plan(folder, task, env, agent, **tables):
    values = {"out": "run", "model": {"name": "none"}, "agent": agent, "envs": [env], **tables}
    recipe = build(Recipe, values, "", folder)
    return Plan(recipe, {"train": [(0, task)], "eval": []}, recipe.agent.build(), folder, renderer(folder / "t"), 4000)
