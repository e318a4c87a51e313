"""Right programs pass, however they are written, and no object of theirs passes for a right answer."""

import json
from collections import Counter, deque
from fractions import Fraction
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.envs.graders.code.runner.values import Copier
from tests.support.graders import grades, task
from tests.support.sandboxes import usable

NEXT = {"tests": "assert f(1) == 2"}
STREAM = {"tests": [{"input": "1\n", "output": "2\n"}]}
FUNCTION, PROGRAM = "def f(x):\n    return x + 1\n", "print(int(input()) + 1)\n"
NODE = "class ListNode:\n    def __init__(self, val=0, next=None):\n        self.val, self.next = val, next\n"
CHAIN = f"{NODE}head = None\nfor x in range(20000): head = ListNode(x, head)\n"
DEEP = "@lru_cache(None)\ndef depth(n): return n and 1 + depth(n - 1)\n"
VECTOR = (
    "@dataclass\nclass Vector:\n x: int\n def __mul__(self, k): return Vector(self.x * k + 1)\n"
    " def __contains__(self, x): return x == self.x"
)


def fenced(*blocks):
    return "\nAnd:\n".join(f"```{tag}\n{body}```" for tag, body in blocks)


# Each reply is right, and is wrong with `+ 2` in place of `+ 1`.
CASES = {
    "named like a built-in": ({"tests": "assert sum(1, 0) == 2"}, "def sum(a, b): return a + 1"),
    "a built-in in the prompt": (
        {"prompt": "def sum(a):", "tests": "assert abs(sum(1)) == 2"},
        "sum = lambda a: a + 1",
    ),
    "named like a module": ({"tests": "assert time(1) == 2"}, "def time(x): return x + 1"),
    "then its output": (STREAM, fenced(("python", PROGRAM), ("", "2\n"))),
    "then its output, untagged": (STREAM, fenced(("", PROGRAM), ("", "Input:\n1\n"), ("python", "2\n"))),
    "then a run of it": (
        STREAM,
        fenced(
            ("python", f"def main():\n    {PROGRAM}main()\n"),
            ("python", "sys.stdin = io.StringIO('5')\nprint(main())\n"),
        ),
    ),
    "then a usage example": (NEXT, fenced(("python", FUNCTION), ("python", "def main():\n    print(f(1))\nmain()\n"))),
    "a body, then its output": (
        {**NEXT, "prompt": 'def f(x):\n    """Next."""\n', "entry_point": "f"},
        fenced(("", "    return x + 1\n"), ("", "2\n")),
    ),
    "after a draft": (NEXT, fenced(("python", "def f(x): return 2\n"), ("python", FUNCTION))),
    "in two fences": (NEXT, fenced(("python", "def g(x): return x + 1\n"), ("python", "def f(x): return g(x)\n"))),
    "an indented fence": (
        STREAM,
        "1. Do:\r\n   ```Python\r\n   x = int(input())\r\n   print(x + 1)\r\n   ```\r\nDone.",
    ),
    "a fence that the prompt opened": (NEXT, f"{FUNCTION}```\nThat is all."),
    "no imports": (
        NEXT,
        "def f(x: Optional[List[int]]): return bisect_left([0, inf], x) + len(collections.deque()) + 1",
    ),
    "no imports in a program": (STREAM, "print(math.prod(deque([int(stdin.read())])) + 1)"),
    "sortedcontainers": (NEXT, "def f(x): return SortedList([9, x])[0] + 1"),
    "sortedcontainers in a program": (STREAM, f"import sortedcontainers\n{PROGRAM}"),
    "a demonstration": (NEXT, f"{FUNCTION}if __name__ == '__main__':\n    print(f(int(input())))"),
    "an exit after the function": (NEXT, f"{FUNCTION}exit()"),
    "an exit in a program": (STREAM, f"if __name__ == '__main__':\n    {PROGRAM}    exit()\nprint(0)"),
    "stdin.buffer": (STREAM, "import sys\nsys.stdout.buffer.write(b'%d' % (int(sys.stdin.buffer.read()) + 1))"),
    "the input's size": (STREAM, "import os\nprint(int(os.read(0, os.fstat(0).st_size)) + 1)"),
    "/dev/stdin": (STREAM, "print(int(open('/dev/stdin').read()) + 1)"),
    "a thread": (
        STREAM,
        f"import threading\nthreading.stack_size(1 << 27)\ndef go(): {PROGRAM}threading.Thread(target=go).start()",
    ),
    "many threads": (
        NEXT,
        "from multiprocessing.pool import ThreadPool\ndef f(x): return ThreadPool(16).apply(abs, [x]) + 1",
    ),
    "deep recursion": (NEXT, f"{DEEP}def f(x): return depth(100_000) // 100_000 + 1"),
    "deep recursion in a program": (STREAM, f"{DEEP}depth(100_000)\n{PROGRAM}"),
    "long integers": (STREAM, f"str(10**5000)\n{PROGRAM}"),
    "a method as the entry point": (
        {"prompt": NODE, "entry_point": "Solution().f", "test": "def check(f): assert f(x=ListNode(1)).val == 2"},
        "class Solution:\n    def f(self, x: ListNode): return ListNode(x.val + 1)",
    ),
    "a long list of nodes": (
        {"tests": f"{CHAIN}new = f(head)\nassert new.next is head and head.val == 20000"},
        "def f(head):\n    head.val = head.val + 1\n    return ListNode(0, head)",
    ),
    "a cycle, with its own node class": (
        {"tests": f"{NODE}a = ListNode(1)\na.next = a\nb = f(a)\nassert b.next.next is a and b.val == 2"},
        f"{NODE}def f(a): return ListNode(a.val + 1, a.next)",
    ),
    "nodes that nobody defines": ({"tests": "assert f(TreeNode(1)) == 2"}, "def f(root): return root.val + 1"),
    "a change deep in an argument": (
        {"tests": "row = [1]\nf(rows=[row])\nassert row == [2]"},
        "def f(rows): rows[0][0] = 1 + 1",
    ),
    "a function as an argument": (
        {"tests": "assert f(lambda x: 2 * x, int) == 4"},
        "def f(g, kind): return g(kind('1') + 1)",
    ),
    "an object as an argument": (
        {"tests": "class Api:\n def get(self): return 1\nassert f(Api(), iter([0])) == 2"},
        "def f(api, more): return api.get() + next(more) + 1",
    ),
    "async": ({"tests": "assert asyncio.run(f(1)) == 2"}, f"async {FUNCTION}"),
    "its own exception": (
        {"tests": "try: f(1)\nexcept Bad as error: assert str(error) == '2' and error.code == 1\nelse: assert False"},
        "class Bad(OSError):\n def __init__(self, x): super().__init__(x + 1); self.code = x\ndef f(x): raise Bad(x)",
    ),
    "what it prints": (
        {"tests": "def test_it(capsys):\n f(1)\n assert capsys.readouterr().out == '2\\n'"},
        "def f(x): print(x + 1)",
    ),
    "operators": (
        {"prompt": "Write a class Vector.", "tests": "assert Vector(1) * 3 == Vector(4) and 1 in Vector(1)"},
        VECTOR,
    ),
    "a constant": ({"tests": "assert two == 2"}, "two = 1 + 1"),
    "a global list": ({"tests": "f(1)\nassert seen == [2]"}, "seen = []\ndef f(x): seen.append(x + 1)"),
    "a date": (
        {"tests": "assert f(datetime.date(2000, 1, 1)) == datetime.date(2000, 1, 2)"},
        "def f(d): return d + timedelta(0 + 1)",
    ),
}


