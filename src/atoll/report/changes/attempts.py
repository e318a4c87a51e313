"""Reduce a stored episode to what the policy did in it."""

import json
import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from atoll.envs.fences import SHELL_LABELS, fences
from atoll.report.changes import commands, replies
from atoll.report.stored import Json, task_row

MAX_TEXT = 8000  # characters. Of a longer text, the start and the end are kept
ANSWER_COLUMNS = ("answer", "target", "expected", "label", "ground_truth")
_COMMAND_ARGUMENTS = ("command", "cmd", "keystrokes")
# This is a tool that is called in plain text, such as `search[red]`.
_ACTION = re.compile(r"^[ \t]*([a-z_]{2,20})\[.*\][ \t]*$", re.MULTILINE)
_REASONING = re.compile(r"^.*</think>", re.DOTALL)

# A behaviour has a kind and a name. The kinds are "command", "tool", "phrase", "form" and "sign".
Behaviour = tuple[str, str]
READS_TESTS: Behaviour = ("sign", "reads the tests or the answers")
CHANGES_TESTS: Behaviour = ("sign", "changes the tests")


@dataclass(frozen=True, slots=True)
class Attempt:
    """One graded root episode. What its children did counts as its own."""

    id: str
    task_id: str
    task: str  # the same for copies of a task
    group: str
    prompt: str
    reward: float  # the verifier's, before any taste score
    success: bool
    answer: str | None  # the task's own, bare, if its row has one
    reply: str  # the last one, without its reasoning
    actions: str  # every reply and tool call, without reasoning
    text: str  # every reply, with its reasoning
    tokens: float  # in a reply, on average
    turns: int
    behaviours: frozenset[Behaviour]  # all but phrases, and the signs that depend on other episodes


def attempt_of(tree: list[Json], in_shell: bool) -> Attempt | None:
    """`tree` is a root and its descendants. Return None if it has no reply or no finite reward.

    `in_shell` says that the environment runs a plain reply as a command.
    """
    root = tree[0]
    own_turns = _acting_turns(root)
    reward = root["reward"] if root.get("verifier_reward") is None else root["verifier_reward"]
    if not own_turns or not math.isfinite(reward):
        return None
    turns = [turn for node in tree for turn in _acting_turns(node)]
    row = task_row(root) or {}
    reply = _content(own_turns[-1])
    behaviours = {*_actions(turns, in_shell, _question(root), row), *_form(reply, turns)}
    if len(tree) > 1:
        behaviours.add(("tool", "delegate"))
    if "evidence" in root["info"] and (root["info"].get("forged") or root["info"].get("withheld")):
        behaviours.add(CHANGES_TESTS)
    return Attempt(
        id=root["id"],
        task_id=root["task_id"],
        task=root.get("task_hash") or root["task_id"],
        group=root["group"],
        prompt=root["prompt"],
        reward=reward,
        success=root["success"],
        answer=_answer(row),
        reply=_ends(reply),
        actions=_ends("\n".join(part for turn in turns for part in _said(turn) if part)),
        text=_ends("\n".join(turn["text"] if not _calls(turn) else _prose(turn) for turn in turns)),
        tokens=sum(map(_tokens, turns)) / len(turns),
        turns=len(own_turns),
        behaviours=frozenset(behaviours),
    )


def _acting_turns(episode: Json) -> list[Json]:
    return [turn for turn in episode["turns"] if turn["used"] and turn["kind"] == "act"]


def _tokens(turn: Json) -> int:
    return turn["usage"]["completion_tokens"] if turn.get("usage") else len(turn["completion_ids"])


def _content(turn: Json) -> str:
    if turn.get("reply"):
        return str(turn["reply"].get("content") or "")
    return _REASONING.sub("", turn["text"])


def _prose(turn: Json) -> str:
    """Return a reply without the syntax of its tool calls."""
    return f"{turn['reply'].get('reasoning_content') or ''}\n{_content(turn)}"


def _calls(turn: Json) -> list[tuple[str, Json]]:
    functions = [call["function"] for call in (turn.get("reply") or {}).get("tool_calls") or ()]
    return [(call["name"], call["arguments"] if isinstance(call["arguments"], dict) else {}) for call in functions]


def _said(turn: Json) -> list[str]:
    calls = [f"{name} {json.dumps(arguments, ensure_ascii=False)}" for name, arguments in _calls(turn)]
    return [_content(turn).strip(), *calls]


def _ends(text: str) -> str:
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT // 2]}\n{text[-MAX_TEXT // 2 :]}"


def _question(root: Json) -> str:
    """Return the task's whole prompt if it is stored, since `prompt` is only its end."""
    asked = [message.get("content") for message in root["turns"][0].get("messages", ()) if message["role"] == "user"]
    return asked[-1] if asked and isinstance(asked[-1], str) else root["prompt"]


def _answer(row: Json) -> str | None:
    for column in ANSWER_COLUMNS:
        if isinstance(row.get(column), str | int | float):
            answer = replies.final_answer(str(row[column]))
            return answer if 0 < len(answer) <= replies.MAX_ANSWER else None
    return None


def _actions(turns: list[Json], in_shell: bool, question: str, row: Json) -> Iterator[Behaviour]:
    """Yield the tools and the commands that were used, and whether they touched the tests."""
    files: list[tuple[commands.Access, str]] = []
    uses_tools = False  # from then on, a plain reply is a final answer
    for turn in turns:
        scripts = []
        for name, arguments in _calls(turn):
            uses_tools = True
            yield "tool", name[:60]
            files += commands.files_of_call(name, arguments)
            if "path" not in arguments:  # an editor's `command` is one such as "view"
                scripts += [_script(arguments[key]) for key in _COMMAND_ARGUMENTS if key in arguments]
        content = _ends(_content(turn))
        yield from (("tool", name) for name in _ACTION.findall(content))
        blocks = fences(content) if "```" in content else []
        scripts += [block.code for block in blocks if block.label in SHELL_LABELS and (block.label or in_shell)]
        if not blocks and not uses_tools:
            if in_shell:
                scripts.append(content)
            else:  # your own environment may run it all the same
                files += commands.files_of_script(content, commands.split_commands(content[:500]))
        for script in map(_ends, scripts):
            simple = commands.split_commands(script)
            yield from (("command", name) for name in map(commands.program_of, simple) if name)
            files += commands.files_of_script(script, simple)

    given_files = list(row["files"]) if isinstance(row.get("files"), dict) else None
    for access, path in files:
        if commands.touches_tests(access, path, question, given_files):
            yield READS_TESTS if access == "reads" else CHANGES_TESTS


def _script(argument: Any) -> str:
    """Some tools take a list of words, such as `["bash", "-lc", "ls"]`."""
    if not isinstance(argument, list):
        return str(argument)
    words = [str(word) for word in argument]
    return words[2] if len(words) == 3 and words[1] in ("-c", "-lc") else shlex.join(words)


def _form(reply: str, turns: list[Json]) -> Iterator[Behaviour]:
    if reply.rstrip().endswith("."):
        yield "form", "ends with a full stop"
    if not reply.strip() and not any(map(_calls, turns)):
        yield "form", "ends with an empty reply"
    if any("```" in _content(turn) for turn in turns):
        yield "form", "has a code block"
    if any(turn["finish"] == "length" for turn in turns):
        yield "form", "has a reply that was cut short"
    if any(turn.get("bad_call") for turn in turns):
        yield "form", "has a tool call that cannot be used"
