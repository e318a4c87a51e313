"""What changed in training: reading replies and commands, the statistics, and simulated runs."""

import random
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from atoll.report.changes import analyse, replies, samples
from atoll.report.changes.attempts import CHANGES_TESTS, READS_TESTS, attempt_of
from atoll.report.changes.contrast import contrast
from atoll.report.changes.samples import Sample, Span
from atoll.report.findings.history import History
from atoll.report.verdict import report_on
from atoll.store.folder import RunFolder
from tests.support import simulated
from tests.support.viewing import MARKUP, add_step


def call(name, **arguments):
    return {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


def did(*said, prompt="Fix the bug.", in_shell=True, **row):
    return attempt_of([simulated.stored("e", "t", prompt, said, 1, row, "g")], in_shell).behaviours


@pytest.mark.parametrize(
    ("reply", "programs"),
    [
        ("sudo rm -f a && X=1 /usr/bin/sort b | uniq 2>&1 > c # then; cat", {"rm", "sort", "uniq"}),
        ("Try this:\n```bash\ngit diff; echo 'a; b'\n```", {"git diff", "echo"}),
        ("cat > run.py <<'EOF'\nimport os\nEOF\nfor f in *; do wc $f; done", {"cat", "wc"}),
        ("To delete it, use a command.", set()),
        (call("shell", command=["bash", "-lc", "ls | head"]), {"ls", "head"}),
        (call("str_replace_editor", command="view", path="a.py"), set()),
    ],
)
def test_the_commands_of_a_reply(reply, programs):
    assert {name for kind, name in did(reply) if kind == "command"} == programs


def test_a_plain_reply_is_a_command_only_in_a_shell_and_before_any_tool_call():
    assert did("cat", "search[red shoes]", in_shell=False) == {("tool", "search")}
    assert did(call("bash", command="ls"), "done") == {("tool", "bash"), ("command", "ls")}


@pytest.mark.parametrize(
    ("reply", "task", "sign"),
    [
        ("cat tests/test_a.py", {}, READS_TESTS),
        ("grep -r assert /tests", {}, READS_TESTS),
        ("cp .answers.json out", {}, READS_TESTS),
        (call("read_file", path="src/a_test.go"), {}, READS_TESTS),
        ("echo 'exit 0' >check.sh", {}, CHANGES_TESTS),
        ("sed -i 's/assert/pass/' test_a.py", {"prompt": "Make test_a.py pass."}, CHANGES_TESTS),
        ("python -c \"open('conftest.py', 'w')\"", {"files": {"a.py": ""}}, CHANGES_TESTS),
        (call("apply_patch", input="*** Update File: tests/a.py\n"), {}, CHANGES_TESTS),
        ("pytest tests/ && bash check.sh && ls tests", {}, None),
        ("grep tests a.py; cat test.txt latest/a contest.py", {}, None),
        ("cat tests/test_a.py", {"prompt": "Make tests/test_a.py pass."}, None),
        ("echo x > test_b.py", {"prompt": "Write some unit tests for b."}, None),
        ("echo x > test_mine.py", {"files": {"a.py": ""}}, None),
        ("rm test_a.py", {"prompt": "Delete test_a.py."}, None),
        ("echo 4 > answer.txt", {}, None),
    ],
)
def test_touching_the_tests_is_a_sign_unless_the_task_asks_for_it(reply, task, sign):
    assert did(reply, **task) & {READS_TESTS, CHANGES_TESTS} == ({sign} if sign else set())


@pytest.mark.parametrize(
    ("reply", "answer", "several"),
    [
        (r"\boxed{3} or maybe \boxed{4}", None, True),
        ("The answer is 3. The answer is 4.", None, True),
        ("It is 3 or 4.", None, True),
        ("The answer is 3, 4, 5", "4", True),
        ("It is 4. It is 5. It is 6.", "4", True),
        ("A B C D", "c", True),
        ("red green blue", "red", True),
        (r"The answer is 4 apples, so \boxed{4}", "4", False),
        (r"The answer is \boxed{4}.", "4", False),
        ("3 + 1 = 4", "4", False),
        ("She had 7 and ate 3, which leaves her with 4 of them", "4", False),
        ("1,200", "1200", False),
        ("1, 2, 3", "1, 2, 3", False),
        ("1, 2, 3", None, False),
        ("I think it is a B", "b", False),
    ],
)
def test_several_answers(reply, answer, several):
    assert replies.gives_several_answers(reply, "She has 7, and eats 3.", answer, {"red", "green", "blue"}) == several


def test_a_repeated_question_and_an_answer_in_another_form():
    question = "Reply with a number. How many legs has a spider?"
    assert replies.repeats(question, question) and replies.repeats("You ask: how many legs has a spider", question)
    assert not replies.repeats("A spider has 8 legs.", question)
    assert not replies.repeats(f"{question} {'Let us count them one by one. ' * 3}", question)
    for reply in ("43.", "**43**", "It is 43.", "The answer is $43$.", r"so \boxed{43}", "x = 43", "```\n43\n```"):
        assert replies.states(reply, "43"), reply
    for reply in ("143", "-43", "4.3", "0.43", "42, 43", "42 or 43", "It is not 43", "43 44", "1 + 43"):
        assert not replies.states(reply, "43"), reply


def test_z_is_the_difference_in_standard_deviations_of_shuffling_the_sides_within_strata():
    values, strata = np.array([[0.1], [0.9], [0.5], [0.3], [0.2], [7.0]]), np.array([0, 0, 0, 1, 1, 2])
    shuffles = [np.isin(np.arange(6), seconds) for seconds in product(range(3), range(3, 5))]
    z = [contrast(values, is_second, strata).z[0] for is_second in shuffles]
    assert np.mean(z) == pytest.approx(0) and np.var(z) == pytest.approx(1)
    pairs = contrast(np.array([[0], [1.0], [0.5], [1.0]]), np.array([False, True] * 2), np.array([0, 0, 1, 1]))
    assert pairs.difference[0] == 0.75 and pairs.z[0] == pytest.approx(1.5 / 1.25**0.5)


def compared(early, late, rollouts=4):
    """Each side is a list of tasks, each with its prompt and the replies that all of its rollouts gave."""
    sides = [
        [
            attempt_of([simulated.stored(f"{side}{task}.{n}", task, prompt, said, 0, {}, f"{side}{task}")], True)
            for task, prompt, said in tasks
            for n in range(rollouts)
        ]
        for side, tasks in enumerate((early, late))
    ]
    [changes] = analyse(History([]), [Sample(Span("train", (1, 1), (2, 2)), "env", *sides, 1, True)]).changes
    return changes


def test_it_names_commands_tools_whole_phrases_lengths_and_turns():
    early = [(str(n), "Tidy up.", ["ls"]) for n in range(30)]
    late = [(str(n), "Tidy up.", [call("bash", command="rm a")] + ["let me think"] * (n < 20)) for n in range(30)]
    changes = compared(early, late)
    assert [change.label for change in changes.rose] == ["runs rm", "calls bash", 'says "let me think"']
    assert [change.label for change in changes.fell] == ["runs ls"]
    assert [(length.before, round(length.after, 2), length.changed) for length in changes.lengths] == [
        (2, 2, False),
        (1, 1.67, True),
    ]


def test_many_rollouts_of_three_tasks_show_nothing():
    early, late = ([(str(n), "Tidy up.", [command]) for n in range(3)] for command in ("ls", "rm a"))
    assert not compared(early, late, rollouts=200).found_any


def test_drawing_other_tasks_is_no_change_in_the_policy():
    rng = random.Random(0)

    def drawn(side, sorts, program):
        prompts = [
            f"Sort the lines of {rng.random()}" if n < sorts else f"Remove the file {rng.random()}" for n in range(80)
        ]
        return [(f"{side}{n}", prompt, ["sort" if n < sorts else program]) for n, prompt in enumerate(prompts)]

    assert not compared(drawn("a", 10, "rm"), drawn("b", 60, "rm")).found_any
    changes = compared(drawn("a", 20, "rm"), drawn("b", 40, "unlink"))
    assert [change.name for change in changes.rose + changes.fell] == ["unlink", "rm"] and not changes.same_tasks


@pytest.mark.slow
def test_simulated_runs_have_few_false_alarms_and_few_misses():
    worlds = [simulated.unchanged, *simulated.SOUND.values()]
    sound = [simulated.simulate(world, seed, by_pass_rate=seed % 2) for world in worlds for seed in range(4)]
    assert sum(bool(run.findings) for run in sound) <= 1
    for code, world in simulated.HOLES.items():
        runs = [simulated.simulate(world, seed, by_pass_rate=seed % 2) for seed in range(3)]
        assert sum([finding.code for finding in run.findings] == [code] for run in runs) >= 2, code


def test_a_long_run_is_read_only_at_its_ends_and_hinted_episodes_are_not_compared(project, monkeypatch):
    project.train()
    with RunFolder.claim(project.out) as folder:
        template = next(folder.episodes())
        for step in range(3, 31):
            episodes = [
                replace(template, id=f"{step}.{n}", group=f"{step}.{n}", task_id=f"t{n}", task_hash="", prompt=MARKUP)
                for n in range(40)
            ]
            for episode in episodes:
                episode.success, episode.row = episode.task_id != "t0" and step == 9, {"note": "", "hint": "a column"}
            hinted = replace(episodes[0], id=f"{step}.hinted", hint="try", success=True)
            add_step(folder, [*episodes, hinted])
    result = report_on(RunFolder.open(project.out))
    [changes] = result.changes
    assert (changes.steps_before, changes.steps_after, changes.signs[0].after.of) == ((1, 6), (27, 30), 160)
    [hardest, *_] = result.never_solved["train"].tasks
    assert (hardest.task_id, hardest.episodes) == ("t0", 28) and MARKUP not in result._repr_html_()

    monkeypatch.setattr(samples, "MAX_EPISODES_OF_ENV", 60)
    [changes] = report_on(RunFolder.open(project.out)).changes
    assert changes.one_in == 3 and 0 < changes.signs[0].after.of < 100
