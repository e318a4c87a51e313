"""The tasks, their grader, and a group hook."""

import random
import re


def tasks():
    rng = random.Random(0)
    for _ in range(100):
        numbers = rng.sample(range(100), 6)
        yield {"prompt": f"What is the largest of {numbers}?", "answer": str(max(numbers))}


def score(task, reply):
    return float(re.findall("[0-9]+", reply)[-1:] == [task.data["answer"]])


def review(group):
    if not any(child.success for root in group for child in root.descendants):
        return "no child succeeded"
