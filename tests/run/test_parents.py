"""A new run goes on from another's weights, names it, and knows which tasks it trained on."""

import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import atoll
from atoll.cli.text import describe_report
from atoll.config.lineage import Parent
from atoll.config.load import load
from atoll.core.errors import UserError
from atoll.placement.files import input_files
from atoll.run.seen_tasks import TrainingTasks
from atoll.store.names import open_weights


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def hold_out_two_seen_tasks(project):
    """They have other ids and another spelling. One more was in the parent's set, and was never drawn."""
    drawn = sorted({int(episode.task_id.removeprefix("train")) for episode in project.episodes()})
    undrawn = next(number for number in range(20) if number not in drawn)
    project.tasks([{"prompt": f"Train  {n}."} for n in [*drawn[:2], undrawn]] + [{}] * 2, "eval_tasks")
    project.tasks([{"prompt": f"new {n}"} for n in range(8)])


def test_the_refusal_of_a_changed_resume_says_how_to_go_on(project):
    project.train()
    with pytest.raises(UserError, match="as a new run") as refusal:
        project.train("algorithm.lr=1e-3")
    child = project.folder / "child"
    report = project.train("algorithm.lr=1e-3", f"out={child}", str(refusal.value).split()[-1])
    assert project.events("publish", child)[0]["hash"] == project.events("publish")[-1]["hash"]
    assert f"Started from: {project.out}, at step 2" in describe_report(report)
    assert "Its base model is the run `run` at step 2." in (child / "model/README.md").read_text()


@pytest.mark.slow
def test_tasks_that_an_ancestor_trained_on_are_not_held_out(project):
    project.train()
    hold_out_two_seen_tasks(project)
    assert atoll.evaluate(project.path, checkpoint=project.out).tasks == 3
    child, grandchild = project.folder / "child", project.folder / "grandchild"
    first = project.train(f"out={child}", f"model.name={project.out}/model", "steps=1")
    shutil.rmtree(project.out)
    second = project.train(f"out={grandchild}", f"model.name={child}", "steps=1")
    for report in (first, second):
        assert project.events("eval", report.out)[-1]["trained_on"] == [True, True, False, False, False]
        assert report.tasks == 3
        assert "2 of the 5 held-out tasks, such as test0, are not new" in describe_report(report)
        assert "also trained on, and are left out" in ModelCard.load(f"{report.model}/README.md").text


def test_a_checkpoint_has_seen_only_the_tasks_before_it(project):
    project.train("checkpoint.every=1")
    seen = [Parent.of(open_weights(project.out / f"checkpoints/step-{step}"), step).fingerprints for step in (1, 2)]
    assert len(seen[0]) == 2 and len(seen[1]) == 4 and set(seen[0]) < set(seen[1])


def test_a_parent_that_recorded_no_tasks_is_reported(project, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TrainingTasks, "inherited", lambda _: {"fingerprints": [], "complete": False})
        project.train("steps=1")
    project.hold_out(2)
    report = atoll.evaluate(project.path, {"model.name": str(project.out)})
    assert "did not record on which tasks" in describe_report(report)


@pytest.mark.slow
def test_an_adapter_on_top_of_an_adapter_opens_in_transformers(project):
    project.train("lora.rank=2")
    child = project.folder / "child"
    project.train("lora.rank=4", "lora.merge=true", f"out={child}", f"model.name={project.out}")
    ids = torch.arange(3, 12)[None]
    logits = [AutoModelForCausalLM.from_pretrained(child / name)(ids).logits for name in ("model", "merged")]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="atoll save"):
        input_files(load(project.path, {"model.name": str(child)}))


def test_a_cloud_job_gets_the_parents_model_and_event_log(project):
    project.train("steps=1")
    files = input_files(load(project.path, {"model.name": str(project.out)}))
    assert {project.out / "events.jsonl", project.out / "model/model.safetensors"} <= files
    assert not [file for file in files if "checkpoints" in file.parts]


def test_a_checkpoint_is_a_teacher(project):
    project.train("checkpoint.every=1")
    teacher = project.out / "checkpoints/step-1"
    out = project.folder / "student"
    project.train(
        "algorithm.name=distill", "algorithm.on_policy=true", f"algorithm.teacher={teacher}", f"out={out}", "steps=1"
    )
    [rebuilt] = project.folder.glob("cache/atoll/models/*/model.safetensors")
    trained = load_file(project.out / "checkpoints/step-00000001/actor/weights.safetensors")
    torch.testing.assert_close(load_file(rebuilt), trained, atol=0, rtol=0)
    assert project.events("step", out)[0]["grad_norm"] > 0
