"""Read a row's tests, in the layouts of public data sets, into a job for the runner."""

import base64
import pickletools
import re
import zlib
from typing import Any

from atoll.core.extras import require
from atoll.core.records import Task
from atoll.envs.graders.code.names import compiles
from atoll.envs.graders.code.plan import plan
from atoll.envs.graders.code.runner.job import Job
from atoll.tasks.columns import snake_case_row
from atoll.tasks.formats import parse_json

# A row's tests are in the first of these groups that it has. Every column of that group is run.
TEST_COLUMNS = (
    ("tests",),
    ("test",),  # HumanEval
    ("test_list", "challenge_test_list"),  # MBPP
    ("input_output",),  # APPS
    ("public_test_cases", "private_test_cases"),  # LiveCodeBench
    ("public_tests", "private_tests", "generated_tests"),  # CodeContests
    ("answer",),
)
MAX_BYTES = 256 << 20  # a row's compressed tests may unpack to this size
# An entry point: "add" or "Solution().add".
_ENTRY = re.compile(r"([^\W\d]\w*)(\(\)\.[^\W\d]\w*)?")


def read(task: Task) -> Job:
    """Return the task's part of the runner's job. Raises `ValueError` for tests that cannot be used."""
    row = snake_case_row(task)
    columns = next((group for group in TEST_COLUMNS if any(row.get(key) for key in group)), ())
    decoded = [_decoded(key, row[key]) for key in columns if row.get(key)]
    suites = [suite for suite in decoded if suite]
    function = _function_name(row, suites)
    suites = [_zip_cases(suite) if isinstance(suite, dict) else suite for suite in suites]

    if suites and all(map(_is_list_of_cases, suites)):
        cases = [case for suite in suites for case in suite]
        if not cases:
            raise ValueError("the tests need `inputs` and `outputs`, two lists of the same length")
        if function or any(case.get("testtype") == "functional" for case in cases):
            return _function_job(function, cases, str(row.get("starter_code", "")))
        return Job(streams=[_input_and_output(case) for case in cases])
    if not suites or not all(_as_text(suite).strip() for suite in suites):
        raise ValueError("the code grader needs `tests`: Python that asserts, or a list of inputs and outputs")
    return _python_job(task, row, suites)


def _is_list_of_cases(suite: Any) -> bool:
    return isinstance(suite, list) and all(isinstance(case, dict) for case in suite)


def _python_job(task: Task, row: dict[str, Any], suites: list[Any]) -> Job:
    setup = [row[key] for key in ("test_imports", "test_setup_code") if row.get(key)]
    source = "\n".join(map(_as_text, setup + suites)).replace("\r\n", "\n").replace("\r", "\n")
    entry = str(row.get("entry_point", "")).strip()
    if entry and not _ENTRY.fullmatch(entry):
        raise ValueError(f"`entry_point` must be the name of a function, or `Solution().name`, not {entry!r:.60}")

    if isinstance(task.prompt, str):
        prompt = task.prompt
        stub = prompt if entry and _is_stub(prompt, entry) else ""
    else:
        prompt = "\n".join(str(message.get("content")) for message in task.prompt)
        stub = ""
    row_code = [_as_text(row.get(key)) for key in ("starter_code", "code", "canonical_solution")]
    job = plan(source, entry, stub, "\n".join([prompt, *row_code])).copy()  # the plan is cached, and a job is added to
    if job["pytest"]:
        require("pytest", "code", "the code grader, for tests of this kind,")
    return job


def _is_stub(prompt: str, entry: str) -> bool:
    """Tell whether the prompt is Python, with the function's signature or with the imports and helpers for a class."""
    pattern = r"(?m)^(def|class|from|import) " if "." in entry else rf"def {entry}\("
    return bool(re.search(pattern, prompt)) and compiles(prompt)


def _decoded(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("[", "{")):
        return parse_json(value)
    return parse_json(_unpacked(value)) if key == "private_test_cases" else value


