"""The records that pass between the stages."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from atoll.core.errors import FailureClass
from atoll.core.images import Image, ImageSpan, place_images, text_of

if TYPE_CHECKING:
    import numpy as np

# Messages and tools are in the shapes that chat templates take. A message has `role` and `content`. A tool's message
# adds `tool_call_id`. An assistant's may add `reasoning_content` and `tool_calls`, each of which is
# {"id", "type": "function", "function": {"name", "arguments": dict}}.
Message = dict[str, Any]
# {"type": "function", "function": {"name", "description", "parameters": JSON Schema}}
Tool = dict[str, Any]

# An event is one line of the event log.
Event = dict[str, Any]

Split = Literal["train", "eval"]
TurnKind = Literal["act", "summary"]
Stop = Literal["done", "turns", "tokens", "context", "time"]
Operator = Literal["=", "+", "-", "*", "/"]


class Operation(TypedDict):
    """One line of the arithmetic that led to a reward or an advantage. See `explanation.py`."""

    op: Operator
    value: float | None  # None if it was not finite
    label: str


@dataclass(frozen=True)
class Task:
    """One row of a task set. `data` holds the whole row."""

    id: str
    prompt: str | list[Message]
    data: Mapping[str, Any] = field(default_factory=dict)
    images: tuple[Image, ...] = ()  # a prompt that is a list of messages has them in its content too

    def messages(self, system: str | None = None) -> list[Message]:
        """Return an episode's first messages. A list of messages is used as given, and `system` is then ignored."""
        if not isinstance(self.prompt, str):
            return [dict(message) for message in self.prompt]
        question = {"role": "user", "content": place_images(self.prompt, self.images)}
        return [{"role": "system", "content": system}, question] if system else [question]


def excerpt(task: Task) -> str:
    """Return the end of the task's prompt, which its episodes keep for people to read."""
    return text_of(task.messages()[-1].get("content"))[-500:]


@dataclass
class Turn:
    """One model call. Its prompt is the first `shared` ids of its parent's prompt and completion, then `new_ids`.

    A turn that keeps all of its parent's ids extends it. One that keeps fewer starts a branch.
    """

    parent: int | None
    shared: int
    new_ids: list[int]
    completion_ids: list[int]
    logprobs: list[float]
    versions: list[tuple[int, int]]  # (policy version, tokens sampled from it), in order
    text: str
    finish: Literal["stop", "length"] = "stop"
    kind: TurnKind = "act"
    used: bool = True  # False for a reply that the agent never got; it is kept, and not trained
    values: list[float] | None = None  # the critic's estimate at each sampled token
    reward: float = 0.0  # from the observations that answered it, on top of the episode's
    observation: str = ""  # a hash of those observations
    images: list[ImageSpan] = field(default_factory=list)  # the images in `new_ids`, with positions in the whole prompt
    # The next four fields are the call as the agent made it, for people and for exports. Only the ids are trained on.
    follows: int | None = None  # the turn whose reply was the last in its history
    messages: list[Message] = field(default_factory=list)  # the history after that reply
    tools: list[Tool] | None = None  # None if they are those of the turn that it follows
    reply: Message | None = None
    advantages: list[float] | None = None  # one for each sampled token, if they vary within the episode
    grammar: str | None = None  # the grammar that constrained it; `logprobs` are then over the allowed tokens
    bad_call: bool = False  # it has a tool call that could not be parsed, or that names a tool that was not offered
    # A hosted model's turn has no ids. It has the server's `prompt_tokens` and `completion_tokens` in their place.
    usage: dict[str, int] | None = None
    # A mixture's choices, [tokens, layers, k], from position `experts_from(shared)` on. They are never stored.
    experts: "np.ndarray | None" = field(default=None, compare=False, repr=False)

    @property
    def prompt_tokens(self) -> int:
        return self.usage["prompt_tokens"] if self.usage else self.shared + len(self.new_ids)

    @property
    def completion_tokens(self) -> int:
        return self.usage["completion_tokens"] if self.usage else len(self.completion_ids)

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.completion_tokens


def experts_from(shared: int) -> int:
    """Return the position from which a turn has the experts: that of the token which predicts its first own one."""
    return max(shared - 1, 0)


