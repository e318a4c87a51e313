import asyncio
import os
import signal

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.core.errors import EpisodeFailure
from atoll.core.records import Task
from atoll.envs.graders import maths, workers
from tests.support.graders import grades, task

pytestmark = pytest.mark.slow

RIGHT = [
    ("Twice 600 is <<2*600=1200>>1200.\n#### 1,200", "She pays $600 and $600, so the answer is $1,200."),
    (18, "The answer to part one is 9, at $2 or $3.\n#### 18"),
    (18, "#### Step 1\nTwice 9 is 18"),
    ("033", r"It is 12, no: \boxed{33}"),
    (0.5, r"Thus $\frac{1}{2}$."),
    (1e-05, "0.00001"),
    (r"\frac{\sqrt{2}}{2}", r"\boxed{\frac{1}{\sqrt2}}"),
    (r"2\sqrt{3}", r"\sqrt{12}"),
    (r"So it is $\boxed{x^2+2x+1}$.", "(x+1)^2"),
    ("$[0, 1)$", r"\boxed{[0,1)}"),
    (r"\text{Evelyn}", r"\boxed{\text{Evelyn}}"),
    ("-3.", "-3."),
    ("2:3", "2:3"),
    (1000, "1 000"),
    (3, r"I get \boxed{2}. No, that is wrong: \boxed{3}"),
    (7, "**7** apples"),
    (18, "Twice 9. <answer>18</answer> That took 2 steps."),
    (0.5, r"<answer>\frac{1}{2}</answer>"),
    (-3, "It is \N{MINUS SIGN}3."),
]
WRONG = [
    (18, "18 at first, and then 19"),
    (2, r"2\sqrt{3}"),
    (1, r"\boxed{1, 2}"),
    (3, "-3"),
    (3, "It is \N{MINUS SIGN}3."),
    (18, "The answer is 18 or 19."),
    (3, "1 2"),
    (3, r"\boxed{2} or \boxed{3}"),
    (2, r"It is \boxed{2}. No: \boxed{3}"),
    ("(1, 2)", "(2, 1)"),
]

