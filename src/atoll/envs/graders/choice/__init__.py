"""The `choice` grader: multiple choice, answered with a letter.

`rows` reads a task's options and its right answer, and `reply` finds the option that a reply chooses.
"""

from string import ascii_uppercase as LETTERS

from atoll.core.environment import Grade
from atoll.core.explanation import compared
from atoll.core.records import Message, Task
from atoll.envs.graders.choice.reply import chosen_letter
from atoll.envs.graders.choice.rows import read, readings, resolve_answers
from atoll.envs.graders.question import add_to_question, question_of

__all__ = ["INSTRUCTION", "add_options", "chosen_letter", "grade", "read", "readings", "resolve_answers"]

INSTRUCTION = 'End your reply with "Answer: " and the letter of your choice.'


def add_options(task: Task, messages: list[Message]) -> list[Message]:
    """Put the options under the question."""
    options, _ = read(task)
    if not options:
        return messages
    listed = "\n".join(f"{LETTERS[index]}) {option}" for index, option in enumerate(options))
    return add_to_question(messages, f"\n\n{listed}\n\n{INSTRUCTION}")


def grade(task: Task, reply: str) -> Grade:
    options, right = read(task)
    chosen = chosen_letter(reply, options, question_of(task.messages()))
    info = compared(_described(right, options), _described(chosen, options) if chosen else "no single option")
    if chosen is None:
        return Grade(0.0, info | {"feedback": f"The reply does not choose one option. {INSTRUCTION}"})
    # Some public questions list the same option twice.
    if chosen == right or (options and options[LETTERS.index(chosen)] == options[LETTERS.index(right)]):
        return Grade(1.0, info)
    return Grade(0.0, info | {"feedback": f"{chosen} is wrong."})


def _described(letter: str, options: list[str]) -> str:
    return f"{letter}) {options[LETTERS.index(letter)]}" if options else letter
