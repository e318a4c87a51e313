"""The content of job.json, through which the grader tells the runner what to do."""

from typing import Any, TypedDict


class Job(TypedDict, total=False):
    """A job has one of `streams`, `calls` and `tests`, and the other keys of that group."""

    # Every job has these.
    code: str  # the solution
    provided: list[str]  # imports and classes that the solution may use without writing them
    archives: list[str]  # the zip files of the libraries that were sent along

    # Tests of a whole program.
    streams: list[list[str]]  # for each test, its standard input and the expected output

    # Tests of one function, as JSON.
    function: str
    calls: list[list[Any]]  # for each test, its arguments and the results that are accepted
    int_keys: bool  # true if a dict's key such as "1" stands for an integer

    # Tests that are Python.
    tests: str
    entry: str  # the row's `entry_point`, such as "add" or "Solution().add"
    stub: str  # the prompt, if it is Python that the solution continues
    subjects: list[str]  # the names that the tests use without an import, and that the solution must define
    wanted: list[str]  # the names by which the solution is picked out among a reply's code blocks
    mentioned: list[str]  # every name in the tests; they see no other name of the solution's
    constructors: list[str]  # the solution's classes that the tests make objects of
    implied: list[str]  # the import statements that the tests need and lack
    imports: list[str]  # the modules that must exist in the sandbox
    records: list[str]  # the data classes, such as ListNode, whose objects are copied between the two processes
    record_sources: list[str]  # their definitions, which the grader moves into `provided`
    check: bool  # true if the runner must call `check(entry)`, as for HumanEval
    functions: list[str]  # the tests' top-level functions
    called: list[str]  # the functions that are named like tests, but that the script calls by itself
    classes: list[str]  # the test classes that pytest would not find by their names
    pytest: bool  # true if the tests need pytest
    script_checks: bool  # true if the script checks something outside its test functions
    calls_solution: bool  # true if the tests should call the solution at least once
    last_line: int  # where the script's last statement starts; to exit before that line fails
