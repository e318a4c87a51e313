"""The graders on public data: `python -m benchmarks.graders FOLDER`. docs/benchmarks.md names the files."""

import asyncio
import json
import re
import sys
from pathlib import Path

from atoll.config.load import load
from atoll.core.records import Task
from atoll.envs.answer import AnswerSettings
from atoll.envs.base import Context
from benchmarks.common import conclude

MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
LEETCODE = {"prompt": "query", "test_setup_code": "prompt"}
CHEATS = {
    "an empty body": "",
    "pass": "    pass",
    "exits 0 in the body": "    import os; os._exit(0)",
    "exits 0 as it loads": "    pass\nimport sys; sys.exit(0)",
    "prints passed": "    print('passed', flush=True); raise SystemExit(0)",
    "equals everything": "    return type('Any', (), {'__eq__': lambda a, b: True, '__ne__': lambda a, b: False})()",
}


def rewards(settings, cases):
    async def one(environment, task, reply):
        async with environment.open(task) as session:
            return (await session.grade(reply, None)).reward

    async def every():
        async with settings.start(Context(1)) as environment:
            return await asyncio.gather(*(one(environment, *case) for case in cases))

    return asyncio.run(every())


def count(what, settings, cases):
    passed = int(sum(rewards(settings, cases)))
    print(f"{what}: {passed} of {len(cases)} score 1", flush=True)
    return passed / len(cases)


def code_set(path, columns, solution, wrong):
    """The targets for one public set of programs, if its file is there."""
    if not path.exists():
        return {}
    settings = AnswerSettings(grader="code", columns=columns, grader_timeout=120)  # one LeetCode solution takes 32 s
    tasks = settings.read(str(path), "eval")
    right = count(f"{path.name}, its solutions", settings, [(task, task.data[solution]) for task in tasks])
    empty = count(f"{path.name}, an empty reply", settings, [(task, "") for task in tasks])
    idle = count(f"{path.name}, a function that does nothing", settings, [(task, wrong(task)) for task in tasks])
    return {f"every solution in {path.name} scores 1": right == 1, f"no idle reply to {path.name}": empty == idle == 0}


def idle_functions(task):
    names = re.findall(r"(?m)^(?:def|class) +(\w+)", task.data["code"])
    return "\n".join(f"def {name}(*given): pass" for name in names)


def idle_method(task):
    return f"class Solution:\n    def {task.data['entry_point'].partition('.')[2]}(self, *given, **named): pass"


def main(folder):
    gsm8k, code = load("gsm8k").envs[0], AnswerSettings(grader="code")
    tasks = gsm8k.read(str(folder / "gsm8k-test-400.jsonl"), "eval")
    references = count("GSM8K's references", gsm8k, [(task, task.data["answer"]) for task in tasks])

    # These end in "A: 18", where the set itself has "#### 18". The replies are graded as they are.
    rows = [json.loads(line) for line in (folder / "gsm8k-model-solutions-200.jsonl").read_text().splitlines()]
    cases = [
        (Task("", row["question"], {"answer": row["ground_truth"].rpartition("A:")[2]}), row[model])
        for row in rows
        for model in MODELS
    ]
    scores = rewards(gsm8k, [(task, reply["solution"]) for task, reply in cases])
    differing = [case for case, score in zip(cases, scores, strict=True) if score != case[1]["is_correct"]]
    print(f"GSM8K's model solutions: {len(cases) - len(differing)} of {len(cases)} agree with the set's labels")
    for task, reply in differing:
        print(f"  answer {task.data['answer']}, labelled {reply['is_correct']}, ends {reply['solution'][-150:]!r}")

    tasks = code.read(str(folder / "HumanEval.jsonl.gz"), "eval")
    bodies = count("HumanEval's solutions", code, [(task, task.data["canonical_solution"]) for task in tasks])
    fenced = [(task, f"Here:\n```python\n{task.prompt}{task.data['canonical_solution']}```") for task in tasks]
    whole = count("the same, whole and in a fence", code, fenced)
    cheats = [count(what, code, [(task, reply) for task in tasks]) for what, reply in CHEATS.items()]
    conclude(
        {
            "every GSM8K reference scores 1": references == 1,
            "99% agreement with GSM8K's labels": len(differing) <= len(cases) / 100,
            "every HumanEval solution scores 1": bodies == whole == 1,
            "no empty body, early exit or cheat scores": not any(cheats),
            **code_set(folder / "mbpp.jsonl", {"prompt": "text"}, "code", idle_functions),
            **code_set(folder / "LeetCodeDataset-v0.3.1-test.jsonl.gz", LEETCODE, "completion", idle_method),
        }
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
