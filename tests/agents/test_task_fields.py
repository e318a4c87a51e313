import json

import pytest

from atoll.core.errors import UserError

FUNCTION = """
import json, pathlib, httpx
def agent(job):
    pathlib.Path(__file__).with_name("given").write_text(json.dumps(vars(job)))
    body = {"model": "policy", "messages": job.messages}
    httpx.post(f"{job.openai_base_url}/chat/completions", json=body, headers={"x-api-key": job.api_key}, timeout=60)
"""
PROGRAM = """
import json, os, types, mine
task = json.load(open(os.environ["ATOLL_TASK"]))
mine.agent(types.SimpleNamespace(**task, openai_base_url=os.environ["OPENAI_BASE_URL"], api_key=os.environ["OPENAI_API_KEY"]))
"""  # noqa: E501
AGENTS = {"function": {"function": "mine.py:agent"}, "command": {"command": ["python", "program.py"]}}


def prepare(project, kind, fields):
    (project.folder / "mine.py").write_text(FUNCTION)
    (project.folder / "program.py").write_text(PROGRAM)
    project.values["agent"] = {"kind": kind, "task_fields": fields, **AGENTS[kind]}
    project.tasks([{"db_id": "pets", "meta": {"level": 2, "gold": "the secret"}, "answer": "the secret"}])


@pytest.mark.slow
@pytest.mark.parametrize("kind", AGENTS)
def test_the_agent_gets_the_named_columns_and_no_others(project, kind):
    prepare(project, kind, ["db_id", "meta.level"])
    project.train("steps=1", "algorithm.tasks_per_step=1", "algorithm.group_size=1")
    given = (project.folder / "given").read_text()
    assert json.loads(given)["fields"] == {"db_id": "pets", "meta.level": 2}
    assert "the secret" not in given


def test_a_column_that_the_held_out_tasks_lack_is_refused_before_the_model_is_read(project):
    prepare(project, "function", ["db_id"])
    project.hold_out(2, database="pets")
    with pytest.raises(UserError, match=r"agent\.task_fields: no eval task has a column 'db_id'.*database"):
        project.train("model.name=/nowhere")
