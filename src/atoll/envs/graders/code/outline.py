"""Analyse tests that are Python, without running them.

The script is the code at their top level. A test is a function or method that pytest or unittest would run. A check
is an `assert`, or a call such as `self.assertEqual(...)` or `pytest.raises(...)`.
"""

import ast
from collections.abc import Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

# The functions, other than tests, that each framework calls by name.
UNITTEST_HOOKS = {
    "setUp", "setUpClass", "setUpModule", "asyncSetUp",
    "tearDown", "tearDownClass", "tearDownModule", "asyncTearDown",
    "runTest",
}  # fmt: skip
PYTEST_HOOKS = {
    "setup_module", "setup_function", "setup_class", "setup_method",
    "teardown_module", "teardown_function", "teardown_class", "teardown_method",
    "pytest_generate_tests",
}  # fmt: skip


def last_name(node: ast.AST) -> str:
    """Return "skip" for `skip`, `pytest.skip` and `pytest.skip("why")`, and "" for a node that has no name."""
    if isinstance(node, ast.Call):
        return last_name(node.func)
    if isinstance(node, ast.alias):
        return node.name
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def is_check(node: ast.AST) -> bool:
    if isinstance(node, ast.Raise):
        return node.exc is not None and last_name(node.exc) == "AssertionError"
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.attr.startswith("assert") or node.func.attr in ("fail", "raises", "warns")
    return isinstance(node, ast.Assert) or (isinstance(node, ast.Call) and last_name(node) == "raises")


