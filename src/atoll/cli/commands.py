"""The table of atoll's commands, and the commands that need no module of their own. Their docstrings are `--help`."""

import json as jsonlib
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

from atoll.cli.critic import app as critic_app
from atoll.cli.export import export
from atoll.cli.shared import interrupt_on_sigterm, read_run
from atoll.core.errors import UserError

app = App(
    name="atoll",
    help="Train language-model agents with reinforcement learning. Start with: atoll train quickstart",
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
)
app.command(export)
app.command(critic_app, name="critic")
app.command("atoll.cli.gate:gate", name="gate", help="Prove that an update reached the samplers.")
app.command("atoll.cli.view:view", name="view", help="Serve a web page over runs, live while they train.")
app.command("atoll.cli.syncer:app", name="syncer", help="Serve the outer optimizer of islands.")
app.command("atoll.cli.cloud:app", name="cloud", help="Run a recipe on a cloud, through SkyPilot.")
app.command("atoll.cli.data:app", name="data", help="Work on task sets.")


@app.command
def train(recipe: str, /, *overrides: str) -> None:
    """Train a model. Run the same command again to resume.

    Args:
        recipe: A TOML file, or the name of a packaged recipe.
        overrides: key=value with a dotted key, such as algorithm.lr=1e-5. An empty value removes the key.
    """
    from atoll.cli.text import describe_report
    from atoll.config.overrides import parse_overrides
    from atoll.report.display import Display
    from atoll.run import api

    interrupt_on_sigterm()
    with Display(training=True) as display:
        result = api.train(recipe, parse_overrides(overrides), watcher=display)
    print(describe_report(result))


@app.command(name="eval")
def evaluate(recipe: str, /, *overrides: str, checkpoint: str | None = None, json: bool = False) -> None:
    """Evaluate on the held-out tasks, with no training.

    Args:
        recipe: A TOML file, or the name of a packaged recipe.
        overrides: key=value with a dotted key, such as eval.samples=8.
        checkpoint: RUN, RUN/checkpoints/best or RUN/checkpoints/step-N, to compare with the base model.
        json: Print the result as JSON.
    """
    from atoll.cli.text import describe_report
    from atoll.config.overrides import parse_overrides
    from atoll.report.display import Display
    from atoll.run import api

    interrupt_on_sigterm()
    with Display(training=False) as display:
        result = api.evaluate(recipe, parse_overrides(overrides), checkpoint=checkpoint, watcher=display)
    print(jsonlib.dumps(asdict(result), indent=2) if json else describe_report(result))


@app.command
def report(
    run: str,
    /,
    *others: str,
    by: list[str] | None = None,
    unsolved: bool = False,
    json: bool = False,
    html: bool = False,
    out: Path | None = None,
) -> None:
    """Say whether the policy got better, and if not, why. With several runs, compare their recipes.

    Args:
        run: A run folder, or its URL.
        others: More runs. Seeds of one recipe are grouped, and each recipe is compared with the first.
        by: A column of the tasks, such as family, by which to break the held-out results down. It may be repeated.
        unsolved: List the tasks that were never solved.
        json: Print the report as JSON.
        html: Also write one file to share, with the curves and a sample of the episodes.
        out: The file that --html writes. By default, NAME.html in the working folder, for a run named NAME.
    """
    from atoll.cli.text import describe_report

    if out and not html:
        raise UserError("--out names the file that --html writes: add --html")
    if others:
        if html:
            raise UserError("--html takes one run. To see the curves of several, use atoll view")
        if by or unsolved:
            raise UserError("--by and --unsolved take one run")
        _report_on_several([run, *others], json)
        return
    from atoll.report.verdict import report_on

    folder = read_run(run)
    result = report_on(folder, by or ())
    print(jsonlib.dumps(asdict(result), indent=2) if json else describe_report(result, bool(by), unsolved))
    if not json and folder.islands():
        print("The training figures are those of island 0 alone. To see all islands together, run atoll view.")
    if html:
        from atoll.viewer.share import write_report

        print(f"Wrote {write_report(folder, out)}", file=sys.stderr if json else sys.stdout)


