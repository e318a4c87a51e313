"""Find the solution in a reply, which may also hold prose, earlier attempts and examples of use."""

import ast
import re
import textwrap
from collections.abc import Callable, Sequence

from atoll.envs.graders.code.names import BUILTINS, NODE_CLASSES, compiles, global_names, import_line, parse

# A fenced block, whose groups are the fence, the language and the code. The closing fence may be missing, and
# "```python" may follow other text on its line.
_FENCE = re.compile(
    r"(?:^[ \t]*+|(?=```py))(`{3,}+|~{3,}+)[ \t]*+(\w*+)[^\n`]*+\n(.*?)(?:(?<!`)\1`*+[ \t]*+$|\Z)",
    re.MULTILINE | re.DOTALL,
)
_PYTHON_TAGS = ("", "python", "py", "python3", "py3")
# Code that reads standard input: `input()`, `sys.stdin`, `open(0)`.
_READS_INPUT = re.compile(r"\binput\b *[()]|\bstdin\b|\b(open|read)\( *0|\bfileinput\b")
_WRITES_OUTPUT = re.compile(r"\bprint\b|\bstdout\b|\bwrite\(")


def extract_solution(reply: str, names: Sequence[str], stub: str = "") -> str:
    """Return the code that defines one of `names`. If `names` is empty, return the program that reads standard input.

    `stub` is the prompt, if that is the start of a function which the reply may continue.
    """
    reply = reply.replace("\r\n", "\n")
    blocks = []
    tagged_blocks = []
    for _, language, body in _FENCE.findall(reply):
        if language.lower() in _PYTHON_TAGS and body.strip():
            blocks.append(_completed(stub, body, names))
            if language:
                tagged_blocks.append(blocks[-1])
    before_first_fence = _completed(stub, re.split(r"(?m)^[ \t]*```", reply)[0], names)
    if not blocks:
        return _completed(stub, reply, names) if compiles(reply) else before_first_fence
    if compiles(before_first_fence):  # a reply may continue a fence that the prompt opened
        blocks.insert(0, before_first_fence)

    if solution := _likeliest_block(blocks, names, stub):
        return _with_helpers(solution, blocks, names)
    return (tagged_blocks or blocks)[-1]


def implicit_definitions(code: str, tested_names: Sequence[str] = ()) -> list[str]:
    """List the imports that the code needs and lacks, and the node classes that the code or its tests use."""
    undefined = global_names(code).undefined
    imports = [import_line(name, code) for name in sorted(undefined)]
    classes = [source for name, source in NODE_CLASSES.items() if name in undefined or name in tested_names]
    return [line for line in imports if line] + classes


def _likeliest_block(blocks: list[str], names: Sequence[str], stub: str) -> str | None:
    """Return the last block that shows the strongest sign of being the solution."""

    def defines(block: str) -> bool:
        return any(_defines(block.removeprefix(stub), name) for name in names)

    def assigns(block: str) -> bool:
        return not global_names(block.removeprefix(stub)).defined.isdisjoint(names) and "import" not in block

    def returns(block: str) -> bool:
        return bool(re.search(r"\b(return|yield)\b", block.removeprefix(stub))) and compiles(block)

    def reads_and_writes(block: str) -> bool:
        return _is_whole_program(block) and not _is_example(block, blocks)

    def writes(block: str) -> bool:
        return bool(_WRITES_OUTPUT.search(block)) and compiles(block) and not _is_example(block, blocks)

    signs: list[Callable[[str], bool]] = [defines, assigns, returns] if names else [reads_and_writes, writes]
    for has_sign in signs:
        for block in reversed(blocks):
            if has_sign(block):
                return block
    return None


def _defines(code: str, name: str) -> bool:
    return bool(re.search(rf"(?m)^((async )?def|class) +{name}\b", code))


def _is_whole_program(block: str) -> bool:
    return bool(_READS_INPUT.search(block) and _WRITES_OUTPUT.search(block))


def _completed(stub: str, code: str, names: Sequence[str]) -> str:
    """Put the stub before code that is only the body of its function. Such code may have lost its first indent."""
    code = code.lstrip("\n")
    is_indented = code[:1].isspace()
    if stub and not _defines(code, names[0]):
        is_whole_function = re.match(rf"\s+def +{names[0]}\(", code)  # it is in an indented fence
        if not is_whole_function:
            first_line_indented = code if is_indented else f"    {code}"
            for body in (first_line_indented, textwrap.indent(code, "    ")):
                if compiles(f"{stub}\n{body}"):
                    return f"{stub}\n{body}"
    return textwrap.dedent(code) if is_indented else code


def _is_example(block: str, blocks: list[str]) -> bool:
    """Tell whether a block only shows the use of an earlier one, which is a whole program."""
    needed = global_names(block).undefined - BUILTINS
    earlier = blocks[: blocks.index(block)] if needed else []
    return any(_is_whole_program(other) and needed & global_names(other).defined for other in earlier)


def _with_helpers(code: str, blocks: list[str], names: Sequence[str]) -> str:
    """Add the definitions that the code lacks from the other blocks, since a program may be spread over several."""
    others = [node for block in blocks if block != code and compiles(block) for node in parse(block).body]
    defining = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Assign
    try:
        statements = [ast.unparse(node) for node in others if isinstance(node, defining)]
    except (RecursionError, ValueError):
        return code
    defined, undefined = global_names(code)
    if not defined and not undefined:  # it is not Python
        return code
    missing = {*undefined, *names} - defined - BUILTINS
    for statement in reversed(statements):
        gives, needs = global_names(statement)
        # An assignment that uses the program is an example of its use, and cannot come before it.
        can_come_first = statement.startswith(("def ", "async ", "class ", "@")) or not needs & defined
        if gives & missing and can_come_first:
            code = f"{statement}\n{code}"
            missing = (missing | needs) - gives - defined - BUILTINS
    return code
