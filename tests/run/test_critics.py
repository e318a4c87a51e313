"""`atoll critic`."""

import json

import pytest

from atoll.cli.critic import evaluate, pretrain
from atoll.core.errors import UserError
from tests.support.models import tiny_model

SAO = ("algorithm.name=sao", "algorithm.critic.lr=3e-3", "algorithm.critic.head_lr=1e-2", "agent.max_turns=1")


def rows(count, first=0):
    """Both sets number their ids from 0."""
    return [{"id": n, "prompt": f"{first + n} " + ("no", "yes")[n % 2] * 8, "reward": n % 2} for n in range(count)]


def measured(project, capsys, critic, **options):
    capsys.readouterr()
    evaluate(str(project.path), *SAO, critic=critic, json=True, **options)
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def critic(project):
    project.tasks(rows(20))
    project.tasks(rows(6, 20), "eval_tasks")
    project.train("steps=10", "agent.max_turns=1")
    pretrain(str(project.path), *SAO, episodes=[project.out], out=project.folder / "critic", epochs=8)
    return project.folder / "critic"


@pytest.mark.slow
def test_a_pretrained_critic_explains_held_out_returns_and_starts_a_run(project, critic, capsys):
    found = measured(project, capsys, critic, episodes=[project.out])
    assert [(each["step"], each["episodes"]) for each in found["sets"]] == [(0, 24), (10, 24)]
    assert all(each["by_episode"] > 0.8 and each["by_token"] > 0.8 for each in found["sets"])

    out = project.folder / "sao"
    project.train(*SAO, f"out={out}", f"algorithm.critic.pretrained={critic}", "algorithm.tasks_per_step=10", "steps=1")
    assert project.events("step", out)[0]["critic"]["explained_variance"] > 0.8
    assert len(measured(project, capsys, out)["sets"]) == 2


@pytest.mark.slow
def test_it_is_bound_to_its_model_template_head_and_data(project, critic):
    (project.folder / "other.jinja").write_text("{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    start = (*SAO, f"out={project.folder}/sao", f"algorithm.critic.pretrained={critic}")
    for word, told in [
        (f"model.name={tiny_model(project.folder / 'other', seed=1)}", "another base model"),
        (f"chat.template={project.folder}/other.jinja", "another tokenizer or template"),
        ("algorithm.critic.head=hl_gauss", "another value head"),
    ]:
        with pytest.raises(UserError, match=told):
            project.train(*start, word)
    manifest = json.loads((critic / "critic.json").read_text())
    (critic / "critic.json").write_text(json.dumps(manifest | {"data": "other"}))
    with pytest.raises(UserError, match="no longer match its hash"):
        project.train(*start)


def test_equal_rewards_make_no_critic_and_no_figure(project, capsys):
    project.tasks([{"reward": 0}] * 4)
    project.hold_out(reward=0)
    project.train(*SAO)
    with pytest.raises(UserError, match="all 16 have reward 0"):
        pretrain(str(project.path), *SAO, episodes=[project.out], out=project.folder / "critic")
    evaluate(str(project.path), *SAO, critic=project.out)
    assert "Explained variance is undefined" in capsys.readouterr().out


def test_a_task_that_was_trained_on_is_not_held_out(project, capsys):
    project.tasks(rows(4))
    project.tasks([{**row, "id": f"again{n}"} for n, row in enumerate(rows(4))], "eval_tasks")
    assert "4 of the 4 held-out tasks are also training tasks" in project.train(*SAO).findings[0].message
    assert measured(project, capsys, project.out) == {"held_out_episodes": 0, "sets": []}
