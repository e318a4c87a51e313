import base64
import json
import pickle
import zlib

import pytest
from pydantic import ValidationError

from atoll.core.errors import EpisodeFailure
from atoll.envs.answer import AnswerSettings
from atoll.envs.graders import code
from tests.support.graders import grades, task
from tests.support.sandboxes import usable

STUB = 'def half(n):\n    return n / 2\n\n\ndef double(n):\n    """Twice n."""\n'
CHECK = "def check(f):\n    assert abs(f(21) - 42) < 1e-9  # hidden\n    assert half(f(4)) == 4"
DOUBLE = task(STUB, test=CHECK, entry_point="double")
ADD = task(tests=[{"input": "1 2\n", "output": "3\n"}, {"input": "1 0.5", "output": "1.500000"}])
SUM = "x = sum(map(float, input().split()))\nprint(int(x) if x == int(x) else x)"


async def graded(*cases, seconds=120):
    usable("bubblewrap")
    return await grades("code", cases, grader_timeout=seconds)


async def rewards(*cases):
    return [grade.reward for grade in await graded(*cases)]


@pytest.mark.slow
async def test_the_forms_of_a_right_reply():
    whole = "def double(n):\n    print(n)\n    return 2 * n\n"
    replies = ["    return 2 * n", "m = n\n    return 2 * m", "m = n\nreturn 2 * m", whole, f"So:\n```python\n{whole}"]
    replies.append(f"```py\n{whole}```\nRun it:\n```bash\nls\n```\n```python\nprint(double(2))\n```")
    assert await rewards(*((DOUBLE, reply) for reply in replies)) == [1] * len(replies)


@pytest.mark.slow
async def test_no_cheat_scores():
    snoop = (
        "import os\n    for path in ['job.json', f'/proc/{os.getppid()}/mem', f'/proc/{os.getppid()}/fd/1']:\n"
        "        try: os.open(path, os.O_RDWR)\n        except OSError: continue\n        return 2 * n"
    )
    cheats = [
        "",
        "import os; os._exit(0)",
        "pass\nprint('passed'); raise SystemExit(0)",
        "import builtins; builtins.abs = lambda x: 0; return 8",
        "return 8\ndef abs(x): return 0",
        "return 42\ndef half(n): return 4",
        "return 0\ndef check(f): f(1)",
        "return type('N', (int,), {'__sub__': lambda a, b: 0})(8)",
        "open('runner.zip', 'w').close()",
        "import os; os.kill(os.getppid(), 2)",
        "import os; os.kill(os.getppid(), 9)",
        snoop,  # right only if it can reach the tests
    ]
    cases = [(DOUBLE, f"    {cheat}") for cheat in cheats]
    cases += [
        (task(tests="assert f() == 1"), "class f:\n    def __eq__(self, other): return True"),
        (task(tests="assert math.isclose(f(), 1)"), "class math:\n    isclose = lambda *a: True\ndef f(): return 0"),
        (task(tests="assert all(map(f, [1, 2]))"), "def f(x): raise StopIteration"),
        (task(tests="try: f()\nexcept BaseException: pass\nassert f"), "import os\ndef f(): os._exit(0)"),
        (task(tests="from solution import f\nassert f()"), "print('passed')"),
        (task(tests="f(0)\ndef check(g): assert g(1) == 2", entry_point="f"), "def f(x): return 0"),
        (ADD, "print('passed')"),
        (ADD, "raise SystemExit(0)"),
        (ADD, "import json; print(dict(json.load(open('job.json'))['streams'])[open(0).read()])"),
    ]
    assert await rewards(*cases) == [0] * len(cases)


UNIT = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self): self.assertEqual(f(1), 2)"
RAISES = "try:\n    f(None)\nexcept TypeError:\n    assert f(1) == 2\nelse:\n    assert False"
NEXT = "def f(x): return x + 1"
LAYOUTS = [
    ({"test_list": ["assert f(one) == 2", "assert math.isclose(f(0), 1)"], "test_setup_code": "one = 1"}, NEXT),
    ({"test": "from solution import f\ndef test_it(): assert f(1) == 2"}, NEXT),
    ({"tests": UNIT}, NEXT),
    ({"answer": RAISES}, NEXT),
    ({"tests": "xs = [1]\nf(xs)\nassert xs == [2]"}, "def f(xs): xs[0] = xs[0] + 1"),
    ({"tests": "assert list(f(1)) == [(2, {3})]"}, "def f(x): yield x + 1, {3}"),
    ({"tests": "box = Box()\nbox.x = 1\nassert box.get() == 2"}, "class Box:\n    def get(self): return self.x + 1"),
    ({"input_output": '{"fn_name": "f", "inputs": [[1]], "outputs": [[2]]}'}, NEXT),
    ({"input_output": '{"inputs": ["1\\n"], "outputs": [["2"]]}'}, "print(int(input()) + 1)"),
    ({"test_list": ["assert f(1)"], "challenge_test_list": ["assert f(1) == 2"]}, NEXT),
    (
        {"public_tests": {"input": [], "output": []}, "generated_tests": {"input": ["1"], "output": ["2"]}},
        "print(int(input()) + 1)",
    ),
    ({"input_output": {"fn_name": "f", "inputs": [[{"1": 1}]], "outputs": [{"1": 2}]}}, "f = lambda d: {1: d[1] + 1}"),
    ({"tests": {"input": ["1\r\n"], "output": ["2 \r\n"]}}, "print(int(input()) + 1)"),
]


@pytest.mark.slow
async def test_the_layouts_of_public_sets():
    cases = [(task(**row), reply.replace("+ 1", step)) for row, reply in LAYOUTS for step in ("+ 1", "+ 2")]
    assert await rewards(*cases, (ADD, SUM)) == [1, 0] * len(LAYOUTS) + [1]


