"""A saved model's card: its base model, method, tasks and verdict, under the metadata that the hub reads.

A card is published, so it names a file or a run only by the last part of its path, and of the recipe it has no text.
"""

import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from atoll.core.credentials import redact
from atoll.core.printable import step_count
from atoll.core.records import Event
from atoll.core.settings import HUB
from atoll.report.verdict import make_report
from atoll.store.events import last_event

_HUB_NAME = re.compile(r"([\w.-]+/)?[\w.-]+")
_PYTHON_OBJECT = re.compile(r"python\.[0-9a-f]+:\w+")  # a recipe stores this in place of rows that were in memory
MEANINGS = {
    "improved": "It does better than its base model on held-out tasks.",
    "worse": "It does worse than its base model on held-out tasks.",
    "no_change": "It does as well as its base model on held-out tasks.",
    "inconclusive": "The held-out tasks do not show whether it is better than its base model.",
    "not_evaluated": "It has not been compared with its base model on held-out tasks.",
}


def model_card(run: str, recipe_toml: bytes, events: Sequence[Event], step: int, is_adapter: bool) -> str:
    """Return the card of the weights that a run had after `step`. `events` must be those that no rollback undid."""
    recipe = tomllib.loads(recipe_toml.decode())
    start = last_event(events, "start")
    sections = [
        f"---\n{yaml.safe_dump(_metadata(recipe, start, is_adapter), sort_keys=False)}---",
        f"# {_short(run)}",
        _origin(recipe, start, step, is_adapter),
        "## Verdict",
        *_verdict(events, step),
        "## Method",
        _table(("Setting", "Value"), _method(recipe)),
        "## Tasks",
        _table(("Environment", "Training tasks", "Held-out tasks"), _tasks(recipe, start)),
        *_judges(recipe, start),
        *filter(None, [prompt_notice(recipe)]),
    ]
    return redact("\n\n".join(sections) + "\n")


def hub_base(start: Event) -> str | None:
    """Return the hub name of the model that a run, or the first of its ancestors, started from."""
    if start.get("parent"):
        return start["parent"]["base_model"]
    name = start["identity"]["model"]["name"]
    return name if _HUB_NAME.fullmatch(name) else None


def prompt_notice(recipe: dict[str, Any]) -> str | None:
    """Say what a stored recipe put before each task. A model that has always seen it may do badly without it."""
    names = {"system": "a system prompt", "examples": "worked examples"}
    parts = [name for key, name in names.items() if any(env.get(key) for env in recipe["envs"])]
    if not parts:
        return None
    return (
        f"In training and evaluation, tasks came after {' and '.join(parts)}, which the run's `recipe.toml` has. "
        "Start your requests in the same way, or the model may do worse."
    )


def _metadata(recipe: dict[str, Any], start: Event, is_adapter: bool) -> dict[str, Any]:
    metadata: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
    base = hub_base(start)
    # An adapter that was trained on top of another run does not fit the model on the hub.
    if base and not (is_adapter and start.get("parent")):
        metadata |= {"base_model": base, "base_model_relation": "adapter" if is_adapter else "finetune"}
    sources = [HUB.fullmatch(str(env.get("tasks"))) for env in recipe["envs"]]
    if datasets := sorted({source["name"] for source in sources if source}):
        metadata["datasets"] = datasets
    return metadata | {"tags": ["atoll", recipe["algorithm"]["name"], *(["lora"] if "lora" in recipe else [])]}


def _origin(recipe: dict[str, Any], start: Event, step: int, is_adapter: bool) -> str:
    hub_name = hub_base(start)
    base = f"`{hub_name or _short(recipe['model']['name'])}`"
    if parent := start.get("parent"):
        base = f"the run `{_short(parent['run'])}` at step {parent['step']}"
        if hub_name:
            base += f", which comes from `{hub_name}`"
    what = "This LoRA adapter" if is_adapter else "This model"
    return (
        f"{what} was trained with atoll {start['atoll']}, by {step_count(step)} of `{recipe['algorithm']['name']}`. "
        f"Its base model is {base}."
    )


