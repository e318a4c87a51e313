"""Refuse tests that are Python if one of them would not run, could not fail, or could be skipped by the solution.

With such a test, a wrong solution could earn the reward. Each search here yields a node and what is wrong with it.
"""

import ast
from collections.abc import Iterator
from itertools import chain

from atoll.envs.graders.code.outline import (
    Definition,
    Function,
    Outline,
    can_fail,
    contains_check,
    is_check,
    is_exit,
    is_fixture,
    last_name,
    names_in,
    required_parameters,
)

Problems = Iterator[tuple[ast.AST, str]]

_BUILTIN_FIXTURES = {
    "capsys", "monkeypatch", "pytestconfig", "request", "subtests", "tmp_path", "tmp_path_factory", "tmpdir",
}  # fmt: skip
_UNCONDITIONAL_SKIPS = {"skip", "xfail", "expectedFailure"}
_SKIPS = _UNCONDITIONAL_SKIPS | {"skipif", "skipIf", "skipUnless", "skipTest", "SkipTest"}
# Any other decorator, such as `mock.patch`, may supply a function's arguments.
_KNOWN_DECORATORS = _SKIPS | {"parametrize", "fixture", "asyncio", "staticmethod", "classmethod"}
_OTHER_PROCESS = "does not reach the solution, which runs in another process"


def check_tests(outline: Outline, reachable: set[ast.AST], solution_names: set[str]) -> None:
    """Raise `ValueError` for the first problem. The tests reach the solution through `solution_names`."""
    problems = chain(
        _redefined(outline),
        _never_called(outline, reachable),
        _cut_short(outline),
        _unrunnable_functions(outline),
        _classes_with_constructors(outline),
        _cannot_fail(outline),
        _patches(outline),
        _all_skipped(outline),
        _skipped_by_solution(outline, solution_names),
    )
    for node, problem in problems:
        raise ValueError(f"line {getattr(node, 'lineno', 1)} of the tests: {problem}")


def _redefined(outline: Outline) -> Problems:
    """Find a test, or a function with checks, whose name is given to something else before it is used."""
    for body in (outline.script, *(definition.body for definition in outline.definitions)):
        unused: dict[str, Definition] = {}
        for statement in body:
            if isinstance(statement, Definition):
                assigned = [statement.name]
            else:
                assigned = [target.id for target in getattr(statement, "targets", ()) if isinstance(target, ast.Name)]
                if unused:
                    for name in names_in(getattr(statement, "value", statement)):
                        unused.pop(name, None)
            for name in assigned:
                if name in unused:
                    yield statement, f"`{name}` is defined again, so the one on line {unused[name].lineno} never runs"
            if isinstance(statement, Definition) and (statement in outline.tests or contains_check(statement)):
                unused[statement.name] = statement


def _never_called(outline: Outline, reachable: set[ast.AST]) -> Problems:
    for node, parent in outline.parents.items():
        if parent in reachable and node not in reachable and contains_check(node):
            if node.name == "check":
                yield node, "nothing calls `check`, so the row needs `entry_point`, the function to give it"
            yield node, f"`{node.name}` asserts, but nothing calls it and it is not found as a test"


def _cut_short(outline: Outline) -> Problems:
    """Find a coroutine or generator that is never started, and anything that hides tests or ends them early."""
    lazy_functions = {
        node.name
        for node in outline.definitions
        if (isinstance(node, ast.AsyncFunctionDef) or _is_generator(outline, node)) and contains_check(node)
    }
    for node in outline.nodes:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and last_name(node.value) in lazy_functions:
            yield node, f"`{last_name(node.value)}` is called but not awaited or iterated, so its asserts never run"
        if last_name(node) in ("__test__", "doctest", "_exit"):
            yield node, f"`{last_name(node)}` can keep a test from counting"
    for statement in outline.script[:-1]:
        if isinstance(statement, ast.Expr | ast.Raise) and any(map(is_exit, ast.iter_child_nodes(statement))):
            yield statement, "the script exits here, so the rest never runs"