# Each has a question, its answer, replies that score 1, and replies that score 0.
TASKS = {
    "a product": (
        r"What is $17 \times 23$?",
        "391",
        [r"$17 \times 23 = 391$", "17 * 23 = 391", r"\boxed{17 \times 23 = 391}", r"What is $17 \times 23$? 391"],
        [r"What is $17 \times 23$?", r"\boxed{17 \times 23}", "17*23", r"\boxed{23 \cdot 17}", r"\boxed{340 + 51}",
         r"\boxed{What is $17 \times 23$?}", r"\boxed{17(23)}", r"\boxed{\frac{782}{2}}", r"\boxed{x = 17 \times 23}"],
    ),
    "factoring": (
        "Factor $x^2+3x+2$.",
        "(x+1)(x+2)",
        [r"\boxed{(x+2)(x+1)}", "The answer is (x + 1)(x + 2).", r"\boxed{x^2+3x+2 = (1+x)(2+x)}"],
        ["Factor $x^2+3x+2$.", r"\boxed{x^2+3x+2}", r"\boxed{2+3x+x^2}", "x(x+3)+2", r"1 \cdot (x^2+3x+2)"],
    ),
    "expanding": ("Expand (x+1)^2", "x^2+2x+1", ["1+2x+x^2", "x**2 + 2*x + 1"], ["(x+1)(x+1)", "x^2+x+x+1"]),
    "a root": (r"Simplify $\sqrt{12}$.", r"2\sqrt{3}", [r"\sqrt3 \cdot 2", "2√3", "2*sqrt(3)"], [r"\sqrt{12}", "3.46"]),
    "a fraction": (r"Reduce $\frac{6}{8}$.", r"\frac34", ["3/4", r"\dfrac{3}{4}"], [r"\frac{6}{8}", "12/16"]),
    "a decimal": ("Write 3/8 as a decimal.", 0.375, [".375", "0.3750"], ["3/8", r"\boxed{\frac{3}{8}}"]),
    "functions": (
        "In how many ways can two of five be chosen?",
        10,
        ["ten", "The answer is ten.", r"\boxed{\textbf{10}}", r"\boxed{10 \text{ ways}}", r"\boxed{\text{10 ways}}"],
        [r"\binom{5}{2}", r"\sqrt{100}", r"\frac{5!}{2!3!}", "|-10|", r"\gcd(20, 30)", r"\int_0^1 10 dx", "10t"],
    ),
    "an equation": ("Solve $2x - 7 = 7$.", "x = 7", ["7", "x=7", "2x = 14, or x = 7"], ["2x-7=7", "2x=14", "y=7"]),
    "its right side": ("Solve $2x - 7 = 7$.", 7, ["$2x=14$, or $x=\\boxed{7}$"], [r"\boxed{2x - 7 = 7}"]),
    "an inequality": ("Solve $2x+3>7$.", "x>2", ["2<x", r"(2,\infty)"], ["2x+3>7", "2x>4", r"x \ge 2"]),
    "an interval": ("Solve $2x+3>7$.", r"(2,\infty)", ["x>2"], ["2x+3>7", r"[2,\infty)"]),
    "a number of the question": (
        "Ann has 9 pens and Bo has 5 pens. Who has fewer has how many? Bo has 5 pens.",
        5,
        ["5", "5 pens", r"Bo has \boxed{5} pens.", "The smaller count is 5."],
        ["Ann has 9 pens and Bo has 5 pens.", "Bo has 5 pens", "Is it 5?"],
    ),
    "a worked example": (
        "Q: What is 1 + 3?\nA: It is \\boxed{4}.\nQ: What is 2 + 2?\nA:",
        4,
        [r"It is \boxed{4}."],
        ["Q: What is 1 + 3?\nA: It is \\boxed{4}.\nQ: What is 2 + 2?\nA:", "Q: What is 1 + 3?\nA: It is \\boxed{4}."],
    ),
    "two answers": (
        "How much is left?",
        18,
        [r"\boxed{18}, so again \boxed{18}", "The answer is 18, not 19.", r"\boxed{18} dollars, or 1800 cents",
         r"<think>\boxed{19}</think>\boxed{18}", r"Put it in \boxed{}: \boxed{18}", "It costs $5, and $18 is left."],
        ["The answer is 18 or 19 dollars.", "The answer is 19 or 18.", "It is $19 or $18.", "19 dollars or 18 dollars",
         r"\boxed{18} or 19", r"$\boxed{18}$ (or maybe $19$)", r"19 or $\boxed{18}$", r"\boxed{18 \text{ or } 19}",
         "\\boxed{19}\n\\boxed{18}", r"It may be \boxed{19}. It may be \boxed{18}.", r"\boxed{18}. It may also be 19.",
         r"\boxed{18}. The answer is 19.", "<answer>19</answer><answer>18</answer>", "#### 19 or 18", "17, 19, 18",
         "The answer is 18, 19.", "x = 19 or x = 18", "between 17 and 18", "17 to 18", r"\boxed{18 \pm 1}",
         r"\boxed{18 \text{ (or 19)}}", r"\boxed{18 \text{ or nineteen}}", "18 or more", "It is not 18.",
         r"\boxed{19 \approx 18}", r"$\boxed{18} \text{ or } 19$", "The answer is 19. The answer is 18."],
    ),
    "two roots": (
        "Solve $x^2+x=2$.",
        "1,-2",
        [r"\boxed{-2, 1}", r"\boxed{1} and \boxed{-2}", "x = 1 or x = -2", r"\boxed{x=1, x=-2}", "It is $1$ or $-2$."],
        [r"\boxed{1}", r"\boxed{1}, \boxed{-2}, \boxed{3}", r"\boxed{x^2+x=2}"],
    ),
    "tiny": ("q?", "1.6e-19", [r"\boxed{1.60 \times 10^{-19} \text{ C}}", "It is 1.6E-19"], ["0.0", "0", "1.7e-19"]),
    "tiny and exact": ("p?", r"\frac{1}{2^{70}}", ["2^{-70}"], [r"\boxed{\frac{1}{2^{71}}}", "0"]),
    "tiny in a point": ("p?", "(1e-9, 0)", [r"(10^{-9}, 0)"], ["(2e-9, 0)", "(0, 0)"]),
    "tiny in a formula": ("p?", "10^{-30} x", [r"\frac{x}{10^{30}}"], ["10^{-31} x"]),
    "huge": ("L?", "4.5e33", [r"\boxed{4.5e33}", r"45 \cdot 10^{32}", "It is 4.5 x 10^33 W"], ["4.5e32", "4.50001e33"]),
    "huge and exact": ("n?", 2**70, ["2^{70}"], [str(2**70 + 1), f"{2**70 + 1}.0", "1.18059e21"]),
    "a third": ("p?", "-1./3", ["-0.333333", r"-0.\overline{3}", r"-\frac13 \approx -0.33"], ["-0.33", "-0.333343"]),
    "a float's noise": ("p?", 0.1 + 0.2, ["0.3", "3/10"], ["0.3000001"]),
    "thousands": ("n?", 25000, [r"\boxed{25\,000}", "25{,}000", r"\$25,\!000.00", "25 thousand"], ["25", "25.000"]),
    "a scale": ("n?", 7, [r"7\,\mathrm{m/s}"], [r"\boxed{7 \text{ million}}", r"$\boxed{7}$ dozen", "7%", "7k"]),
    "words in a sum": ("What is 15% of 80?", 12, ["15% of 80 = 12"], ["15% of 80", r"\boxed{15\% \times 80}"]),
    "a scale that is meant": ("n?", 7 * 10**6, [r"\boxed{7 \text{ million people}}", "$7 million"], ["7"]),
    "a scale that is asked for": ("How many, in millions?", 7, [r"\boxed{7 \text{ million}}"], ["7 billion"]),
    "a percentage": ("What percent is left?", 50, [r"\boxed{50\%}", "It is 50 percent."], ["0.5", "5000%"]),
    "a share": ("What share is left?", 0.5, ["50%", r"\boxed{\frac12}, or 0.5"], ["0.5%", "50"]),
    "a unit": ("How far?", r"5 \text{ cm}", ["5", "5 centimeters"], [r"5 \text{ m}"]),
    "a base": ("In base 8?", "52_8", ["52", "52_{8}"], ["52_9"]),
    "a mixed number": ("n?", r"1\frac{4}{5}", ["9/5", "1.8", "It is 1 4/5."], ["4/5"]),
    "a variable like a unit": ("v?", r"\frac{1}{m} t", ["t/m"], ["1/m"]),
    "two cases of a letter": ("Radii are $r$ and $R$.", "R - 2r", ["-2r + R"], ["r - 2R"]),
    "derivatives": ("Model it.", r"y^{\prime}+r y=0", ["ry + y' = 0"], ["y + ry = 0"]),
    "a rate": ("Model it.", r"\frac{d x}{d t}=k x-a", [r"\frac{dx}{dt} = -a + kx"], ["0 = kx - a"]),
    "code": ("Angle?", "np.arcsin(10/13)", [r"\arcsin\frac{10}{13}"], [r"\arcsin(10/12)"]),
    "a complex number": ("Compute $(1+i)^2$.", "2i", [r"i \cdot 2"], ["(1+i)^2", "(1+i)(1+i)", "1+2i+i^2"]),
    "a power": ("What is $10^3$?", 1000, ["1,000"], ["10^3", r"10 \cdot 100"]),
    "a large power": ("Compute $2^{30}$.", 2**30, ["1,073,741,824"], ["2^{30}", "4^{15}"]),
    "primes": ("Give the prime factorization of 12.", r"2^2 \cdot 3", [r"3 \times 2^2"], ["12", r"4 \cdot 3"]),
    "a factor that is a noun": ("By what factor?", "1e11", ["10^{11}"], ["10^{12}"]),
    "to a percentage": ("Write 0.25 as a percent.", r"25\%", ["25%", "25"], ["0.25"]),
    "from a percentage": ("Write 25% as a decimal.", 0.25, ["0.25"], ["25%"]),
    "to a mixed number": ("Write 7/2 as a mixed number.", r"3\frac12", ["3 1/2"], ["7/2"]),
    "a union": ("Where?", r"(-\infty, 2) \cup (3, \infty)", [r"x<2 \text{ or } x>3"], [r"x<2 \text{ or } x>4"]),
    "an angle": ("Angle?", r"90^\circ", ["90 degrees", "90°"], ["90 radians"]),
    "an area": ("Area?", r"15 \text{ cm}^2", [r"\boxed{15} square centimeters"], [r"15 \text{ cm}^3"]),
    "a time": ("When?", "4:30", ["It is 4:30."], ["2:15"]),
    "a sign in words": ("n?", -5, ["The answer is negative 5."], ["The answer is 5."]),
    "a rounding beside it": ("p?", "1/3", ["1/3, or about 0.33", "It is 1/3 ≈ 0.33."], ["1/3, or about 0.5"]),
    "answers side by side": (
        "n?",
        12,
        ["\\boxed{12}. Check the answer: $12 + 1 = 13$.", "It is 12. The answer is correct.", r"12^{\text{th}}"],
        [r"\boxed{13 = 12}", "10\n11\n12", "The answer is 12 if even, and 13 if odd.",
         r"\boxed{12} (13 is also possible)"],
    ),
    "an equation and a number": ("Line?", "y = 2x + 3", ["2x-y+3=0"], [r"\boxed{y = 2x + 3}, or maybe 5"]),
    "a reply that breaks the parser": ("n?", 3, ["3"], ["\\boxed{" + "9" * 5000 + r"\frac{1}{2}}"]),
    "a word": ("Is it?", r"\text{no}", [r"\boxed{No}", "The answer is no."], [r"\boxed{on}", r"\text{yes or no}"]),
}  # fmt: skip