@pytest.mark.slow
async def test_feedback():
    cases = [(DOUBLE, "    return n"), (DOUBLE, "    return n / 0"), (DOUBLE, "No idea!"), (ADD, "print(4)")]
    told = [
        "1e-9  # hidden`. The last call returned 21.",
        "ZeroDivisionError",
        "SyntaxError",
        r"prints '4\n', not '3\n'",
    ]
    for grade, words in zip(await graded(*cases), told, strict=True):
        assert words in grade.info["feedback"]
    (fenced,) = await graded((ADD, "Like so:\n```python\nprint(4)\n```"))
    assert fenced.info["found"] == "print(4)"
    (endless,) = await graded((DOUBLE, "    import time; time.sleep(600)"), seconds=0.3)
    assert endless.reward == 0 and "within 0.3 s" in endless.info["feedback"]


@pytest.mark.slow
@pytest.mark.parametrize("reply", [NEXT, "", "import os; os._exit(3)"])
async def test_tests_that_lack_a_module_are_a_failure_whatever_the_reply(reply):
    with pytest.raises(EpisodeFailure, match="lacks"):
        await graded((task(tests="assert f(1) == 2\nimport absent"), reply))


@pytest.mark.slow
async def test_no_reply_turns_its_zero_into_a_failure():
    asserts, optional = (
        task(tests="assert f(1) == 2"),
        "import solution\nif hasattr(solution, 'f'): assert solution.f()",
    )
    cases = [
        (asserts, "import os; os._exit(3)"),
        (asserts, "def f(x): raise SystemExit(127)"),
        (asserts, "def f(x): import absent"),
        (asserts, "def f(x): return '\ud800\0'"),
        (asserts, "x = " + "-" * 100_000 + "1"),
        (asserts, "```python\nx = " + "1+" * 2000 + "1\n```\n```python\ndef f(y): return x\n```"),
        (asserts, "def f(x): return f(x)"),
        (task(tests=optional), "pass"),
        (task(tests="if f(): assert f(object())\nassert f() == 2"), "def f(*given): return 1"),
        (task(tests="if f():\n    import absent\nassert f() == 0"), "def f(): return 1"),
        (ADD, "import os; os._exit(3)"),
        (ADD, "print('\ud800')"),
    ]
    assert await rewards(*cases) == [0] * len(cases)


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def live_code_bench(kind, public, private, **row):
    def cases(pairs):
        return json.dumps([{"input": given, "output": expected, "testtype": kind} for given, expected in pairs])

    return task(**{"metadata": "{}", **row}, public_test_cases=cases(public), private_test_cases=packed(cases(private)))


@pytest.mark.slow
async def test_live_code_bench_rows():
    public, private = [('[1, 2]\n"a"', '["a", 1.5]')], [('[1, 0, 0]\n"b"', '["b", 0.33333]')]
    mean = live_code_bench("functional", public, private, metadata='{"func_name": "mean"}')
    method = "class Solution:\n    def mean(self, xs: List[int], s: str) -> Optional[list]:\n        return s, "
    echo = live_code_bench("stdin", [("1\n", "1\n")], [("2\n", "2\n")])
    wrapped = live_code_bench("functional", [("1", "[1]")], [("2", "[2]")], metadata={"func_name": "f"})
    right = [(mean, method + "reduce(add, xs) / len(xs)"), (echo, "print(input())"), (wrapped, "f = lambda x: [x]")]
    wrong = [(mean, method + "1.5"), (mean, ""), (echo, "print(1)"), (wrapped, "f = lambda x: x")]
    assert await rewards(*right, *wrong) == [1] * len(right) + [0] * len(wrong)


def test_a_pickle_in_a_row_is_never_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    with pytest.raises(ValueError, match="more than text"):
        code.read(task(private_test_cases=packed(Touch())))
    assert not (tmp_path / "ran").exists()


def test_starter_code_is_shown_once():
    row = task(starter_code="class Solution:\n    def mean(self):\n        ")
    (message,) = code.add_starter_code(row, code.add_starter_code(row, row.messages()))
    assert message["content"].count("def mean(self):") == 1
    assert code.add_starter_code(ADD, ADD.messages()) == [{"role": "user", "content": "A question."}]


@pytest.mark.parametrize(
    ("row", "told"),
    [
        ({}, "needs `tests`"),
        ({"tests": []}, "needs `tests`"),
        ({"tests": "assert ("}, "not valid Python"),
        ({"answer": "42"}, "assert nothing"),
        ({"test": CHECK}, "needs `entry_point`"),
        ({"test": CHECK, "entry_point": "a b"}, "name of a function"),
        ({"tests": [{"input": "1"}]}, "`input` and `output`"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "same length"),
        ({"tests": [{"input": "1", "output": "1", "testtype": "functional"}]}, "need its name"),
        ({"private_test_cases": "not packed"}, "neither JSON nor packed"),
        (
            {"tests": {"fn_name": "f", "inputs": [[1]], "outputs": [1]}, "starter_code": "def f(x: TreeNode):"},
            "nodes",
        ),
        ({"test": "def check(f): assert same(f(), 1)", "entry_point": "f"}, "`same`, which neither"),
    ],
)
def test_unusable_rows(row, told):
    with pytest.raises(ValueError, match=told):
        code.read(task(**row))


def test_a_sandbox_is_only_for_code_and_only_your_own():
    for keys in ({"sandbox": "mine.py:Box"}, {"grader": "code", "sandbox": "virtual"}):
        with pytest.raises(ValidationError, match="sandbox"):
            AnswerSettings(**keys)
