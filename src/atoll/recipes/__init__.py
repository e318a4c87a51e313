"""Packaged recipes and their task generators. The comment on a recipe's first line describes it."""

from pathlib import Path

FOLDER = Path(__file__).parent

# The keys that a packaged recipe does without if the user's overrides rule them out.
OPTIONAL_KEYS = {
    "quickstart": [
        "model.frozen_share",
        "algorithm.curriculum",
        "algorithm.replay",
        "algorithm.replay_temperature",
        "algorithm.cap_truncated",
        "algorithm.lr_decay",
        "algorithm.lr_decay_updates",
        "envs.0.command_timeout",
    ]
}


def names() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("*.toml"))


def path(name: str) -> Path:
    return FOLDER / f"{name}.toml"
