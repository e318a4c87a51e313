import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.core.errors import UserError
from atoll.envs.answer import AnswerSettings
from atoll.envs.graders import choice
from atoll.tasks.read import read_tasks
from tests.support.graders import grades, task

METALS = ["Iron", "Mercury", "Tin", "Lead"]


@pytest.mark.parametrize(
    ("letter", "replies"),
    [
        ("B", ["B", " b.\n", "(B)", "**B**", "B) Mercury", "B. It is a liquid.", "mercury.", "Hm.\n\nB", "Answer: b"]),
        ("B", ["The answer is (B).", "**Answer:** B", r"So $\boxed{\text{B}}$", "<answer>B</answer>", "ANSWER: $B$"]),
        ("B", ["Answer: A\nNo, wait.\nFinal answer:\nB", "A) no\nB) yes\nThe correct option is B, I think"]),
        ("B", ["The answer is B because A melts late.", "Answer: B\nThe answer is a liquid.", "Answer: option B"]),
        ("B", ["Answer: Mercury", "It flows, so the answer is **mercury**.", "Answer: (b) Mercury"]),
        (None, ["Answer: Mercury or Tin", "Answer: (a) or (b)"]),
        ("A", ["The answer is A because it rusts.", "Answer: A", "A: Iron", "Answer: A) B cells"]),
        (None, ["", "A metal that flows.", "I do not know", "Answer: A or B", "Answer: A, B, C", "Answer: (A)/(B)"]),
        (
            None,
            ["A) Iron\nB) Mercury", "Answer: AB", "Answer: Both", "A B C D", "The answer is A metal", "E. coli\nA."],
        ),
        (None, [r"\boxed{A, B}", "Answer: A B C D", "A.\nB.\nC.\nD.", "e.g. iron", "Answer: B-cells"]),
        ("B", ["I choose B.", "I'll go with (B).", "I would pick option B", "My choice is B", "I think it's B."]),
        ("B", ["B is correct.", "Tin is solid. So option B is the best answer.", "Option B", "Answer - B"]),
        ("B", ["Answer: B, not A or C", "Answer: B, and C is wrong", "Answer: B (Mercury)", 'The answer is "B".']),
        ("B", ["Answer: B\nA) Iron is solid\nC) Tin is too", "Answer: B. Iron melts late.", "## Answer\nB"]),
        ("B", ["<think>Answer: A</think>I choose B", "Answer: B\nAnswer: B", "Answer: B. I am sure."]),
        ("B", ["It is a liquid, so B.", "B - Mercury", "B, because it flows.", "This corresponds to option B."]),
        (None, ["Answer: B [or C]", "Answer: B if hot, else C", "Answer: B (second choice: C)", "So B or C."]),
        (None, ["Answer: B (or C)", "Answer: B, or maybe C", "Answer: B (possibly C)", "Answer: B. Or C."]),
        (None, ["Answer: b or c", "Answer: B) Mercury or C) Tin", "Answer: B or Tin", "Answer: B) Tin"]),
        (None, ["Answer: B; C", "Answer: B\nC", "I choose B and C.", "Answer: B or C would do", "B) or C)"]),
        (None, ["Answer: B. It could also be C.", "Answer: B, but C is also possible", "Answer: B, if not, then C"]),
        (None, [r"\boxed{A} or \boxed{B}", "Answer: A\nAnswer: B", "<answer>A</answer><answer>B</answer>"]),
        (
            None,
            ["The answer is A or the answer is B", "The answer is not B", "I would not choose B", "A or B is right"],
        ),
    ],
)
def test_what_a_reply_chooses(letter, replies):
    assert {reply: choice.chosen_letter(reply, METALS) for reply in replies} == dict.fromkeys(replies, letter)