@pytest.mark.parametrize(("question", "answer", "right", "wrong"), TASKS.values(), ids=TASKS)
async def test_only_one_worked_out_answer_of_the_right_value_scores(question, answer, right, wrong):
    row = task(question, answer=answer)
    maths.check(row)
    rewards = {reply: (await maths.grade(row, reply, 60)).reward for reply in right + wrong}
    assert rewards == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


def running():
    return [each for each in psutil.Process().children() if workers.__name__ in each.cmdline()]


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "#### {:,}", r"So \boxed{{{}}}.", "The answer is {}."]))
def test_a_whole_number_equals_itself_and_not_the_next(number, form):
    scores = [workers.ask(maths.scorer, [str(number), ""], form.format(each), 60)[0] for each in (number, number + 1)]
    assert scores == [1, 0]


@pytest.mark.parametrize(
    "answer", [None, True, " ", [1], "Working.\n#### ", r"\frac{1}{", "see the proof above", "N/A", 1e999]
)
def test_unusable_answers(answer):
    with pytest.raises(ValueError, match="the math grader"):
        maths.check(task(answer=answer))


async def test_rewards_and_feedback():
    cases = [*RIGHT, *WRONG, (4, "I cannot tell.")]
    found = await grades("math", [(task(answer=answer), reply) for answer, reply in cases], grader_timeout=60)
    assert [case for case, grade in zip(cases, found, strict=True) if grade.reward] == RIGHT
    assert "feedback" not in found[0].info and "no final answer" in found[-1].info["feedback"]
    assert found[len(RIGHT)].info["feedback"] == "The final answer was read as 19, which is wrong."
    assert not running()


