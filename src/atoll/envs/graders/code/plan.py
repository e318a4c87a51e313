"""Plan how the runner runs tests that are Python, and decide which of their names the solution must define.

The tests of public data sets often use the solution's functions, and standard modules, without importing either.
"""

import ast
import re
import sys
from functools import lru_cache

from atoll.envs.graders.code.lint import check_tests
from atoll.envs.graders.code.names import BUILTINS, NODE_CLASSES, global_names, import_line, is_dotted, parse
from atoll.envs.graders.code.outline import (
    PYTEST_HOOKS,
    Function,
    Outline,
    can_fail,
    contains_check,
    is_check,
    last_name,
    required_parameters,
)
from atoll.envs.graders.code.runner.job import Job

# Tests use these without an import to compare results, so the solution must not be the one to define them.
_COMPARISON_TOOLS = {
    "isclose",
    "deepcopy",
    "inf",
    "Counter",
    "OrderedDict",
    "defaultdict",
    "deque",
    "Decimal",
    "Fraction",
}


@lru_cache(256)  # the replies to one task are graded together
def plan(source: str, entry: str, stub: str, task_text: str) -> Job:
    """Return the job for these tests. Raises `ValueError` if they cannot be used.

    `task_text` is the prompt and any code in the row, which may name what the solution defines. `Job` describes
    `entry` and `stub`.
    """
    try:
        outline = Outline(_without_numbers(parse(source)))
    except ValueError as error:
        raise ValueError(f"the tests are not valid Python: {error}") from None
    if not any(can_fail(node) for node in outline.nodes):
        raise ValueError("the tests assert nothing, so any code would pass")

    reachable = outline.reachable()
    must_call_check = bool(entry) and _has_uncalled_check(outline, reachable)
    if must_call_check:
        reachable = outline.reachable("check")
    subjects, implied_imports = _classify_undefined_names(outline, source, entry, stub, task_text, must_call_check)
    solution_names = subjects | _imported_from_solution(outline)
    check_tests(outline, reachable, solution_names)
    if not solution_names:
        raise ValueError("the tests never use the solution, so any code would pass")

    pytest_classes = [node.name for node in outline.test_classes if not outline.is_unittest(node)]
    records = _record_classes(outline, source, stub, subjects)
    called_names = {last_name(node) for node in outline.nodes if isinstance(node, ast.Call)}
    return Job(
        tests=source,
        entry=entry,
        stub=stub,
        subjects=sorted(subjects),
        wanted=[entry.partition("(")[0]] if entry else sorted(solution_names),
        mentioned=sorted({last_name(node) for node in outline.nodes} | _words_in_strings(outline)),
        constructors=_constructors(outline, solution_names, task_text),
        implied=implied_imports,
        imports=_required_modules(outline) + _required_modules(Outline(parse(stub))),
        records=list(records),
        record_sources=[definition for definition in records.values() if definition],
        check=must_call_check,
        functions=[node.name for node in outline.scopes[outline.tree] if isinstance(node, Function)],
        called=sorted(outline.called_by_script),
        classes=[name for name in pytest_classes if not name.startswith("Test")],
        pytest=bool(pytest_classes) or "import pytest" in implied_imports or _needs_pytest(outline),
        script_checks=not outline.tests or must_call_check or _script_checks(outline, reachable),
        calls_solution=must_call_check or bool(called_names & solution_names),
        last_line=outline.script[-1].lineno,
    )


def _without_numbers(tree: ast.Module) -> ast.Module:
    """Drop the numbers from lists. They can be most of a row, and no search here needs them."""
    for node in ast.walk(tree):
        if isinstance(node, ast.List):
            node.elts = [item for item in node.elts if not _is_number(item)]
    return tree


def _is_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)


def _has_uncalled_check(outline: Outline, reachable: set[ast.AST]) -> bool:
    """Tell whether the tests define `check(candidate)`, as HumanEval's do, and do not call it themselves."""
    checks = [node for node in outline.script if isinstance(node, Function) and node.name == "check"]
    if not checks:
        return False
    check = checks[-1]
    takes_one_argument = len(required_parameters(check)) <= 1 <= len(check.args.posonlyargs + check.args.args)
    used = {node.id for scope in reachable for node in outline.scopes[scope] if isinstance(node, ast.Name)}
    return takes_one_argument and "check" not in used


def _script_checks(outline: Outline, reachable: set[ast.AST]) -> bool:
    """Tell whether the script checks anything by itself, apart from the tests that it defines."""
    not_tests = reachable.difference(outline.tests)
    called = [node for node in not_tests if getattr(node, "name", "") in outline.called_by_script]
    return any(is_check(node) for scope in (outline.tree, *called) for node in outline.scopes[scope])


def _classify_undefined_names(
    outline: Outline, source: str, entry: str, stub: str, task_text: str, must_call_check: bool
) -> tuple[set[str], list[str]]:
    """Of the names that the tests use and do not define, return the solution's, and import lines for the others."""
    entry_name = entry.partition("(")[0]
    undefined = global_names(source).undefined - global_names(stub).defined - {entry_name}
    undefined = {name for name in undefined if not name.startswith("__")}
    subjects = {entry_name} if entry_name else set()
    imports = []
    for name in sorted(undefined):
        line = import_line(name, source)
        is_module = name in ("np", "pytest") or (name in sys.stdlib_module_names and is_dotted(name, source))
        is_in_task = re.search(rf"\b{name}\b", task_text)
        is_defined_in_task = re.search(rf"\b(def|class) +{name}\b", task_text)
        is_tool = not is_in_task and (must_call_check or name in _COMPARISON_TOOLS)
        if is_defined_in_task and not (entry and name in BUILTINS):
            subjects.add(name)
        elif line and (is_module or is_tool):
            imports.append(line)
        elif name in BUILTINS:
            continue
        elif must_call_check and not is_in_task and name not in NODE_CLASSES and "import *" not in source:
            raise ValueError(f"the tests use `{name}`, which neither they nor the prompt define")
        else:
            subjects.add(name)
    if not subjects and _imported_from_solution(outline) <= {"*"}:
        subjects = _subject_with_a_standard_name(outline, undefined)
        imports = [line for line in imports if line.split()[-1] not in subjects]
    return subjects, imports


