"""Which agents may report their own reward."""

from typing import TYPE_CHECKING

from atoll.envs.harness import HarnessSettings

if TYPE_CHECKING:
    from atoll.run.config.recipe import Recipe


def check_harness(recipe: "Recipe") -> None:
    """Raises `ValueError` if an environment would wait for a reward that its agent cannot or may not give."""
    harnesses = [index for index, env in enumerate(recipe.envs) if isinstance(env, HarnessSettings)]
    if not harnesses:
        return
    agent, where = recipe.agent, f'envs.{harnesses[0]}.kind = "harness" takes its reward from the agent'
    if agent.needs().processes:
        raise ValueError(
            f"{where}, and an agent inside the sandbox can never report one, since the model could write it there: "
            "run your harness on the host, or choose an environment that grades, such as shell or harbor"
        )
    if agent.kind not in ("command", "function"):
        raise ValueError(f'{where}: set agent.kind to "command" or "function"')
    if len(harnesses) == len(recipe.envs) and getattr(agent, "task_fields", None):
        raise ValueError("agent.task_fields has no effect, since a harness is given the whole row")
