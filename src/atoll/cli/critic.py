"""`atoll critic`."""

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
        episodes: A run folder. Give it again for more.
        out: The folder to make.
        epochs: Passes over the episodes.
    """
    from atoll.config.load import load, parse_overrides
    from atoll.config.plan import Plan
    from atoll.core.settings import is_url
    from atoll.run import critics

    if is_url(out):
        raise UserError("--out must be a folder on this machine")
    if epochs < 1:
        raise UserError("--epochs must be at least 1")
    made = critics.pretrain(Plan.make(load(recipe, parse_overrides(overrides)), ()), episodes, Path(out), epochs, print)
    print(f"Saved in {out}, bound to its data ({made['data']}), base model, tokenizer and template.")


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
    from atoll.config.load import load, parse_overrides
    from atoll.config.plan import Plan
    from atoll.run import critics
    from atoll.store.places import is_run

    if not episodes and not is_run(critic):
        raise UserError(f"{critic} is not a run folder, so say which episodes to use with --episodes RUN")
    result = critics.measure(Plan.make(load(recipe, parse_overrides(overrides)), ()), critic, episodes or [critic])
    if json:
        print(jsonlib.dumps(result, indent=2))
    elif not result["sets"]:
        count = result["held_out_episodes"]
        why = (
            f"the {count} held-out episodes of each policy have equal rewards"
            if count
            else "there are no held-out episodes"
        )
        print(f"Explained variance is undefined: {why}. It needs a set with mixed rewards.")
    else:
        for found in result["sets"]:
            print(
                f"Policy of step {found['step']}, {found['episodes']} held-out episodes: explained variance "
                f"{found['by_episode']:.3f} by episode, {found['by_token']:.3f} by token"
            )