@pytest.mark.parametrize("answer", ["B", "b", "(B)", 1, 1.0, "1", "Mercury"])
@pytest.mark.parametrize("choices", [METALS, '["Iron", "Mercury", "Tin", "Lead"]'])
async def test_ways_to_give_the_answer(answer, choices):
    row = task(answer=answer, Choices=choices)
    right, wrong, none = await grades("choice", [(row, "B"), (row, "C"), (row, "E")])
    assert (right.reward, right.info) == (1, {"expected": "B) Mercury", "found": "B) Mercury"})
    assert (wrong.reward, wrong.info) == (0, {"expected": "B) Mercury", "found": "C) Tin", "feedback": "C is wrong."})
    assert none.reward == 0 and "does not choose" in none.info["feedback"]


@pytest.mark.parametrize(
    ("row", "told"),
    [
        ({}, "needs `answer`"),
        ({"answer": "Mercury"}, "no `choices`"),
        ({"answer": "E", "choices": METALS}, "up to D"),
        ({"answer": 4, "choices": METALS}, "index from 0"),
        ({"answer": "1", "choices": ["1", "2"]}, "give the letter"),
        ({"answer": "A", "choices": "Iron, Tin"}, "a list of 2 to 26"),
        ({"answer": "A", "choices": ["Iron", ""]}, "text or a number"),
    ],
)
def test_unusable_rows(row, told):
    with pytest.raises(ValueError, match=told):
        AnswerSettings(grader="choice").check_task(task(**row))


def test_options_go_under_the_question_and_leave_the_task_alone():
    settings, blocks = AnswerSettings(grader="choice"), [{"type": "text", "text": "Which?"}]
    listed = f"\n\nA) Iron\nB) Tin\n\n{choice.INSTRUCTION}"
    assert settings.opening(task("Which?", answer="A", choices=["Iron", "Tin"]))[0]["content"] == f"Which?{listed}"
    assert settings.opening(task("A) x B) y", answer="A"))[0]["content"] == "A) x B) y"
    row = task([{"role": "user", "content": blocks}], answer="A", choices=["Iron", "Tin"])
    assert settings.opening(row) == settings.opening(row)
    assert [block["text"] for block in settings.opening(row)[0]["content"]] == ["Which?", listed]


@pytest.mark.parametrize("row", [{"options": METALS}, dict(zip("ABCDE", [*METALS, ""], strict=True))])
def test_options_under_other_names(row):
    assert choice.read(task(answer="B", **row)) == (METALS, "B")
    assert choice.read(task(answer="B", a=3, b=4)) == ([], "B")


def test_wrong_answers_are_shuffled_in_evenly_and_always_alike():
    wrong = {f"Incorrect Answer {n}": each for n, each in enumerate(["Iron", "Tin\n", "Lead"], 1)}
    read = [choice.read(task(f"Question {n}", answer="Mercury", **wrong)) for n in range(400)]
    assert all(options["ABCD".index(letter)] == "Mercury" for options, letter in read)
    assert min(Counter(letter for _, letter in read)[letter] for letter in "ABCD") > 70
    assert "".join(letter for _, letter in read[:8]) == "BCADDAAC"  # or published figures would not compare


@given(st.lists(st.sampled_from([*"ABCDab().:\n ", "Answer: ", " or ", r"\boxed{", "}", "Iron", "é"])).map("".join))
def test_no_reply_is_right_for_two_answers(reply):
    assert sum(choice.grade(task(answer=letter, choices=METALS), reply).reward for letter in "ABCD") <= 1
    assert choice.grade(task(answer="C", choices=METALS), f"{reply}\nOn reflection:\nAnswer: C").reward == 1


def test_an_option_that_names_others_is_no_hedge():
    options = ["Iron", "Tin", "A and B", "B cells"]
    replies = ["Answer: C) A and B", "Answer: B cells", "Answer: B"]
    assert [choice.chosen_letter(reply, options) for reply in replies] == ["C", "D", "B"]
    assert choice.chosen_letter("Answer: B) tin or C) lead", []) is None


