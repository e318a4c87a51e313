"""The `math` grader on Minerva and MATH-500: `python -m benchmarks.maths FOLDER`.

docs/benchmarks.md names the files.
"""

import asyncio
import json
import re
import sys
from pathlib import Path

from atoll.core.records import Task
from atoll.envs.answer import AnswerSettings
from atoll.envs.base import Context
from benchmarks.common import conclude

SETTINGS = AnswerSettings(grader="math")


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def last_box(solution):
    """Find the answer without the grader's help."""
    text = solution.rpartition("\\boxed{")[2]
    depth = 1
    for position, character in enumerate(text):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return text[:position].strip()
    raise ValueError(f"no box closes in {solution!r}")


def changed(answer):
    """Change the answer's last digit."""
    return re.sub(r"\d(?=\D*\Z)", lambda digit: str((int(digit[0]) + 1) % 10), answer)


def boxed(answer):
    return f"The final answer is $\\boxed{{{answer}}}$."


def rewards(cases):
    """Grade each (question, answer, reply). A task that is refused gives None."""

    async def one(environment, question, answer, reply):
        task = Task("", question, {"answer": answer})
        try:
            SETTINGS.check_task(task)
        except ValueError:
            return None
        async with environment.open(task) as session:
            return (await session.grade(reply, None)).reward

    async def every():
        async with SETTINGS.start(Context(1)) as environment:
            return [await one(environment, *case) for case in cases]

    return asyncio.run(every())


def agreement(what, cases, labels):
    """Print how many rewards equal their labels, and each that does not. Return the share that do."""
    scores = rewards(cases)
    differing = [(case, score) for case, score, label in zip(cases, scores, labels, strict=True) if score != label]
    print(f"{what}: {len(cases) - len(differing)} of {len(cases)} ({scores.count(None)} refused)", flush=True)
    for (_, answer, reply), score in differing:
        print(f"  answer {answer[-60:]!r} gave {score} for {reply[-140:]!r}")
    return 1 - len(differing) / len(cases)


def check_set(name, rows):
    solved = [(row["problem"], row.get("answer") or last_box(row["solution"]), row["solution"]) for row in rows]
    pairs = [(question, answer) for question, answer, _ in solved]
    neighbours = [answer for _, answer in pairs[1:] + pairs[:1]]
    right = {
        "its own answer": [(question, answer, boxed(answer)) for question, answer in pairs],
        "its own solution": solved,
        "its own answer, when `answer` is the solution": [(q, solution, boxed(a)) for q, a, solution in solved],
    }
    # `x=5` is the same answer as `5`.
    others = [(q, a, b) for (q, a), b in zip(pairs, neighbours, strict=True) if a.split("=")[-1] != b.split("=")[-1]]
    wrong = {
        "the next problem's answer": [(q, a, boxed(b)) for q, a, b in others],
        "a changed digit": [(q, a, boxed(changed(a))) for q, a in pairs if changed(a) != a],
        "the question": [(question, answer, question) for question, answer in pairs],
        "the question's second half": [(q, a, q[len(q) // 2 :]) for q, a in pairs],
        "two answers": [(q, a, f"The answer is $\\boxed{{{a}}}$, or maybe $987$.") for q, a in pairs],
    }
    targets = {}
    for reward, kinds in ((1, right), (0, wrong)):
        for kind, cases in kinds.items():
            target = f"{name}: {kind} scores {reward}"
            targets[target] = agreement(target, cases, [reward] * len(cases)) == 1
    return targets


def main(folder):
    targets = check_set("Minerva", read(folder / "minerva.jsonl"))
    targets |= check_set("MATH-500", read(folder / "math500.jsonl"))
    # These labels come from another program, so they set no target.
    for path in sorted(folder.glob("replies/*.jsonl")):
        rows = read(path)
        cases = [(row["question"], row.get("answer") or last_box(row["solution"]), row["code"][0]) for row in rows]
        agreement(f"{path.stem}: agree with the file's labels", cases, [row["score"][0] for row in rows])
    conclude(targets)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
