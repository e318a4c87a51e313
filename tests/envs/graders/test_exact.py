import pytest

from atoll.envs.answer import AnswerSettings
from tests.support.graders import grades, task


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("Paris", [" Paris\n"], ["paris", "It is Paris", ""]),
        (4, ["4", "4.0", "4e0"], ["It is 4", "04", "4.01"]),
        (4.0, ["4"], ["40"]),
        (0, ["0"], [""]),
        (3.1, ["3.1", "3.10"], ["3.11"]),
        ("4", ["4", "4.0"], ["4e0", "+4"]),
        ("4.0", ["4"], ["4.1"]),
        ("3.10", ["3.10"], ["3.1", "3.100"]),
        ("3.1", ["3.1"], ["3.10"]),
        ("007", ["007"], ["7"]),
        ("1e3", ["1e3"], ["1000", "10e2"]),
        ("+33", ["+33"], ["33"]),
        ("12345678901234567890", ["12345678901234567890"], ["12345678901234567891"]),
        (True, ["true", "True"], ["1", "false"]),
        ("TRUE", ["true"], ["false"]),
    ],
)
async def test_what_matches(answer, right, wrong):
    replies = right + wrong
    found = await grades("exact", [(task(answer=answer), reply) for reply in replies])
    assert [reply for reply, grade in zip(replies, found, strict=True) if grade.reward] == right


async def test_a_table_keeps_the_digits_of_its_cells(tmp_path):
    (tmp_path / "tasks.csv").write_text("prompt,answer\nWhich Python?,3.10\n2 + 2?,4.0\n")
    version, total = AnswerSettings().read(str(tmp_path / "tasks.csv"), "train")
    found = await grades("exact", [(version, "3.10"), (version, "3.1"), (total, "4")])
    assert [grade.reward for grade in found] == [1, 0, 1]
