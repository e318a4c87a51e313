"""Packaged recipes and their task generators. The comment on a recipe's first line describes it."""

from pathlib import Path

FOLDER = Path(__file__).parent


def names() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("*.toml"))


def path(name: str) -> Path:
    return FOLDER / f"{name}.toml"