def is_exit(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("sys.exit", "exit", "quit", "SystemExit")


def can_fail(node: ast.AST) -> bool:
    """Tell whether this is a check, an exit or a `raise`, by which a test can fail."""
    return is_check(node) or is_exit(node) or isinstance(node, ast.Raise)


def contains_check(node: ast.AST) -> bool:
    return any(map(is_check, ast.walk(node)))


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes of a module, class or function, without the insides of the definitions in it."""
    nodes = list(ast.iter_child_nodes(scope))
    for node in nodes:  # the list grows as it is read
        yield node
        if not isinstance(node, Definition):
            nodes.extend(ast.iter_child_nodes(node))


def names_in(*trees: ast.AST) -> set[str]:
    return {last_name(node) for tree in trees for node in ast.walk(tree)} - {""}


def is_fixture(node: Definition) -> bool:
    return any(last_name(decorator) == "fixture" for decorator in node.decorator_list)


def required_parameters(function: Function) -> list[str]:
    """List the parameters that have no default."""
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    required = positional[: len(positional) - len(arguments.defaults)]
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    required += [parameter for parameter, default in keywords if default is None]
    return [parameter.arg for parameter in required]


class Outline:
    """The definitions in a file of tests, and which of them are tests."""

    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.nodes = list(ast.walk(tree))
        # The module and every definition, each with its own nodes.
        self.scopes: dict[ast.AST, list[ast.AST]] = {
            node: list(own_nodes(node)) for node in self.nodes if isinstance(node, Definition | ast.Module)
        }
        # Every definition, with the scope that it is defined in.
        self.parents: dict[Definition, ast.AST] = {
            node: scope for scope, nodes in self.scopes.items() for node in nodes if isinstance(node, Definition)
        }
        self.definitions = list(self.parents)
        self.classes = {node.name: node for node in self.definitions if isinstance(node, ast.ClassDef)}
        self.script = list(_statements(tree.body))
        self.called_by_script = self._called_by_script()
        self.test_classes = [
            node for node in self.definitions if isinstance(node, ast.ClassDef) and self._is_test_class(node)
        ]
        self.tests = [node for node in self.definitions if isinstance(node, Function) and self._is_test(node)]

    def with_bases(self, node: ast.ClassDef) -> list[ast.ClassDef]:
        """List the class, and the classes in this file that it inherits from."""
        found = [node]
        for child in found:  # the list grows as it is read
            bases = [self.classes.get(last_name(base)) for base in child.bases]
            found += [base for base in bases if base and base not in found]
        return found

    def is_unittest(self, node: ast.ClassDef) -> bool:
        return any(last_name(base).endswith("TestCase") for owner in self.with_bases(node) for base in owner.bases)

    def reachable(self, *called_names: str) -> set[ast.AST]:
        """Return the scopes that may run: the module, what a framework calls, and all that these refer to."""
        reachable: set[ast.AST] = set()
        names = set(called_names)
        new: list[ast.AST] = [self.tree]
        while new:
            reachable.update(new)
            names |= {_referenced_name(node) for scope in new for node in self.scopes[scope]}
            candidates = [
                node for node, parent in self.parents.items() if parent in reachable and node not in reachable
            ]
            new = [node for node in candidates if node.name in names or self._is_called_implicitly(node)]
        return reachable

    def _is_called_implicitly(self, node: Definition) -> bool:
        """Tell whether the definition may run although nothing in the file names it."""
        if node in self.tests or node in self.test_classes:
            return True
        if is_fixture(node):
            keywords = [child.arg for child in self.scopes[node] if isinstance(child, ast.keyword)]
            return "autouse" in keywords or "name" in keywords
        if node.name in UNITTEST_HOOKS | PYTEST_HOOKS or node.name.endswith("__"):
            return True
        # The solution may call the methods of an object that a test gives it.
        parent = self.parents[node]
        is_in_helper_class = isinstance(parent, ast.ClassDef) and not self._is_test_class_or_base(parent)
        return is_in_helper_class and not node.name.lower().startswith("test")

    def _called_by_script(self) -> set[str]:
        """Find the functions named like tests that the script runs by itself, or that are helpers with arguments."""
        called = set()
        for statement in self.script:
            if isinstance(statement, Function):
                called.discard(statement.name)  # an earlier call ran an earlier function of this name
            elif isinstance(statement, ast.Expr | ast.Assert):
                for node in ast.walk(statement):
                    if (
                        isinstance(node, ast.Call)
                        and isinstance(node.func, ast.Name)
                        and not (node.args or node.keywords)
                    ):
                        called.add(node.func.id)
        used = {node.id for node in self.nodes if isinstance(node, ast.Name)}
        for definition, parent in self.parents.items():
            if not isinstance(definition, Function) or parent is not self.tree or definition.decorator_list:
                continue
            if required_parameters(definition) and definition.name in used:
                called.add(definition.name)
        return {name for name in called if name.startswith("test")}

    def _is_test_class(self, node: ast.ClassDef) -> bool:
        parent = self.parents[node]
        if isinstance(parent, ast.ClassDef):  # pytest finds nested classes, and unittest does not
            return parent.name.startswith("Test") and node.name.startswith("Test") and not self.is_unittest(parent)
        if parent is not self.tree:
            return False
        members = [member for owner in self.with_bases(node) for member in self.scopes[owner]]
        has_tests = any(
            isinstance(member, Definition) and member.name.startswith(("test", "Test")) for member in members
        )
        if self.is_unittest(node) or (has_tests and node.name.startswith("Test")):
            return True
        # A class with another name holds tests too, unless something uses it, such as a subclass.
        return has_tests and not any(isinstance(other, ast.Name) and other.id == node.name for other in self.nodes)

    def _is_test_class_or_base(self, node: ast.ClassDef) -> bool:
        return any(node in self.with_bases(test_class) for test_class in self.test_classes)

    def _is_test(self, node: Function) -> bool:
        parent = self.parents[node]
        if not node.name.startswith("test") or is_fixture(node):
            return False
        if isinstance(parent, ast.ClassDef):
            return self._is_test_class_or_base(parent)
        return parent is self.tree and node.name not in self.called_by_script


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements at the top level, with those under `if __name__ == "__main__"` in their place."""
    for statement in body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            yield from statement.body
        else:
            yield statement


def _referenced_name(node: ast.AST) -> str:
    """Return the name that a node may refer to. A parameter can name a fixture, and so can a string."""
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else ""
    return node.arg if isinstance(node, ast.arg) else last_name(node)
