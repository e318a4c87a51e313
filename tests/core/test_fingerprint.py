import subprocess
import sys

import pytest

from atoll.core.fingerprint import fingerprint

CELL = """
import functools, re
LIMIT, WORDS, PATTERN = 3, {"a", "b"}, re.compile("x+")

@functools.cache
def helper(reply, slack=1):
    return len(reply) < LIMIT + slack

class Rules:
    bonus = 0.5
    def __init__(self): self.weight = 2
    @staticmethod
    def fits(reply): return PATTERN.match(reply)

rules, unused = Rules(), 1

def scaled(factor):
    return lambda value: factor * value

twice = scaled(2)

def score(task, reply):
    return twice(helper(reply)) + any(word in reply for word in WORDS) + rules.weight
"""


def of(code):
    names = {"__name__": "__main__"}
    exec(code, names)
    return fingerprint(names["score"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ rules.weight", "- rules.weight"),
        ("= 3,", "= 4,"),
        ('"b"', '"c"'),
        ("x+", "y+"),
        ("slack=1", "slack=2"),
        ("len(reply) <", "len(reply) >"),
        ("0.5", "0.6"),
        ("weight = 2", "weight = 3"),
        ("PATTERN.match", "PATTERN.search"),
        ("scaled(2)", "scaled(3)"),
    ],
)
def test_a_change_to_anything_that_a_function_names_is_seen(old, new):
    assert old in CELL and of(CELL.replace(old, new)) != of(CELL)


def test_other_changes_and_other_processes_are_not():
    assert of("# a comment\n" + CELL.replace("Rules(), 1", "Rules(), 2")) == of(CELL)
    code = f"{CELL}\nfrom atoll.core.fingerprint import fingerprint\nprint(fingerprint(score))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == of(CELL)


def cell(code):
    names = {"__name__": "__main__"}
    exec(code, names)
    return names


# Each has a constant 3, and state that a call changes.
KEEPERS = {
    "global": "calls, N = 0, 3\ndef score(t, r):\n global calls\n calls += 1 if r else 2\n return N",
    "nonlocal": "def make(n):\n calls = 0\n def f(t, r):\n  nonlocal calls\n  calls += 1\n  return n\n return f\nscore = make(3)",  # noqa: E501
    "item": "S = {'calls': 0, 'n': 3}\ndef score(t, r):\n S['calls'] += 1\n return S['n']",
    "inner list": "S = {'seen': [], 'n': 3}\nscore = lambda t, r: S['seen'].append(r) or S['n']",
    "cache": "C, N = {}, 3\ndef score(t, r):\n C[r] = N\n return C[r]",
    "list": "calls, N = [0], 3\ndef score(t, r):\n calls[0] += 1\n return N",
    "default": "def score(t, r, seen=[], n=3):\n seen.append(r)\n return n",
    "attribute of a function": "def score(t, r):\n score.calls += 1\n return score.n\nscore.calls, score.n = 0, 3",
    "lazy": "M, N = None, 3\ndef load():\n global M\n M = M or object()\nscore = lambda t, r: load() or N",
    "instance": """
class G:
    total = 0
    def __init__(self): self.calls, self.log = 0, []
    def set(self, n):
        self.n = n
        return self
    def note(self, r):
        self.log.append(r)
        self.last = r
        G.total += 1
    def __call__(self, t, r):
        self.calls += 1
        self.note(r)
        return self.n
score = G().set(3)""",
    "slots": """
import dataclasses
@dataclasses.dataclass(slots=True)
class G:
    n: int
    calls: int = 0
    def grade_it(self, t, r): self.calls += 1
score = G(3).grade_it""",
}


@pytest.mark.parametrize("name", KEEPERS)
def test_state_is_left_out_and_the_constant_beside_it_is_not(name):
    score = cell(KEEPERS[name])["score"]
    before = fingerprint(score)
    score(None, "a reply")
    assert fingerprint(score) == before != of(KEEPERS[name].replace("3", "4"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("min", "max"),
        ("re.compile('a').match", "re.compile('b').match"),
        ("re.compile('a')", "re.compile('a', re.I)"),
        ("numpy.arange(3)", "numpy.arange(1, 4)"),
        ("fractions.Fraction(1, 3)", "fractions.Fraction(1, 4)"),
        ("types.SimpleNamespace(n=1)", "types.SimpleNamespace(n=2)"),
        ("enum.Enum('E', 'a b').a", "enum.Enum('E', 'a b').b"),
        ("functools.partial(round, ndigits=1)", "functools.partial(round, ndigits=2)"),
        ("[[1], 2]", "[[1, 2]]"),
        ("[1, 23]", "[12, 3]"),
        ("lambda: f(a=1)", "lambda: f(b=1)"),
    ],
)
def test_values_of_many_types_count(old, new):
    code = "import enum, fractions, functools, numpy, re, types\nVALUE = {}\nscore = lambda t, r: VALUE"
    assert of(code.format(old)) == of(code.format(old)) != of(code.format(new))


def test_a_statement_moved_into_a_try_counts():
    outside = "def score(t, r):\n a()\n try:\n  b()\n except E:\n  pass"
    assert of(outside) != of("def score(t, r):\n try:\n  a()\n  b()\n except E:\n  pass")


def test_a_global_that_shares_its_name_with_an_attribute_does_not_count():
    code = "data = {}\nscore = lambda task, reply: task.data"
    assert of(code.format(1)) == of(code.format(2))


def test_a_cell_and_a_script_agree():
    function = "def score(t, r):\n return re.match('a', r)"
    names = cell("import re")
    exec(function, names)
    assert fingerprint(names["score"]) == of(f"import re\n{function}")


def test_a_pydantic_model_counts_by_its_fields():
    code = "import pydantic\nclass M(pydantic.BaseModel):\n n: int = {}\nscore = lambda t, r: M()"
    assert of(code.format(1)) == of(code.format(1)) != of(code.format(2))


def test_a_helper_that_is_imported_inside_the_function_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    found = []
    for limit in (1, 1, 2):
        (tmp_path / "late_helper.py").write_text(f"LIMIT = {limit}")
        found.append(of("def score(t, r):\n from late_helper import LIMIT\n return LIMIT"))
        del sys.modules["late_helper"]
    assert found[0] == found[1] != found[2]


def test_an_api_key_may_be_replaced():
    code = "API_KEY, k = '{0}', 'sk-{0}'\nscore = lambda t, r: (API_KEY, k)"
    assert of(code.format("A1" * 12)) == of(code.format("B2" * 12))
