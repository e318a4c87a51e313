"""Several environments in one run."""

import json
from collections import Counter

import pytest
import tomli_w

import atoll
from atoll.config.load import load
from atoll.config.mixtures import training_mix


def spread(project, *tables):
    project.values["envs"] = [project.values["envs"][0] | {"name": f"e{n}"} | table for n, table in enumerate(tables)]
    project.path.write_text(tomli_w.dumps(project.values))


def counts(project, step):
    return Counter(env for env, _ in {(e.env, e.group) for e in project.episodes() if e.step == step})


def test_25_minimums_of_2_fill_a_step_of_50(project):
    spread(project, *[{"minimum": 2, "weight": n + 1} for n in range(25)])
    project.train("algorithm.tasks_per_step=50", "algorithm.group_size=2", "agent.max_turns=1")
    assert counts(project, 1) == counts(project, 2) == {f"e{n}": 2 for n in range(25)}
    assert all(len(event["envs"]) == 25 for event in project.events("step"))


def test_a_resume_goes_on_in_each_environment(project):
    spread(project, {"weight": 3}, {})
    for steps in (1, 2):
        project.train(f"steps={steps}", "algorithm.tasks_per_step=4")
    assert counts(project, 1) == counts(project, 2) == {"e0": 3, "e1": 1}
    assert len({(e.env, e.task_id) for e in project.episodes()}) == 8


def test_a_minimum_that_always_fails_stops_the_run_and_is_named(project):
    (project.folder / "bad.jsonl").write_text(json.dumps({"prompt": "x", "outage": True}))
    spread(project, {}, {"minimum": 1, "tasks": "bad.jsonl"})
    with pytest.raises(atoll.RunError, match=r"the grader broke.*They are of e1"):
        project.train()


@pytest.mark.parametrize(
    "tables, cause",
    [
        ([{"minimum": 2}, {"minimum": 1}], "add up to 3 tasks, but algorithm.tasks_per_step is 2"),
        ([{"minimum": 2}, {"weight": 5}], "envs.1 would never be trained on"),
        ([{"weight": 2}], "envs.0.weight has no effect with one environment"),
        ([{"weight": 0}, {}], "envs.0.weight"),
    ],
)
def test_an_impossible_mixture_is_refused(project, tables, cause):
    spread(project, *tables)
    with pytest.raises(atoll.UserError, match=cause):
        load(project.path)


def test_with_no_weight_the_rest_goes_by_the_count_of_tasks(project):
    spread(project, {"minimum": 1}, {})
    mixture, order = training_mix(load(project.path), [0] * 3 + [1] * 9)
    assert mixture.weights == [3, 9] and {order[2 * n + 1] for n in range(9)} == set(range(3, 12))