@dataclass
class Episode:
    """One attempt at one task. `reward` is None unless `status` is "ok"."""

    id: str
    task_id: str
    group: str
    env: str = ""
    split: Split = "train"
    step: int = 0
    seed: int = 0
    prompt: str = ""  # the end of the task's prompt, for people to read
    task_hash: str = ""  # a hash of the task's content, whatever its id
    status: Literal["ok", "failed", "aborted"] = "ok"
    dropped: Literal["stale", "filtered"] | None = None  # why it was not trained
    rejected: str | None = None  # the reason, if it was filtered
    failure: FailureClass | None = None
    crash: FailureClass | None = None  # the part that crashed on its replies. It is then "ok", with the worst reward
    detail: str | None = None  # the cause of the failure or the crash
    traceback: str | None = None
    stop: Stop = "done"
    reward: float | None = None
    success: bool = False
    advantage: float | None = None  # the mean over its sampled tokens
    parent: str | None = None
    parent_turn: int | None = None  # the parent's turn that opened it
    depth: int = 0
    turns: list[Turn] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)  # what the grader kept; see `Grade.info`
    metadata: dict[str, Any] = field(default_factory=dict)  # what the agent attached
    hint: str | None = None  # the sampler saw it; `turns` have the prompts without it, which are trained on
    taste: float | None = None  # the judge's score, from 0 to 1
    verifier_reward: float | None = None  # the original reward, once the judge's score has changed `reward`
    unrevised: dict[str, str] = field(default_factory=dict)  # why "hints" or "taste" could not be applied to its group
    # With `[envs.judge]`, it has the agent's `answer`, and the judge's `score`, `reasons`, `model` and `usage`.
    judgement: dict[str, Any] = field(default_factory=dict)
    # The next fields explain the episode to people. Training reads none of them.
    row: dict[str, Any] = field(default_factory=dict)  # a root's task's other columns, with long values cut short
    grader: str | None = None  # what graded a root, in words
    threshold: float | None = None  # the score at which a root counted as a success
    answer: str | None = None  # what the grader was given, if the agent gave it something other than the last reply
    # What answered the last turn, as `tool` and `user` messages. The model never saw them, so no turn has them.
    last_observations: list[Message] = field(default_factory=list)
    reward_from: list[Operation] = field(default_factory=list)  # empty if `reward` is simply the grader's
    advantage_from: list[Operation] = field(default_factory=list)  # it starts at `reward` and ends at `advantage`
    untrained: str | None = None  # why the policy did not learn from it, if `status` and `dropped` do not say
    untrained_turns: list[int] = field(default_factory=list)  # the turns that `advantage` does not apply to
    # A root lists every episode below it, in the order they were opened. Once stored, each stands alone.
    descendants: list["Episode"] = field(default_factory=list)

    @property
    def tree(self) -> list["Episode"]:
        return [self, *self.descendants]

    @property
    def verified(self) -> float | None:
        """The verifier's reward, before the judge's score changed it."""
        return self.reward if self.verifier_reward is None else self.verifier_reward

    def flattened(self) -> list["Episode"]:
        """Return the root and its descendants as they are stored. They are trained, dropped or aborted with it."""
        inherited: dict[str, Any] = {"step": self.step, "dropped": self.dropped, "rejected": self.rejected}
        if self.status != "ok":
            inherited |= {"status": "aborted", "reward": None, "success": False}
        children = [replace(child, descendants=[], **inherited) for child in self.descendants]
        return [replace(self, descendants=[]), *children]

    def prompt_ids(self, index: int) -> list[int]:
        """Return the whole prompt of turn `index`, which is put together from its ancestors."""
        turn = self.turns[index]
        parts = [turn.new_ids]
        missing = turn.shared  # the length of the prefix that is still to be found
        while missing:
            assert turn.parent is not None
            turn = self.turns[turn.parent]
            if missing > turn.shared:
                parts.append((turn.new_ids + turn.completion_ids)[: missing - turn.shared])
                missing = turn.shared
        return [token for part in reversed(parts) for token in part]

    def prompt_images(self, index: int) -> list[ImageSpan]:
        """Return the images in `prompt_ids(index)`."""
        turn = self.turns[index]
        spans = list(turn.images)
        missing = turn.shared
        while missing:
            assert turn.parent is not None
            turn = self.turns[turn.parent]
            spans = [span for span in turn.images if span.end <= missing] + spans
            missing = min(missing, turn.shared)
        return spans

    @property
    def last_turns(self) -> list[int]:
        """The turn that ends each conversation. There are several if the agent rewrote its history."""
        followed = {turn.follows for turn in self.turns if turn.used}
        return [index for index, turn in enumerate(self.turns) if turn.used and turn.reply and index not in followed]

    def conversation(self, index: int) -> tuple[list[Message], list[Tool]]:
        """Return the messages up to the reply of turn `index`, and the tools that it was offered."""
        chain = [self.turns[index]]
        while chain[-1].follows is not None:
            chain.append(self.turns[chain[-1].follows])
        messages = [message for turn in reversed(chain) for message in (*turn.messages, turn.reply) if message]
        tools = next((turn.tools for turn in chain if turn.tools is not None), [])
        return messages, tools

    def opening(self, index: int) -> list[Message]:
        """Return the messages that the conversation of turn `index` had before its first sampled reply."""
        first = self.turns[index]
        while first.follows is not None:
            first = self.turns[first.follows]
        return first.messages

    @property
    def oldest_version(self) -> int | None:
        """The oldest policy version that sampled any of its tokens, or of its descendants'."""
        return min((turn.versions[0][0] for node in self.tree for turn in node.turns if turn.versions), default=None)


@dataclass(frozen=True)
class TopTokens:
    """A model's likeliest tokens at each trained position, and their log-probabilities."""

    ids: list[list[int]]
    logprobs: list[list[float]]


@dataclass(frozen=True)
class Sample:
    """One sequence for the learner. `positions` is the mask: where in `ids` the trained tokens are.

    The other lists have one entry for each position, but `logprobs` and `versions` are empty if nothing was sampled.
    """

    ids: list[int]
    positions: list[int]
    logprobs: list[float]
    targets: list[float]  # advantages for the actor, returns for the critic
    versions: list[int]
    reference: list[float] | None = None  # the reference model's log-probabilities, if the loss needs them
    old: list[float] | None = None  # the learner's log-probabilities before the step's first update, in later updates
    teacher: list[float] | None = None  # a teacher's log-probabilities
    top: TopTokens | None = None  # a teacher's likeliest tokens
    pair: int | None = None  # samples with the same number go through the model together
    weight: float = 1.0  # this multiplies each token's loss
    temperature: float | None = None  # the temperature of its log-probabilities; None means the learner's own
    images: tuple[ImageSpan, ...] = ()
    grammars: tuple[tuple[int, int, str], ...] = ()  # (start in `ids`, end, grammar) of each constrained reply
    # The experts that the sampler chose for each id but the last, [ids − 1, layers, k]. With None, the model chooses.
    experts: "np.ndarray | None" = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Check:
    """One line of `atoll doctor`."""

    name: str
    ok: bool
    detail: str
