"""`atoll doctor` finds a grader that pays for no work."""

import pytest

from atoll.cli.doctor.idle import idle_replies
from atoll.config.load import load
from atoll.config.plan import Plan


@pytest.mark.parametrize(
    ("reward", "ok", "said"),
    [
        ("reply == task.data['answer']", True, "noise earn nothing on 3 tasks"),
        ("reply in task.data['answer']", False, "an empty reply is a success on 3 of 3 tasks"),
        (
            "task.data['answer'] in reply",
            False,
            "the question repeated is a success on 1 of 3 tasks, with up to 1 on train1",
        ),
        ("len(reply) > 50", False, "noise is a success"),
        ("0.5 * bool(reply)", True, "noise is rewarded on 3 of 3 tasks, with up to 0.5"),
        ("int(reply) == 4", True, "earn nothing"),
    ],
)
def test_a_grader(project, reward, ok, said):
    (project.folder / "grader.py").write_text(f"def score(task, reply): return {reward}")
    project.values["envs"] = [{"kind": "answer", "grader": "grader.py:score"}]
    project.tasks([{"answer": "7"}, {"answer": "1"}, {"answer": "9"}])
    (check,) = idle_replies(Plan.make(load(project.path), ("train",)))
    assert check.ok == ok and said in check.detail


def test_a_check_that_passes_before_any_command(project):
    project.values["envs"] = [{"kind": "shell", "sandbox": "virtual"}]
    project.tasks([{"check": "test -f made"}, {"check": "! test -f junk"}])
    (check,) = idle_replies(Plan.make(load(project.path), ("train",)))
    assert not check.ok and "an empty reply is a success on 1 of 2 tasks, with up to 1 on train1" in check.detail