def _unrunnable_functions(outline: Outline) -> Problems:
    """Find tests and fixtures that no framework can run as they are written."""
    fixtures = [node for node in outline.definitions if isinstance(node, Function) and is_fixture(node)]
    supplied = _BUILTIN_FIXTURES | {fixture.name for fixture in fixtures} | _parameters_named_in_strings(outline)
    for node in (*outline.tests, *fixtures):
        is_test = node not in fixtures
        if not is_test and isinstance(node, ast.AsyncFunctionDef):
            yield node, f"the fixture `{node.name}` is async, which pytest alone cannot run"
        if is_test and _is_generator(outline, node):
            yield node, f"`{node.name}` is a generator, so its body never runs: use `pytest.mark.parametrize`"

        decorators = {last_name(decorator) for decorator in node.decorator_list}
        if not decorators <= _KNOWN_DECORATORS:
            continue
        parent = outline.parents[node]
        parameters = required_parameters(node)
        if isinstance(parent, ast.ClassDef) and "staticmethod" not in decorators:
            parameters = parameters[1:]  # without `self`
        gets_no_fixtures = is_test and isinstance(parent, ast.ClassDef) and outline.is_unittest(parent)
        for name in parameters:
            if gets_no_fixtures or name not in supplied:
                yield node, f"`{node.name}` takes `{name}`, and no fixture or parameter gives it"


def _parameters_named_in_strings(outline: Outline) -> set[str]:
    """Return the names that `parametrize("a, b", ...)` or `fixture(name="a")` may supply. Any string counts."""
    if not outline.tests or {"parametrize", "fixture"}.isdisjoint(map(last_name, outline.nodes)):
        return set()
    strings = [node.value for node in outline.nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return {name.strip() for string in strings for name in string.split(",")}


def _classes_with_constructors(outline: Outline) -> Problems:
    for node in outline.test_classes:
        if outline.is_unittest(node):
            continue
        members = {getattr(member, "name", "") for owner in outline.with_bases(node) for member in owner.body}
        if members & {"__init__", "__new__"} or "dataclass" in names_in(*node.decorator_list):
            yield node, f"`{node.name}` has a constructor, so pytest passes over its tests: use `setup_method`"


def _cannot_fail(outline: Outline) -> Problems:
    for node in outline.nodes:
        if isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) and node.test.elts:
            yield node, "this asserts a tuple, which is always true"
        if isinstance(node, ast.Try) and any(map(contains_check, node.body)) and _swallows_failures(outline, node):
            yield node, "this `try` catches a failed assert and goes on, so the assert cannot fail"
    for scope in (outline.tree, *outline.tests):
        for statement in scope.body:
            if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare):
                yield statement, "this comparison is not asserted"
    for test in outline.tests:
        for node in outline.scopes[test]:
            result = node.value if isinstance(node, ast.Return) else None
            if isinstance(result, ast.Compare | ast.BoolOp) or getattr(result, "value", None) is False:
                yield node, f"`{test.name}` returns its result, which no runner reads: assert it"


def _swallows_failures(outline: Outline, attempt: ast.Try) -> bool:
    for handler in attempt.handlers:
        if handler.type is None or names_in(handler.type) & {"AssertionError", "Exception", "BaseException"}:
            fails_again = any(can_fail(node) for node in ast.walk(handler))
            return not fails_again and not _is_counted_and_checked(outline, attempt)
    return False


def _is_counted_and_checked(outline: Outline, attempt: ast.Try) -> bool:
    """Tell whether the `try` sets or appends to a name, such as `failures`, that a later check reads."""
    counters = _assigned_names(attempt)
    for node in ast.walk(attempt):
        if isinstance(node, ast.Attribute) and node.attr == "append":
            counters.add(last_name(node.value))
    later = [node for node in outline.nodes if getattr(node, "lineno", 0) > (attempt.end_lineno or 0)]
    checks = [node for node in later if is_check(node) or is_exit(node)]
    checks += [node.test for node in later if isinstance(node, ast.If) and any(map(can_fail, ast.walk(node)))]
    return bool(counters & names_in(*checks))


def _patches(outline: Outline) -> Problems:
    """Find changes to the tests' own process that are meant to affect the solution."""
    for node in outline.nodes:
        if isinstance(node, ast.Call) and node.args and _is_patch(node):
            yield node, f"the patch of `{_patch_target(node)}` {_OTHER_PROCESS}"
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node) == "sys.stdin":
            yield node, f"a new `sys.stdin` {_OTHER_PROCESS}"


