"""`atoll critic` pretrains a critic on stored episodes, or measures one."""

import json as jsonlib
from pathlib import Path

from cyclopts import App

from atoll.core.errors import UserError

app = App(help="Pretrain a critic, or measure one.")


@app.command
def pretrain(recipe: str, /, *overrides: str, episodes: list[str], out: str, epochs: int = 1) -> None:
    """Fit the recipe's critic to stored training episodes. Use the result as algorithm.critic.pretrained.

    Args:
        recipe: A TOML file, or the name of a packaged recipe. It gives the model and the critic's settings.
        overrides: key=value with a dotted key.
        episodes: A run folder whose episodes are used. Repeat the option for more runs.
        out: The new folder to save the critic in.
        epochs: The number of passes over the episodes.
    """
    from atoll.config.load import load
    from atoll.config.overrides import parse_overrides
    from atoll.config.plan import Plan
    from atoll.core.settings import is_url
    from atoll.run import critics

    if is_url(out):
        raise UserError("--out must be a folder on this machine")
    if epochs < 1:
        raise UserError("--epochs must be at least 1")
    plan = Plan.make(load(recipe, parse_overrides(overrides)), ())
    manifest = critics.pretrain(plan, episodes, Path(out), epochs, print)
    print(f"Saved in {out}, bound to its data ({manifest['data']}), base model, tokenizer and template.")


@app.command(name="eval")
def evaluate(
    recipe: str, /, *overrides: str, critic: str, episodes: list[str] | None = None, json: bool = False
) -> None:
    """Report a critic's explained variance on held-out episodes with mixed rewards.

    Args:
        recipe: A TOML file, or the name of a packaged recipe. It gives the model and the critic's settings.
        overrides: key=value with a dotted key.
        critic: A pretrained critic, or a run folder for the critic of its latest checkpoint.
        episodes: A run folder whose evaluation episodes are used. By default, the critic's own run.
        json: Print the result as JSON.
    """
    from atoll.config.load import load
    from atoll.config.overrides import parse_overrides
    from atoll.config.plan import Plan
    from atoll.run import critics
    from atoll.store.places import is_run

    if not episodes and not is_run(critic):
        raise UserError(f"{critic} is not a run folder, so say which episodes to use with --episodes RUN")
    plan = Plan.make(load(recipe, parse_overrides(overrides)), ())
    result = critics.measure(plan, critic, episodes or [critic])
    if json:
        print(jsonlib.dumps(result, indent=2))
    elif not result["sets"]:
        if count := result["held_out_episodes"]:
            why = f"the {count} held-out episodes of each policy have equal rewards"
        else:
            why = "there are no held-out episodes"
        print(f"Explained variance is undefined: {why}. It needs a set with mixed rewards.")
    else:
        for measured in result["sets"]:
            print(
                f"Policy of step {measured['step']}, {measured['episodes']} held-out episodes: explained variance "
                f"{measured['by_episode']:.3f} by episode, {measured['by_token']:.3f} by token"
            )