def _unpacked(text: str) -> str:
    """Unpack JSON that LiveCodeBench has pickled, compressed and encoded. The pickle is only read, and never runs."""
    try:
        stream = zlib.decompressobj()
        data = stream.decompress(base64.b64decode(text), MAX_BYTES)
        if stream.unconsumed_tail:
            raise ValueError(f"it unpacks to over {MAX_BYTES >> 20} MB")
        framing = ("PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP")
        values = [value for operation, value, _ in pickletools.genops(data) if operation.name not in framing]
        if len(values) != 1 or not isinstance(values[0], str):
            raise ValueError("it holds more than text")
    except (ValueError, zlib.error) as error:
        raise ValueError(f"`private_test_cases` is neither JSON nor packed as LiveCodeBench does: {error}") from None
    return values[0]


def _as_text(value: Any) -> str:
    """Return a text as it is, and join a list of lines. Any other value gives an empty string."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    return ""


def _function_name(row: dict[str, Any], suites: list[Any]) -> str:
    """Return the function that pairs of inputs and outputs are for, or an empty string for a whole program."""
    metadata = row.get("metadata")
    if isinstance(metadata, str) and "func_name" in metadata and metadata.lstrip().startswith("{"):
        metadata = parse_json(metadata)
    names = [suite.get("fn_name") for suite in suites if isinstance(suite, dict)]
    if isinstance(metadata, dict):
        names.append(metadata.get("func_name"))
    return next((str(name) for name in names if name), "")


def _zip_cases(suite: dict[str, Any]) -> list[dict[str, Any]]:
    """Turn a list of inputs and a list of outputs into one list of cases."""
    inputs = suite.get("inputs", suite.get("input"))
    outputs = suite.get("outputs", suite.get("output"))
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise ValueError("the tests need `inputs` and `outputs`, two lists of the same length")
    return [{"input": given, "output": expected} for given, expected in zip(inputs, outputs, strict=True)]


def _input_and_output(case: dict[str, Any]) -> list[str]:
    values = [case.get("input"), case.get("output")]
    are_texts = all(isinstance(value, str) or _as_text(value) for value in values)
    if case.get("testtype", "stdin") != "stdin" or not are_texts:
        raise ValueError("each test needs `input` and `output`, as the text of standard input and output")
    return [_as_text(value).replace("\r\n", "\n") for value in values]


def _function_job(name: str, cases: list[dict[str, Any]], starter_code: str) -> Job:
    if not name.isidentifier():
        raise ValueError("tests of a function need its name, as `fn_name` or as `func_name` in `metadata`")
    if re.search(rf"def {name}\(.*(ListNode|TreeNode)", starter_code):
        raise ValueError(f"{name} takes or gives nodes, which JSON does not describe: write its tests as Python")
    if not all("input" in case and "output" in case for case in cases):
        raise ValueError("each test needs `input` and `output`")
    if all(isinstance(case["input"], list) for case in cases):
        return Job(function=name, calls=_calls_from_lists(cases), int_keys=True)
    try:
        return Job(function=name, calls=[_call_from_text(case) for case in cases], int_keys=False)
    except (ValueError, TypeError, AttributeError):
        raise ValueError(
            f"each input must be a list of the arguments of {name}, or a line of JSON for each, with the output as JSON"
        ) from None


def _calls_from_lists(cases: list[dict[str, Any]]) -> list[list[Any]]:
    """Read the layout of APPS. For some problems it wraps every result in a list of one, so both forms are accepted."""
    if all(isinstance(case["output"], list) and len(case["output"]) == 1 for case in cases):
        return [[case["input"], [case["output"], case["output"][0]]] for case in cases]
    return [[case["input"], [case["output"]]] for case in cases]


def _call_from_text(case: dict[str, Any]) -> list[Any]:
    """Read the layout of LiveCodeBench, which has a line of JSON for each argument."""
    arguments = [parse_json(line) for line in case["input"].strip().split("\n") if line]
    return [arguments, [parse_json(case["output"])]]
