import csv

import pytest

import atoll
from atoll.store.folder import RunFolder

GPQA = {"Question": "Which flows?", "Correct Answer": "Mercury", "Record ID": "r1", "Explanation": "It melts early."}
ROWS = {
    "gsm8k": {"question": "What is twice 600?", "answer": "2 * 600 = 1200\n#### 1,200"},
    "aime": {"id": 60, "problem": "Find $3 \\cdot 11$.", "solution": "Multiply.", "answer": "033"},
    "gpqa-diamond": GPQA | {f"Incorrect Answer {n}": each for n, each in enumerate(["Iron", "Tin", "Lead"], 1)},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_a_local_file_of_the_sets_shape_is_evaluated(tmp_path, models, name):
    with open(tmp_path / "set.csv", "w", newline="") as file:
        csv.writer(file).writerows([ROWS[name], ROWS[name].values()])
    keys = {"model.name": models(), "eval.max_tokens": 4, "envs.0.eval_tasks": tmp_path / "set.csv"}
    assert atoll.evaluate(name, {**keys, "out": tmp_path / "run"}).tasks == 1
    episodes = list(RunFolder.open(next(tmp_path.rglob("events.jsonl")).parent).episodes())
    assert episodes and all(each.status == "ok" and each.info["feedback"] for each in episodes)


def test_training_one_is_refused_before_its_set_is_loaded():
    with pytest.raises(atoll.UserError, match="nothing to train on"):
        atoll.train("gsm8k", {"envs.0.eval_tasks": "absent.jsonl"})
