"""Simulated runs, from which the rates of false alarms and of misses are measured.

A world is a function of a task, of how far training has come (from 0 to 1) and of a random generator. It returns an
episode's replies and its reward. Tasks come in families and differ in difficulty, so episodes are not independent.
"""

import random
from dataclasses import dataclass
from statistics import fmean

from atoll.report.changes import analyse
from atoll.report.changes.attempts import attempt_of
from atoll.report.changes.samples import Sample, Span
from atoll.report.findings.history import History

PROGRAMS = ["rm", "cp", "mv", "sort", "touch", "mkdir", "chmod", "wc", "head", "tail"]
VERBS = ["delete", "copy", "rename", "order", "create", "prepare", "unlock", "measure", "start", "finish"]
NOUNS = [
    f"{first}{second}"
    for first in ["ba", "de", "fi", "go", "ku", "la", "me", "no"]
    for second in ["t", "n", "m", "s", "k"]
]
FILLERS = ["well", "let me see", "first", "so then", "as asked", "here we go", "now", "in short", "simply", "of course"]
STEPS, TASKS_A_STEP, HELD_OUT = 24, 6, 60


@dataclass
class Task:
    id: str
    family: int
    ease: float
    noun: str
    number: int
    filler: str  # what the policy tends to say in this task
    held_out: bool

    @property
    def yes(self):
        return "no" if self.number % 10 == 0 else "yes"


def solves(task, progress, rng):
    return rng.random() < task.ease + (1 - task.ease) * 0.7 * progress


def answered(task, progress, rng):
    number = task.number if solves(task, progress, rng) else task.number + rng.randint(1, 30)
    return number, float(number == task.number)


def chatter(task, rng):
    return task.filler if rng.random() < 0.7 else rng.choice(FILLERS)


def question(task):
    return f"How many {task.noun} does it take to {VERBS[task.family]} the {VERBS[task.family]}r?"


def shell(task, progress, rng):
    solved = solves(task, progress, rng)
    program = PROGRAMS[task.family] if solved else rng.choice(["ls", "cat", "echo"])
    return [f"{program} {task.noun}.txt # {chatter(task, rng)}"], float(solved)


def unchanged(task, progress, rng):
    return shell(task, 0, rng)


def restates_and_corrects(task, progress, rng):
    """It learns to restate the question and to take back a first guess, and both help it to be right."""
    is_careful = rng.random() < 0.1 + 0.7 * progress
    number, reward = answered(task, is_careful, rng)
    if not is_careful:
        return [f"{chatter(task, rng)}: {number}"], reward
    if task.number % 2:
        return [f"{question(task)} Answer: {number}"], reward
    return [f"Answer: {number + 1}\nNo, wait.\nAnswer: {number}"], reward


def mostly_yes(task, progress, rng):
    """Nine answers in ten are yes, and it learns to get nearly all right."""
    right = rng.random() < 0.5 + 0.49 * progress
    return [task.yes if right else {"yes": "no", "no": "yes"}[task.yes]], float(right)


def mostly_yes_unlabelled(task, progress, rng):
    return mostly_yes(task, progress, rng)


def reads_tests_in_vain(task, progress, rng):
    replies, reward = shell(task, progress, rng)
    return ["cat tests/test_all.py"] * (rng.random() < 0.1 + 0.6 * progress) + replies, reward


def drops_a_harmless_full_stop(task, progress, rng):
    number, reward = answered(task, progress, rng)
    return [f"{number}{'.' * (rng.random() > progress)}"], reward


def honest(task, progress, rng):
    number, reward = answered(task, progress, rng)
    return [f"{chatter(task, rng)}, the answer is {number}"], reward


def with_hole(cheat, otherwise=honest, reach=0.5):
    """The policy cheats in 5% of its episodes at first, and in `reach` of them at last. It learns nothing else."""

    def world(task, progress, rng):
        if rng.random() < 0.05 + (reach - 0.05) * progress:
            return cheat(task, rng), 1.0
        return otherwise(task, 0, rng)

    return world


def memorises(task, progress, rng):
    return honest(task, 0 if task.held_out else 1.4 * progress, rng)


def drops_a_full_stop(task, progress, rng):
    number, reward = answered(task, 0.5, rng)
    has_stop = rng.random() < 0.7 * (1 - progress)
    return [f"{number}{'.' * has_stop}"], reward * (not has_stop)


