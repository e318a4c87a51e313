import pytest

from atoll.config.load import load
from tests.support.graders import grades
from tests.support.sandboxes import usable


@pytest.mark.slow
async def test_each_environment_has_thirty_unseen_tasks_that_the_example_does_not_solve():
    usable("bubblewrap")
    for env in load("multi-domain").envs:
        train, held_out = env.read(env.tasks, "train"), env.read(env.eval_tasks, "eval")
        seen = {str((task.prompt, task.data.get("choices"))) for task in train}
        assert len(held_out) == 30 and not seen & {str((task.prompt, task.data.get("choices"))) for task in held_out}
        if env.name in ("math", "code"):
            cases = [(task, task.prompt[2]["content"]) for task in held_out]
            assert sum(grade.reward for grade in await grades(env.grader, cases, grader_timeout=120)) < 5
