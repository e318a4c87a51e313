"""A step on Spider's questions beside TRL's GRPOTrainer: `python -m benchmarks.spider_step FOLDER [TASKS]`.

GRPOTrainer takes one turn, so here the reply is the query. Both sides have the model, adapter, limit and grader of
examples/sql, and the same tasks, and each is timed on its first step. A small term for length makes the rewards of
every group differ, so that atoll can skip no rows.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import tomli_w

from atoll.config.load import load
from atoll.core import plugins
from atoll.core.records import Task
from benchmarks.common import conclude, train
from benchmarks.spider import RECIPE, use
from benchmarks.step import CONTINUOUS
from benchmarks.trl_grpo import best_seconds


def example(name):
    return plugins.load(str(RECIPE.with_name(name)))


def score(task, reply):
    return example("grader.py:score")(task, reply) - len(reply) / 1e4


def reward(completions, db_id, query, **_):
    tasks = [Task("task", "", {"db_id": name, "query": wanted}) for name, wanted in zip(db_id, query, strict=True)]
    return [score(task, message["content"]) for task, (message,) in zip(tasks, completions, strict=True)]


def one_turn(row):
    system = example("database.py:instructions")(row["db_id"]).replace("by calling run_query with", "with only")
    prompt = [{"role": "system", "content": system}, {"role": "user", "content": row["question"]}]
    return {"prompt": prompt, "db_id": row["db_id"], "query": row["query"]}


def time_atoll(recipe, rows):
    with tempfile.TemporaryDirectory() as folder:
        (tasks := Path(folder, "tasks.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        values = {
            "steps": 1,
            "model": {"name": recipe.model.name, "device": "cpu"},
            "sampling": {"max_tokens": recipe.sampling.max_tokens},
            "algorithm": {"tasks_per_step": len(rows), "lr": recipe.algorithm.lr},
            "lora": {"rank": recipe.lora.rank},
            "learner": {"micro_batch_tokens": recipe.learner.budget("cpu")},
            "envs": [{"kind": "answer", "tasks": str(tasks), "grader": "benchmarks.spider_step:score"}],
        }
        (file := Path(folder, "recipe.toml")).write_text(tomli_w.dumps(values))
        return train(file, Path(folder, "run"), model=recipe.model.name)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", type=int, nargs="?", default=2, help="in the step, each with 8 rollouts")
    arguments = parser.parse_args()
    use(arguments.folder)
    recipe = load(RECIPE)
    rows = [
        one_turn(row) for row in random.Random(0).sample(example("database.py:questions")("train"), arguments.tasks)
    ]

    ours = time_atoll(recipe, rows)
    [step], precision = ours.steps, ours.events[0]["precision"]
    print(f"atoll in {precision}: {step['seconds']:.1f} s, of which {step['rollout_seconds']:.1f} s are rollouts")
    print(f"{step['flat_tokens']} flat tokens become {step['computed_tokens']}", flush=True)

    settings = {"max_completion_length": recipe.sampling.max_tokens, "learning_rate": recipe.algorithm.lr}
    lora = {"r": recipe.lora.rank, "lora_alpha": 2 * recipe.lora.rank, "target_modules": "all-linear"}
    theirs = best_seconds(rows, reward, settings, precision, [4, 8], [CONTINUOUS], model=recipe.model.name, lora=lora)
    print(f"TRL at its best: {theirs:.1f} s, {theirs / step['seconds']:.1f} times as long")
    conclude({"faster than TRL": theirs > step["seconds"]})


if __name__ == "__main__":
    main()