def _verdict(events: Sequence[Event], step: int) -> Iterator[str]:
    report = make_report(events)
    best = report.best
    if step == report.steps:
        yield f"**{report.verdict.replace('_', ' ').capitalize()}.** {MEANINGS[report.verdict]}"
        if report.verdict != "not_evaluated":
            yield _figures(vars(report))
        for measure, value in report.held_out.get("after", {}).items():
            if "before" in report.held_out:
                yield f"Held-out rows, `{measure}`: {report.held_out['before'][measure]:.3f} before, {value:.3f} after."
    elif best and step == best["step"]:
        yield "This is the run's best checkpoint. The held-out tasks that chose it are left out of its figures."
        yield _figures(best) if best["tasks"] else "No other task was held out, so it has none."
    else:
        yield "This checkpoint has no verdict, which a run gives only for its last weights."
        return
    start = last_event(events, "start")
    parent = start.get("parent") or {}
    if start.get("leaks") or parent.get("seen"):
        evaluation = last_event(events, "eval")
        has_others = evaluation and not all(evaluation.get("trained_on", [False]))
        yield "Some held-out tasks were also trained on, " + ("and are left out." if has_others else "and are counted.")
    if not parent.get("complete", True):
        yield "It is not known whether the earlier run trained on the held-out tasks."


def _figures(figures: dict[str, Any]) -> str:
    rows = [
        ("Held-out tasks", str(figures["tasks"])),
        ("pass@1 before", f"{figures['before']:.3f}"),
        ("pass@1 after", f"{figures['after']:.3f}"),
    ]
    for name, key in (("Gain in pass@1", "gain"), ("Gain in reward", "reward_gain")):
        if figures[key] is not None:
            low, high = figures[f"{key}_ci95"]
            rows.append((name, f"{figures[key]:+.3f} (95% interval {low:+.3f} to {high:+.3f})"))
    return _table(("Measure", "Value"), rows)


def _method(recipe: dict[str, Any]) -> list[tuple[str, str]]:
    """Only numbers and switches are listed, since any text might be a path or a secret."""
    tables = {name: recipe.get(name, {}) for name in ("algorithm", "model", "lora", "sampling", "eval")}
    tables["chat.options"] = recipe["chat"]["options"]
    rows = [("`seed`", str(recipe["seed"]))]
    for name, table in tables.items():
        rows += [
            (f"`{name}.{key}`", json.dumps(value)) for key, value in table.items() if isinstance(value, int | float)
        ]
    if teacher := recipe["algorithm"].get("teacher"):
        rows.append(("`algorithm.teacher`", f"`{teacher if _HUB_NAME.fullmatch(teacher) else _short(teacher)}`"))
    return rows


def _tasks(recipe: dict[str, Any], start: Event) -> list[tuple[str, str, str]]:
    envs = zip(start["env_names"], recipe["envs"], strict=True)
    return [(_short(name), _source(env.get("tasks")), _held_out(env)) for name, env in envs]


def _judges(recipe: dict[str, Any], start: Event) -> Iterator[str]:
    for name, env in zip(start["env_names"], recipe["envs"], strict=True):
        if judge := env.get("judge"):
            share = "The reward" if judge["only"] else "Part of the reward"
            yield f"{share} in {_short(name)} is the opinion of another model, `{_short(judge['name'])}`."


def _held_out(env: dict[str, Any]) -> str:
    set_aside = f"{env['hold_out']} of those tasks, which were not trained on" if env.get("hold_out") else ""
    return ", and ".join(filter(None, [_source(env.get("eval_tasks")), set_aside]))


def _source(source: Any) -> str:
    if not isinstance(source, str):
        return ""
    if _PYTHON_OBJECT.fullmatch(source):
        return "given in Python"
    return f"`{source if HUB.fullmatch(source) else _short(source)}`"


def _short(place: str) -> str:
    """Return the last part of a path or a URL."""
    return re.split(r"[/\\]", place.rstrip("/\\"))[-1]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
