"""Turn the answers of a standard row (see `layouts.py`) into turns, as if the model had sampled them."""

from atoll.core.prefixes import common_length
from atoll.core.records import Message, Task, Turn
from atoll.envs.file.replies import encoder_of
from atoll.gateway.render import Renderer


def to_turns(task: Task, renderer: Renderer) -> list[list[Turn]]:
    """Return each answer's turns, one for each message from the assistant. Raise `ValueError` if it cannot be done."""
    answers = task.data["answers"]
    if task.data.get("stored"):  # An earlier run's episodes have their turns already.
        return [[Turn(**turn) for turn in answer] for answer in answers]
    if task.data.get("raw"):
        return _raw_turns(answers, renderer)
    return [_chat_turns(task, answer, renderer) for answer in answers]


def _raw_turns(texts: list[str], renderer: Renderer) -> list[list[Turn]]:
    """The prompt of a plain text is its first token, or all that the two texts of a pair start with."""
    sequences = [renderer.encode_text(text) for text in texts]
    prompt_length = 1
    if len(sequences) > 1:
        prompt_length = max(1, common_length(sequences[0][:-1], sequences[1][:-1]))
    return [[_turn(renderer, None, 0, ids[:prompt_length], ids[prompt_length:])] for ids in sequences]


def _chat_turns(task: Task, answer: list[Message], renderer: Renderer) -> list[Turn]:
    turns: list[Turn] = []
    previous_ids: list[int] = []
    for index, message in enumerate(answer):
        if message["role"] != "assistant":
            continue
        prompt, reply = encoder_of(renderer).encode([*task.messages(), *answer[: index + 1]], task.data["tools"])
        shared = common_length(previous_ids, prompt)
        if shared < len(previous_ids) and renderer.settings.keep_reasoning:
            raise ValueError("the template drops earlier reasoning from a file's rows, even with chat.keep_reasoning")
        parent = len(turns) - 1 if shared else None
        turn = _turn(renderer, parent, shared, prompt[shared:], reply)
        turn.images = [image for image in renderer.locate_images(prompt, task.messages()) if image.start >= shared]
        turns.append(turn)
        previous_ids = prompt + reply
    return turns


def _turn(renderer: Renderer, parent: int | None, shared: int, new_ids: list[int], reply: list[int]) -> Turn:
    """The turn has no log-probabilities or policy versions, since nothing sampled it."""
    return Turn(parent, shared, new_ids, reply, [], [], renderer.decode(reply[:-1]))
