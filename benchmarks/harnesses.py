"""How much of each request extends the one before, for each real harness. It needs what .ci/run installs.

The replies are scripted, so that every harness works through nine turns and solves its task. The programs, their
sandboxes, the gateway and the tokenizer are real. With run folders as arguments, it measures their episodes instead.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

import pytest

from atoll.store.folder import RunFolder
from benchmarks.common import conclude
from tests.support.chats import TEMPLATES
from tests.support.harnesses import SOLUTIONS, Extension, solve

TARGET = 0.9
THOUGHT = (
    f"<think>\n{'I should consider what the last result tells me before I choose the next step. ' * 6}\n</think>\n\n"
)
QWEN3 = {"chat.template": str(TEMPLATES / "qwen3.jinja")}
# What starts each reply, and the recipe's overrides.
CHATS = {
    "no reasoning": ("", {}),
    "Qwen3's template": (THOUGHT, QWEN3),
    "with keep_reasoning": (THOUGHT, QWEN3 | {"chat.keep_reasoning": True}),
}


def show(label, extension):
    sizes = f"{len(extension.after)} requests of {min(extension.after):,} to {max(extension.after):,} tokens"
    reused = f"reused {extension.reused:.1%} (lowest {extension.least_reused:.1%})"
    print(f"{label:<38} {reused}, kept {extension.kept:6.1%}, {sizes}", flush=True)


def measure(name, thought, overrides):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        episode, _ = asyncio.run(solve(name, Path(folder), monkeypatch, thought, overrides))
    if episode.reward != 1:
        sys.exit(f"{name} did not solve its task: {episode.detail or episode.info}")
    return Extension.of(episode)


def main():
    targets = {}
    for name in SOLUTIONS:
        found = {chat: measure(name, *CHATS[chat]) for chat in CHATS}
        for chat, extension in found.items():
            show(f"{name}, {chat}", extension)
        held = [found["no reasoning"], found["with keep_reasoning"]]
        targets[f"{name} reuses {TARGET:.0%} of its requests' tokens"] = all(each.reused >= TARGET for each in held)
    return targets


if __name__ == "__main__":
    for run in sys.argv[1:]:
        show(run, Extension.of(*RunFolder.open(Path(run)).episodes()))
    if not sys.argv[1:]:
        conclude(main())
