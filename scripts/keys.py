"""Print docs/keys.md from the settings classes, so that the page cannot drift from the code."""

import json
from collections.abc import Iterator, Mapping

from atoll.config.kinds import VARIANTS
from atoll.config.recipe import Recipe
from atoll.core.settings import Settings

HEAD = """# Recipe keys

Every key of a [recipe](recipes.md). `make docs` writes this page from the source. Where the default is blank, the key
is required, or its meaning says what happens without it."""


def rows(kind: type[Settings], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    for key, field in kind.model_fields.items():
        inner = kind.subtable(key)
        if field.description:
            default = None if field.is_required() or field.default_factory else field.default
            shown = "" if default is None or len(text := json.dumps(default)) > 30 else f"`{text}`"
            yield f"`{prefix}{key}`", shown, " ".join(field.description.split()).replace("|", "\\|")
        if inner and kind is not Recipe:
            yield from rows(inner, f"{prefix}{key}." + "N." * ("list[" in str(field.annotation)))


def section(title: str, choices: Mapping[str, type[Settings]], selector: str = "") -> None:
    users: dict[tuple[str, str, str], list[str]] = {}
    for name, kind in choices.items():
        for row in rows(kind):
            if row[0] != f"`{selector}`":
                users.setdefault(row, []).append(f"`{name}`")
    print(f"\n## {title}\n")
    if selector:
        print(f"`{selector}` is one of {', '.join(f'`{name}`' for name in choices)}.\n")
    print("| Key | Default | Meaning |" + " With |" * bool(selector) + "\n|" + "---|" * (3 + bool(selector)))
    for row, names in users.items():
        scope = ["all" if len(names) == len(choices) else ", ".join(names)] if selector else []
        print(f"| {' | '.join([*row, *scope])} |")


print(HEAD)
section("Top level", {"": Recipe})
for table in Recipe.model_fields:
    if table in VARIANTS:
        selector, _, choices, custom = VARIANTS[table]
        own = {"file.py:Name": custom} if custom else {}
        section("`[[envs]]`" if table == "envs" else f"`[{table}]`", {**choices, **own}, selector)
    elif settings := Recipe.subtable(table):
        section(f"`[{table}]`", {"": settings})