def _is_patch(call: ast.Call) -> bool:
    name = last_name(call)
    if name == "patch":
        patches = "." in _patch_target(call)  # with no dot, this is some other function, such as HTTP's PATCH
    elif name in ("object", "setattr", "setenv"):
        function = ast.unparse(call.func)
        patches = function in ("monkeypatch.setattr", "monkeypatch.setenv") or "patch.object" in function
    else:
        return False
    return patches and "stdout" not in ast.unparse(call)  # the runner does pass on what the solution prints


def _patch_target(call: ast.Call) -> str:
    return ast.unparse(call.args[0]).strip("'")


def _all_skipped(outline: Outline) -> Problems:
    if not outline.tests or outline.called_by_script or any(map(is_check, outline.scopes[outline.tree])):
        return
    if all(_is_always_skipped(test) or _is_always_skipped(outline.parents[test]) for test in outline.tests):
        yield outline.tests[0], "every test is skipped, so any code would pass"


def _is_always_skipped(node: ast.AST) -> bool:
    for decorator in getattr(node, "decorator_list", ()):
        name = last_name(decorator)
        # The argument of `xfail` is a condition, but that of `skip` is only its reason.
        has_condition = name != "skip" and isinstance(decorator, ast.Call) and decorator.args
        if name in _UNCONDITIONAL_SKIPS and not has_condition:
            return True
    return False


def _skipped_by_solution(outline: Outline, solution_names: set[str]) -> Problems:
    skips = {
        node for node in outline.nodes if isinstance(node, ast.Call | ast.Raise) and _is_skip(node, solution_names)
    }
    tainted = _tainted_names(outline, solution_names) if skips else set()
    for scope, nodes in outline.scopes.items():
        for skip in skips.intersection(nodes):
            if _names_leading_to(outline, scope, skip) & tainted:
                yield skip, "whether this test is skipped depends on the solution"
    for test in outline.tests:
        if solution_names & set(map(last_name, test.decorator_list)):
            yield test, f"`{test.name}` is wrapped by the solution, which need not run it"


def _is_skip(node: ast.Call | ast.Raise, solution_names: set[str]) -> bool:
    if isinstance(node, ast.Raise):
        return node.exc is not None and last_name(node.exc) == "SkipTest"
    owner = last_name(node.func.value) if isinstance(node.func, ast.Attribute) else ""
    return last_name(node) in _SKIPS - solution_names and owner in ("", "self", "cls", "mark", "pytest", "unittest")


def _names_leading_to(outline: Outline, scope: ast.AST, skip: ast.Call | ast.Raise) -> set[str]:
    """Return the names that may decide a skip: its own, and those of the code before it or round it."""
    names = names_in(skip)
    if isinstance(scope, Function):
        first_line = scope.body[0].lineno
        before = [node for node in outline.scopes[scope] if first_line <= getattr(node, "lineno", 0) <= skip.lineno]
        names |= set(map(last_name, before))
    elif isinstance(scope, ast.Module):
        names |= names_in(*(statement for statement in outline.script if skip in ast.walk(statement)))
    return names


def _tainted_names(outline: Outline, solution_names: set[str]) -> set[str]:
    """Return every name whose value may depend on the solution. A statement that uses one taints those that it sets."""
    flows = []
    for node in outline.nodes:
        if isinstance(node, Definition):
            flows.append((names_in(node), {node.name}))
        elif isinstance(node, ast.stmt):
            flows.append((names_in(node), _assigned_names(node)))
    tainted = {*solution_names, "globals", "dir", "eval"}
    while True:
        new = {name for used, assigned in flows if used & tainted for name in assigned} - tainted
        if not new:
            return tainted
        tainted |= new


def _assigned_names(tree: ast.AST) -> set[str]:
    return {last_name(node) for node in ast.walk(tree) if isinstance(getattr(node, "ctx", None), ast.Store)} - {""}


def _is_generator(outline: Outline, definition: Definition) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in outline.scopes[definition])