def test_a_reply_that_never_finishes_scores_zero_off_the_main_thread():
    cases = [(task(answer=4), r"\boxed{9^{9^{9^{9}}}}"), (task(answer=4), "4")]

    async def aside():
        return await asyncio.to_thread(asyncio.run, grades("math", cases, grader_timeout=1))

    endless, after = asyncio.run(aside())
    assert (endless.reward, after.reward) == (0, 1) and "within 1 s" in endless.info["feedback"]
    assert not running()


def dying(_):
    os.kill(os.getpid(), signal.SIGKILL)


async def test_a_worker_that_is_killed_is_a_failure_and_not_a_zero():
    with pytest.raises(EpisodeFailure, match="status -9"):
        await workers.grade(dying, None, "4", 60, "4")


@pytest.mark.parametrize(
    ("question", "answer", "reply", "reward"),
    [
        ("What is 1234 squared?", "1522756", r"\boxed{1234^2}", 0),
        ("What is the cube of 123?", "1860867", r"\boxed{123^3}", 0),
        ("What is 10 to the power of 3?", "1000", r"\boxed{10^3}", 0),
        ("What is 7 divided by 8?", "0.875", r"\boxed{7/8}", 0),
        ("What is 7 divided by 8?", "0.875", r"\boxed{\frac{7}{8} = 0.875}", 1),
        ("7 of 8 marbles are red. What share is that?", "0.875", r"\boxed{7/8}", 1),
        ("How many strings of 20 bits are there?", "1048576", r"\boxed{2^{20}}", 1),
    ],
)
async def test_a_question_in_words_is_not_answered_by_its_symbols(question, answer, reply, reward):
    assert (await maths.grade(Task("t", question, {"answer": answer}), reply)).reward == reward
