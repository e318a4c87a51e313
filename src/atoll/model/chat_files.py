"""Make the files of a saved model describe the chat format that it was trained in."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from atoll.core.vision import read_json


def write_template(folder: Path, source: str, end_token: str) -> None:
    """Replace the chat template, and make the token with which it ends a reply the tokenizer's eos token."""
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
    for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        if "chat_template" in read_json(folder / name):
            _update(folder / name, {"chat_template": source})
    if "eos_token" in source:  # another eos token would change what this template writes
        return
    _update(folder / "tokenizer_config.json", {"eos_token": end_token})
    if (folder / "special_tokens_map.json").exists():
        _update(folder / "special_tokens_map.json", {"eos_token": end_token})


def write_stop_ids(folder: Path, stop_ids: Sequence[int], base: Path) -> None:
    """Make `generate` stop at each of these tokens. `base` is the folder of the model that training started from."""
    file = folder / "generation_config.json"
    settings = read_json(file)
    if not file.exists():  # transformers would have taken these from config.json
        config = read_json(base / "config.json")
        config = (config.get("text_config") or {}) | config
        settings = {key: config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    eos = settings.get("eos_token_id")
    known = [eos] if isinstance(eos, int) else eos or []
    if missing := [id for id in stop_ids if id not in known]:
        _update(file, settings | {"eos_token_id": [*missing, *known]})


def _update(file: Path, changes: dict[str, Any]) -> None:
    file.write_text(json.dumps(read_json(file) | changes, indent=1))