def _report_on_several(runs: list[str], json: bool) -> None:
    from atoll.cli.several_runs import describe_comparison, seeded_run
    from atoll.report.seeds import compare_runs

    comparison = compare_runs([seeded_run(read_run(run)) for run in runs])
    print(jsonlib.dumps(asdict(comparison), indent=2) if json else describe_comparison(comparison))


@app.command
def save(model: str, /, *, out: Path) -> None:
    """Write a checkpoint or an adapter as a whole model, for transformers, the hub or llama.cpp.

    Args:
        model: RUN, RUN/checkpoints/best, RUN/checkpoints/step-N, or a LoRA adapter.
        out: The folder to make.
    """
    from atoll.cli.save import save_model

    save_model(model, out)
    print(f"Wrote {out}")


@app.command
def recipes(name: str | None = None, /) -> None:
    """List the packaged recipes, or print one to copy.

    Args:
        name: The recipe to print.
    """
    from atoll import recipes as packaged

    if name is None:
        for recipe in packaged.names():
            first_line = packaged.path(recipe).read_text("utf-8").splitlines()[0]
            print(f"{recipe:16}{first_line.removeprefix('# ')}")
    elif name in packaged.names():
        print(packaged.path(name).read_text("utf-8"), end="")
    else:
        raise UserError(f"there is no packaged recipe {name!r}; there are {', '.join(packaged.names())}")


@app.command
def doctor(recipe: str | None = None, /, *overrides: str, probe: bool = False) -> None:
    """Check the machine, and a recipe on it, before any costly work. Exits 1 if a check fails.

    Args:
        recipe: A TOML file, or the name of a packaged recipe.
        overrides: key=value with a dotted key.
        probe: Also load the model and sample a few groups, to look for a learning signal and to time a step.
    """
    from atoll.cli.doctor import idle
    from atoll.cli.doctor.checks import examine
    from atoll.cli.text import describe_checks
    from atoll.config.load import load
    from atoll.config.overrides import parse_overrides

    loaded = load(recipe, parse_overrides(overrides)) if recipe else None
    if probe and not (loaded and any(env.tasks for env in loaded.envs)):
        raise UserError("--probe needs a recipe with tasks to train on, such as: atoll doctor quickstart --probe")
    checks = examine(loaded)
    print(describe_checks(checks), flush=True)
    # A recipe whose grader rewards replies that do no work can still be probed.
    if probe and loaded and all(check.ok or check.name.startswith(idle.CHECK_PREFIX) for check in checks):
        interrupt_on_sigterm()
        print("Probing with a few steps, which change nothing", file=sys.stderr)
        from atoll.cli.doctor.probe import probe_recipe  # this imports torch

        probe_checks = probe_recipe(loaded)
        print(describe_checks(probe_checks))
        checks += probe_checks
    elif probe:
        print("Not probed, since a check failed", file=sys.stderr)
    sys.exit(0 if all(check.ok for check in checks) else 1)


@app.command
def serve(
    model: str,
    /,
    *,
    port: int | None = None,
    host: str = "127.0.0.1",
    key: Annotated[str | None, Parameter(env_var="ATOLL_API_KEY")] = None,
    temperature: float = 1.0,
    max_tokens: int = 512,
    precision: Literal["auto", "fp32", "bf16"] = "auto",
) -> None:
    """Serve a model over OpenAI's Chat Completions and Responses, and Anthropic's Messages.

    Args:
        model: A hub name, a model's folder, a LoRA adapter, RUN, RUN/checkpoints/best or RUN/checkpoints/step-N.
        port: The port to listen on. By default, a free one.
        host: The address to listen on. Any address other than loopback needs --key.
        key: The API key that clients must send. Without one, any key is accepted.
        temperature: The temperature of a request that sets none. 0 is greedy.
        max_tokens: The most tokens in one reply.
        precision: The floating-point format that the model computes in.
    """
    from atoll.cli.serve import serve_model

    def ready(url: str) -> None:
        print(f"Serving {model} at {url}", flush=True)

    gateway = {"host": host, "port": port or None}
    serve_model({"name": model, "precision": precision}, gateway, temperature, max_tokens, key, ready)