def _subject_with_a_standard_name(outline: Outline, undefined: set[str]) -> set[str]:
    """Find the solution's function when no other name is left for it, so that it must be named like a standard one."""
    called = {node.func.id for node in outline.nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    candidates = (called & undefined) - {"print", "exit", "quit"}
    candidates = {name for name in candidates if not name.endswith(("Error", "Exception", "Exit"))}
    if len(candidates) > 1:
        raise ValueError(
            f"the row needs `entry_point`, to say which is the solution's: {', '.join(sorted(candidates))}"
        )
    return candidates


def _imported_from_solution(outline: Outline) -> set[str]:
    """Return the names by which the tests reach the module `solution` and what is in it."""
    names = set()
    for node in outline.nodes:
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            names |= {name for alias in node.names for name in (alias.name, alias.asname) if name and name != "*"}
        elif isinstance(node, ast.Import):
            names |= {alias.asname or alias.name for alias in node.names if alias.name == "solution"}
        elif isinstance(node, ast.Constant) and node.value == "solution":  # as in `import_module("solution")`
            names.add("solution")
    attributes = [node for node in outline.nodes if isinstance(node, ast.Attribute)]
    return names | {node.attr for node in attributes if last_name(node.value) in names}


def _constructors(outline: Outline, solution_names: set[str], task_text: str) -> list[str]:
    """List the solution's names that are classes: the task says so, or the tests use attributes of their results."""
    have_attributes = {last_name(node.value) for node in outline.nodes if isinstance(node, ast.Attribute)}
    for node in outline.nodes:
        if isinstance(node, ast.Assign) and have_attributes.intersection(map(last_name, node.targets)):
            have_attributes.add(last_name(node.value))  # `stack = Stack()`, and then `stack.push(1)`
    declared = {name for name in solution_names if re.search(rf"\bclass\W+{name}\b|\b{name}\W+class\b", task_text)}
    return sorted(name for name in declared | (solution_names & have_attributes) if name[:1].isupper())


def _words_in_strings(outline: Outline) -> set[str]:
    """Return the words in the tests' strings, if the tests may look names up by them."""
    if not any(last_name(node) in ("eval", "exec", "globals", "dir") for node in outline.nodes):
        return set()
    constants = [node.value for node in outline.nodes if isinstance(node, ast.Constant)]
    return {word for constant in constants for word in re.findall(r"\w+", str(constant))}


def _imported_modules(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module or ""] if isinstance(node, ast.ImportFrom) else []


def _required_modules(outline: Outline) -> list[str]:
    """List the modules that the tests cannot do without. An import inside a `try` or an `if` is optional."""
    guards = [node for node in outline.nodes if isinstance(node, ast.Try | ast.If) and node not in outline.tree.body]
    guards += [node for node in outline.script if isinstance(node, ast.Try | ast.If)]
    optional = {node for guard in guards for node in ast.walk(guard)}
    modules: set[str] = set()
    for node in outline.nodes:
        # The runner must have imported unittest before the tests do, so that it can replace `unittest.main`.
        modules.update(name for name in _imported_modules(node) if node not in optional or name == "unittest")
    return sorted(modules - {"solution"})


def _needs_pytest(outline: Outline) -> bool:
    if any(name.partition(".")[0] == "pytest" for node in outline.nodes for name in _imported_modules(node)):
        return True
    defined = {node.name for node in outline.definitions}
    if defined & PYTEST_HOOKS:
        return True
    test_functions = [test for test in outline.tests if outline.parents[test] is outline.tree]
    if test_functions and "setUpModule" in defined:
        return True
    return any(required_parameters(test) and not test.decorator_list for test in test_functions)  # it takes fixtures


def _record_classes(outline: Outline, source: str, stub: str, subjects: set[str]) -> dict[str, str]:
    """Find the classes, such as ListNode, whose objects are copied field by field between the two processes.

    Each comes with the source that the solution gets, which is empty if the stub has it. A class with methods of its
    own stays hidden, unless it is a node, since it may hold a reference solution.
    """
    records = {node.name: "" for node in parse(stub).body if isinstance(node, ast.ClassDef) and not node.bases}
    lines = source.split("\n")
    for node in outline.script:
        if not isinstance(node, ast.ClassDef) or node.bases or node in outline.test_classes or contains_check(node):
            continue
        methods = {member.name for member in node.body if isinstance(member, Function)}
        has_fields = "__init__" in methods or "dataclass" in map(last_name, node.decorator_list)
        is_only_data = all(name.startswith("__") for name in methods) and "__call__" not in methods
        if has_fields and (is_only_data or node.name.endswith("Node")) and node.col_offset == 0:
            first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            records[node.name] = "\n".join(lines[first_line - 1 : node.end_lineno])
    return {name: definition for name, definition in records.items() if name not in subjects}
