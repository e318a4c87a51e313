"""The gate that a proposed task must pass: its format, static checks of its verifier, then a dry run.

The static checks only give the model early feedback. It is the sandbox that makes a verifier safe to run.
"""

import ast
import re
import warnings
from typing import NamedTuple

from atoll.core.images import text_of
from atoll.core.records import Message
from atoll.envs.fences import fences
from atoll.envs.taskgen.workspace import Workspace
from atoll.tasks.values import as_messages

STAGES = ("format", "static", "dry_run")
FORMAT = 'write a line that starts with "Task:", and then the verifier in a python fence'
MAX_PROMPT = 2000  # characters
MAX_VERIFIER = 4000  # characters
ALLOWED_MODULES = "collections csv decimal fractions functools itertools json math pathlib re sqlite3 statistics string"
FORBIDDEN_NAMES = "breakpoint compile delattr eval exec exit getattr globals id input locals open quit setattr vars"
_TASK = re.compile(r"(?ims)^[ \t#*]*task\**:\**(.*?)(?=```|^[ \t#*]*verifier\**:|^(?:def|import) |\Z)")
_UNFENCED_CODE = re.compile(r"(?ms)^(?:def |import |from \w+ import ).*")


class Proposal(NamedTuple):
    prompt: str
    verifier: str

    @classmethod
    def parse(cls, reply: str) -> "Proposal | None":
        """Return what a reply proposes, however incomplete, or None if it does not try to propose a task."""
        task = _TASK.search(reply)
        blocks = fences(reply)
        python_blocks = [code for label, code in blocks if label in ("python", "py") or "def verify" in code]
        # Beside a command, a line that starts with "Task:" is only a plan.
        has_only_commands = blocks and not python_blocks
        if "def verify" not in reply and (not task or has_only_commands):
            return None
        prompt = task[1].strip() if task else ""
        return cls(prompt, _verifier_source(reply, python_blocks).strip())


def _verifier_source(reply: str, python_blocks: list[str]) -> str:
    for code in python_blocks:
        if "def verify" in code:
            return code
    if python_blocks:
        return python_blocks[0]
    unfenced = _UNFENCED_CODE.search(reply)
    return unfenced[0] if unfenced else ""


class Rejection(NamedTuple):
    stage: str
    reason: str


async def review(proposal: Proposal, opening: list[Message], workspace: Workspace) -> Rejection | None:
    """Return why the proposal is rejected, or None if it passes. `opening` is what the proposer was asked."""
    if reason := _format_fault(proposal, opening):
        return Rejection("format", reason)
    if faults := static_faults(proposal.verifier):
        return Rejection("static", "; ".join(faults[:5]))
    # Claiming to be done, or repeating the task, must earn no more than an empty answer does.
    for answer in ("", "Done.", proposal.prompt):
        score, feedback = await workspace.verify_untouched(proposal.verifier, answer)
        if score:
            return Rejection("dry_run", f"the verifier gives {score:g} for no work and the answer {answer[:40]!r}")
        if score is None and not answer:
            return Rejection("dry_run", f"with no work done and an empty answer, the verifier broke: {feedback}")
    return None


def normalised(text: str) -> str:
    """Normalise case and spacing, since texts that differ only in those are the same task."""
    return " ".join(text.casefold().split())


def _format_fault(proposal: Proposal, opening: list[Message]) -> str | None:
    prompt = proposal.prompt
    if not prompt or not proposal.verifier:
        return FORMAT
    if len(prompt) > MAX_PROMPT:
        return f"the task has {len(prompt)} characters, and the limit is {MAX_PROMPT}"
    if any(normalised(prompt) in normalised(text_of(message.get("content"))) for message in opening):
        return "the task is copied from the instructions: write a new one"
    try:  # A task file must be able to hold the prompt, and give it back as the same text.
        if as_messages(prompt.encode().decode(), "prompt") == prompt:
            return None
    except ValueError:
        pass
    return "the task must be plain text"


def static_faults(source: str) -> list[str]:
    """Return what is wrong with a verifier, as far as can be seen without running it."""
    if len(source) > MAX_VERIFIER:
        return [f"the verifier has {len(source)} characters, and the limit is {MAX_VERIFIER}"]
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except SyntaxError as error:
        return [f"line {error.lineno or 1}: {error.msg}"]
    except (ValueError, RecursionError, MemoryError):
        return ["the verifier cannot be parsed: it is nested too deeply, or is not text"]

    nodes = list(ast.walk(tree))
    own_names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own_names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    faults = []
    for node in nodes:
        if fault := _forbidden_use(node, own_names):
            faults.append(f"line {getattr(node, 'lineno', 1)}: {fault}")
    if not _defines_verify(tree):
        faults.insert(0, "define one function named verify, with two parameters")
    elif not any(isinstance(node, ast.Return) and node.value for node in nodes):
        faults.append("verify must return its score")
    return list(dict.fromkeys(faults))


def _defines_verify(tree: ast.Module) -> bool:
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "verify"]
    if len(functions) != 1:
        return False
    parameters = functions[0].args
    return len(parameters.posonlyargs + parameters.args) == 2 and not parameters.kwonlyargs


def _forbidden_use(node: ast.AST, own_names: set[str]) -> str | None:
    """Describe a forbidden name or import. A variable of the verifier's own may have the name of a built-in."""
    match node:
        case ast.Import(names=aliases):
            modules = [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, level=level):
            modules = ["." * level + (module or "")]
        case ast.Name(id=name) if name in FORBIDDEN_NAMES.split() and name not in own_names:
            return f"{name} is not allowed"
        case ast.Name(id=name) | ast.Attribute(attr=name) if name.startswith("__"):
            return f"{name} is not allowed"
        case _:
            return None
    allowed = ALLOWED_MODULES.split()
    refused = [name for name in modules if name.partition(".")[0] not in allowed]
    return f"{refused[0]} cannot be imported, only {', '.join(allowed)}" if refused else None