@pytest.mark.parametrize(
    "row",
    [
        task("A. Lincoln had a ring. Of which metal?", answer="A", choices=METALS),
        task("Tom says that the answer is A. Which metal rusts?", answer="A", choices=METALS),
        task("Which flows?\nA) tea\nB) tin\nAnswer: A\n\nWhich rusts?\nA) iron\nB) gold", answer="A"),
    ],
)
def test_the_question_repeated_scores_nothing(row):
    posed = AnswerSettings(grader="choice").opening(row)[0]["content"]
    replies = [row.prompt, posed, row.prompt[:-8], f"{posed}\nAnswer: A", "Answer: A"]
    assert [choice.grade(row, reply).reward for reply in replies] == [0, 0, 0, 1, 1]


def write(path, answers, choices=METALS):
    """`choices` is one list for all rows, or a list for each."""
    lists = choices if isinstance(choices[0], list) else [choices] * len(answers)
    rows = [{"prompt": f"Q{n}", "answer": answers[n], "choices": lists[n]} for n in range(len(answers))]
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def letters(source, **keys):
    return "".join(choice.read(each)[1] for each in AnswerSettings(grader="choice", **keys).read(source, "train"))


@pytest.mark.parametrize(
    ("answers", "choices", "expected"),
    [
        ([1, 2, 4], METALS, "ABD"),
        (["1", "2.0", "4"], METALS, "ABD"),
        ([1, 2, 0], METALS, "BCA"),
        ([2, 1, 30], [30, 2, 1], "BCA"),
        (["1", "0", "2"], ["5", "1", "0"], "BAC"),
        ([1, 2, 3], [1, 2, 3], "ABC"),
        (["A", "O", "B"], ["O", "A", "B"], "BAC"),
        (["A", "B"], [["B", "A"], ["Iron", "Tin"]], "AB"),
        (["a", "b"], [["b", "a"], ["Iron", "Tin"]], "AB"),
        (["B", 0, "Tin"], METALS, "BAC"),
    ],
)
def test_the_whole_file_decides_what_an_answer_means(tmp_path, answers, choices, expected):
    assert letters(write(tmp_path / "tasks.jsonl", answers, choices)) == expected


@pytest.mark.parametrize(
    ("answers", "choices", "cause"),
    [
        ([1, 2, 3], METALS, "may be a position from 1 or an index from 0"),
        ([0, 2, 4], METALS, "cannot all be read in one way.*0 to 'Q0'"),
        (["A", "B"], ["B", "A"], "may be a choice's text or a letter"),
        ([0, 1], [1, 0], "may be a choice's text or an index from 0"),
        ([1, 5], METALS, "line 2: `answer` is '5'"),
    ],
)
def test_a_file_that_does_not_tell_is_refused(tmp_path, answers, choices, cause):
    with pytest.raises(UserError, match=cause):
        letters(write(tmp_path / "tasks.jsonl", answers, choices))


def test_training_and_held_out_files_are_read_alike(tmp_path):
    unclear = write(tmp_path / "unclear.jsonl", [1, 2])
    from_0, from_1 = write(tmp_path / "0.jsonl", [0, 1]), write(tmp_path / "1.jsonl", [4, 1])
    assert letters(unclear, tasks=from_0, eval_tasks=unclear) == "BC"
    assert letters(unclear, tasks=unclear, eval_tasks=from_1) == "AB"
    assert letters(from_1, tasks=str(tmp_path / "gone.jsonl"), eval_tasks=from_1) == "DA"
    with pytest.raises(UserError, match="other task set counts from 0"):
        letters(from_1, tasks=from_0, eval_tasks=from_1)


@pytest.mark.parametrize("answers", [[0, 3], ["1", "0"], ["b", "(C)"], ["Tin", "Lead"]])
def test_tasks_that_need_no_deciding_keep_their_ids_and_content(tmp_path, answers):
    source = write(tmp_path / "tasks.jsonl", answers)
    assert AnswerSettings(grader="choice").read(source, "train") == read_tasks(source, lambda _: None)
