"""Each built-in grader says what it wanted, and what it found."""

import pytest

from tests.support.graders import grades, task


@pytest.mark.parametrize(
    ("grader", "row", "reply", "expected", "found"),
    [
        ("exact", {"answer": 43}, " 43.\n", "43", "43."),
        ("choice", {"answer": 1, "choices": ["cat", "dog"]}, "Answer: A", "B) dog", "A) cat"),
        ("choice", {"answer": "B"}, "Who knows?", "B", "no single option"),
        pytest.param("math", {"answer": "So #### 18"}, "It is \\boxed{19}.", "18", "19", marks=pytest.mark.slow),
    ],
)
async def test_a_wrong_reply_is_shown_beside_the_answer(grader, row, reply, expected, found):
    [grade] = await grades(grader, [(task(**row), reply)])
    assert (grade.reward, grade.info["expected"], grade.info["found"]) == (0, expected, found)


async def test_a_long_reply_is_stored_short():
    [grade] = await grades("exact", [(task(answer=43), "4" * 10**6)])
    assert len(grade.info["found"]) < 2100
