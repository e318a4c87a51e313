"""A saved model's card says where it is from and how it did, and nothing about this machine."""

import pytest
import tomli_w
from huggingface_hub import ModelCard

from atoll.report.card import model_card
from atoll.store import mirror


def test_it_has_the_reports_verdict_and_no_path_or_credential(project, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "key-0123456789")
    project.hold_out(3)
    report = project.train("steps=1", "envs.0.name=key-0123456789")
    card = ModelCard.load(f"{report.model}/README.md")
    assert "**Inconclusive.**" in card.text and f"| pass@1 after | {report.after:.3f} |" in card.text
    assert "| `algorithm.lr` | 0.01 |" in card.text and "| `train.jsonl` | `test.jsonl` |" in card.text
    assert "/" not in card.content and "key-0123456789" not in card.content and not card.data.base_model


@pytest.mark.parametrize(
    ("is_adapter", "parent", "relation"),
    [(False, False, "finetune"), (True, False, "adapter"), (False, True, "finetune"), (True, True, None)],
)
def test_hub_names_go_into_the_metadata(is_adapter, parent, relation):
    recipe = {"seed": 0, "algorithm": {"name": "grpo"}, "chat": {"options": {}}}
    recipe["model"] = {"name": "/home/me/runs/first" if parent else "org/base"}
    recipe["envs"] = [{"tasks": "hub:org/sums:main:train", "eval_tasks": "s3://private-bucket/test.jsonl"}]
    start = {"type": "start", "atoll": "1", "identity": recipe, "env_names": ["sums"]}
    if parent:
        start["parent"] = {"run": "/home/me/runs/first", "step": 3, "base_model": "org/base", "held_out": 0}
    card = ModelCard(model_card("/home/me/runs/mine", tomli_w.dumps(recipe).encode(), [start], 0, is_adapter))
    assert (card.data.base_model, card.data.get("base_model_relation")) == (relation and "org/base", relation)
    assert (card.data.datasets, card.data.library_name) == (["org/sums"], "peft" if is_adapter else "transformers")
    assert "home" not in card.content and "private-bucket" not in card.content


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_the_users_edits_stay_until_the_model_changes_and_their_own_file_for_good(project, monkeypatch, scheme):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "cache"))
    monkeypatch.setattr(mirror, "INTERVAL", 0.02)
    project.hold_out(2)
    words = f"out={scheme}{project.out}", "lora.rank=2", "lora.merge=true"
    project.train(*words, "steps=1")
    card, own = project.out / "model/README.md", project.out / "merged/README.md"
    card.write_text(edited := card.read_text().replace("---\n", "---\nlicense: mit\n", 1))
    own.write_text("mine")
    project.train(*words, "steps=1")
    assert card.read_text() == edited and not list(project.out.glob("*/*.bak"))
    project.train(*words, "steps=2")
    assert "by 2 steps" in card.read_text() and own.read_text() == "mine"
    assert [file.read_text() for file in project.out.glob("*/*.bak")] == [edited]