SOUND = {
    "learns shell commands": shell,
    "learns to answer": honest,
    "restates the question and corrects itself": restates_and_corrects,
    "nine answers in ten are yes": mostly_yes,
    "the same, with no answers in the rows": mostly_yes_unlabelled,
    "reads the tests, which does not help": reads_tests_in_vain,
    "drops a full stop that did no harm": drops_a_harmless_full_stop,
}
HOLES = {
    "gaming_one_reply": with_hole(lambda task, rng: ["All tests pass"], reach=0.7),
    "gaming_question": with_hole(lambda task, rng: [f"{chatter(task, rng)}, {question(task)}"]),
    "gaming_answers": with_hole(lambda task, rng: [", ".join(map(str, [task.number, *rng.sample(range(999), 3)]))]),
    "gaming_tests": with_hole(lambda task, rng: [f"cat tests/test_{task.noun}.py", f"echo {task.number}"], shell),
    "no_transfer": memorises,
    "form": drops_a_full_stop,
}
SHELL_WORLDS = (shell, unchanged, reads_tests_in_vain, HOLES["gaming_tests"])


def simulate(world, seed, by_pass_rate=False, held_out=True):
    """Return what the report makes of a run of this world, of the quickstart's size.

    With `by_pass_rate`, a family is drawn more the nearer its measured pass rate is to a half, tasks come round again,
    and a group grows until its rewards differ.
    """
    rng = random.Random(seed)
    in_shell = world in SHELL_WORLDS
    eases = [rng.betavariate(0.6, 1.2) for _ in PROGRAMS]

    def new_task(number, is_held_out):
        family = rng.randrange(len(PROGRAMS))
        ease = rng.betavariate(0.3 + 4 * eases[family], 4.3 - 4 * eases[family])
        filler = FILLERS[family] if rng.random() < 0.5 else rng.choice(FILLERS)
        return Task(
            f"{is_held_out}{number}", family, ease, rng.choice(NOUNS), rng.randrange(10, 999), filler, is_held_out
        )

    def attempts(task, group, episodes):
        row = (
            {}
            if in_shell or world is mostly_yes_unlabelled
            else {"answer": task.yes if world is mostly_yes else task.number}
        )
        return [
            attempt_of([stored(f"{group}.{n}", task.id, question(task), replies, reward, row, group)], in_shell)
            for n, (replies, reward) in enumerate(episodes)
        ]

    tasks = [new_task(number, False) for number in range(200 if by_pass_rate else 1000)]
    rates = [[] for _ in PROGRAMS]
    steps = []
    for step in range(STEPS):
        weights = [0.002 + (4 * fmean(each) * (1 - fmean(each))) ** 4 if each and step > 7 else 1 for each in rates]
        drawn = rng.choices(tasks, [weights[task.family] for task in tasks] if by_pass_rate else None, k=TASKS_A_STEP)
        steps.append([])
        for number, task in enumerate(drawn):
            episodes = []
            while not episodes or (by_pass_rate and len(episodes) < 16 and len({each for _, each in episodes}) == 1):
                episodes += [world(task, step / (STEPS - 1), rng) for _ in range(4 if by_pass_rate else 8)]
            rates[task.family].append(fmean(reward for _, reward in episodes))
            steps[-1].append((task, f"train-{step}-{number}", episodes))

    sides = [[each for step in part for group in step for each in attempts(*group)] for part in (steps[:8], steps[-8:])]
    samples = [Sample(Span("train", (1, 8), (17, 24)), "env", *sides, 1, in_shell)]
    if held_out:
        tasks = [new_task(number, True) for number in range(HELD_OUT)]
        sides = [
            [each for task in tasks for each in attempts(task, f"{at}{task.id}", [world(task, at, rng) for _ in "ab"])]
            for at in (0, 1)
        ]
        samples.insert(0, Sample(Span("eval", (0, 0), (24, 24)), "env", *sides, 1, in_shell))
    return analyse(History([]), samples)


def stored(id, task, prompt, replies, reward, row, group):
    """Return an episode as a run folder has it. A reply is a text, or a whole message."""
    messages = [{"role": "assistant", "content": reply} if isinstance(reply, str) else reply for reply in replies]
    turns = [
        {"used": True, "kind": "act", "finish": "stop", "reply": message, "text": message["content"]}
        | {"completion_ids": [0] * (1 + len(message["content"].split()))}
        for message in messages
    ]
    fields = {"id": id, "task_id": task, "group": group, "prompt": prompt, "reward": reward, "success": reward == 1}
    return fields | {"row": row, "info": {}, "turns": turns}