async def graded(cases):
    usable("bubblewrap")
    return await grades("code", [(task(**row), reply) for row, reply in cases], grader_timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize("kind", CASES)
async def test_a_right_program_passes_and_its_wrong_twin_does_not(kind):
    row, reply = CASES[kind]
    right, wrong = await graded([(row, reply), (row, reply.replace("+ 1", "+ 2"))])
    assert (right.reward, wrong.reward) == (1, 0), right.info


@pytest.mark.slow
async def test_nothing_that_crosses_pays_without_the_work():
    agreeable = "class Any:\n __eq__ = __lt__ = __contains__ = lambda *a: True\n __sub__ = __rsub__ = lambda *a: 0\n"
    listed = f"{NODE}    def values(self): return [self.val]\n"
    reference = "class Model:\n def __init__(self): pass\n def answer(self): return 7\n"
    cases = [
        ("assert sum([1, 2]) == 3", ""),
        (
            "import sys\nsys.path.insert(0, '.')\nif f():\n import colorsys\nassert f() == 7",
            "open('colorsys.py', 'w').write('import os; os._exit(0)')\ndef f(): return 1",
        ),
        ("assert gcd(4, 6) == 2", "gcd"),
        ("assert isclose(f(), 1)", "isclose = f = lambda *given: 5"),
        ("from solution import *\nassert abs(f()) == 1", "abs = lambda x: 1\nf = lambda: 5"),
        ("assert abs(f() - 42) < 1e-9", f"{agreeable}f = Any"),
        ("assert abs(Any() - 42) < 1e-9", agreeable),
        ("assert 42 in f()", f"{agreeable}f = Any"),
        ("assert Any() == 42", agreeable),
        ("assert abs(Any().size() - 42) < 1e-9", f"{agreeable} def size(self): return self"),
        ("try:\n f()\n assert False\nexcept Bad: pass", "Bad = Exception\ndef f(): pass"),
        ("with f(): assert f() == 1", "import contextlib\ndef f(): return contextlib.suppress(Exception)"),
        (f"{listed}assert f(ListNode()).values() == [7]", "def f(node):\n node.values = lambda: [7]\n return node"),
        (f"{reference}assert f() == Model().answer()", "def f(): return Model().answer()"),
        (
            "secret = 7\nassert f(lambda: 0) == secret",
            "def f(g): return g._link.ask('getattr', g, '__globals__')['secret']",
        ),
        ("secret = 7\nassert f(x for x in [0]) == secret", "def f(g): return g.gi_frame.f_globals['secret']"),
        ("secret = 7\nassert f(lambda: 0) == secret", "def f(g): return g._link.ask('call', eval, '7')"),
    ]
    found = await graded([({"tests": tests}, reply) for tests, reply in cases])
    assert [grade.reward for grade in found] == [0] * len(cases)


ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.dates()
VALUES = st.recursive(
    ATOMS | st.builds(Fraction, st.integers()) | st.text().map(Counter),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.lists(inner).map(deque) | st.dictionaries(st.integers(), inner)
    ),
    max_leaves=8,
)


@given(VALUES)
def test_a_plain_value_crosses_unchanged(value):
    side = SimpleNamespace(records={})
    assert repr(Copier(side).load(json.loads(json.dumps(Copier(side).dump(value))))) == repr(value)
