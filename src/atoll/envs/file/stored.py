"""Choose episodes of an earlier run to train on. They keep their stored token ids, or a hosted model's messages."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from atoll.core.errors import UserError
from atoll.core.images import images_of
from atoll.core.records import Episode, Message, Split, Task
from atoll.envs.base import RowFormat
from atoll.store.episodes import turn_fields
from atoll.store.folder import refuse_differences
from atoll.store.places import open_run


def rows_of_run(source: str, split: Split, wanted: RowFormat, threshold: float) -> list[Task]:
    """Return a row for each episode that reaches `threshold`. For pairs, it is a group's best against its worst."""
    run = open_run(source)
    start = run.last("start") or {}
    hosted = start.get("hosted")
    if not hosted:
        refuse_differences(source, start.get("made_for", {}), {"tokenizer_or_template": wanted.renderer.fingerprint})
    elif wanted.paired:
        raise UserError(f"{source} evaluated a hosted model, whose episodes can be trained on with sft or distill")
    elif split == "train" and hosted["split"] == "eval":
        raise UserError(
            f"{source} has only episodes of held-out tasks, and training on them would spoil the verdict: "
            "evaluate the model again with hosted.split=train"
        )

    rows: list[Task] = []
    for group in _usable_groups(run.episodes(), split, wanted.paired):
        best = max(group, key=_reward)
        worst = min(group, key=_reward)
        is_tied_pair = wanted.paired and best.reward == worst.reward
        if is_tied_pair or not _reaches(best, threshold, wanted.paired):
            continue
        if hosted:
            rows += _rows_of_messages(best, wanted)
        else:
            episodes = [best, worst] if wanted.paired else [best]
            answers = [_turns_without_sampling(episode) for episode in episodes]
            rows.append(Task(best.id, best.prompt, {"answers": answers, "stored": True}))
    if not rows:
        message = f"{source} has no {split} episode with a reward of {threshold:g} or more (threshold)"
        if wanted.paired:
            message += " beside a worse one of its group"
        raise UserError(message)
    return rows


def _reaches(episode: Episode, threshold: float, paired: bool) -> bool:
    if "own_reward" in episode.judgement:  # a judge's score was added to it
        return bool(episode.judgement["own_reward"] >= threshold)
    # A rank says which of a pair is better, but not that an episode is good.
    return (episode.verified or 0.0) >= threshold and (paired or "ranked" not in episode.judgement)


def _usable_groups(episodes: Iterable[Episode], split: Split, paired: bool) -> list[list[Episode]]:
    """Group the graded episodes as the run did, for pairs. Otherwise each is a group by itself."""
    groups: dict[str, list[Episode]] = {}
    rejected_ids: set[str | None] = set()
    for episode in episodes:  # A child comes after its parent.
        # An episode that was left out only because its group's rewards were equal is still a good example.
        is_rejected = episode.rejected and not episode.rejected.startswith("equal ")
        if is_rejected or episode.parent in rejected_ids:
            rejected_ids.add(episode.id)
            continue
        if episode.split != split or (paired and episode.parent):
            continue
        if episode.reward is not None and any(turn.used for turn in episode.turns):
            groups.setdefault(episode.group if paired else episode.id, []).append(episode)
    return list(groups.values())


def _rows_of_messages(episode: Episode, wanted: RowFormat) -> Iterator[Task]:
    """Yield a standard row for each of the episode's conversations. Only the model's own replies are its answer."""
    if any(turn.used and (turn.bad_call or turn.finish == "length") for turn in episode.turns):
        return  # a broken call or a reply that was cut short would be taught as if it were right
    for number, last in enumerate(episode.last_turns):
        first = episode.turns[last]
        while first.follows is not None:
            first = episode.turns[first.follows]
        messages, tools = episode.conversation(last)
        prompt = first.messages
        answer = messages[len(prompt) :]
        if any(images_of(message.get("content")) for message in answer):
            raise UserError(f"episode {episode.id} has an image after its first reply, which a row cannot have")
        if not wanted.renderer.template.has_reasoning:
            answer = [_without_reasoning(message) for message in answer]
        images = tuple(image for message in prompt for image in images_of(message.get("content")))
        data = {"answers": [answer], "tools": tools, "task_hash": episode.task_hash}
        yield Task(f"{episode.id}:{number}", prompt, data, images)


def _without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "reasoning_content"}


def _reward(episode: Episode) -> float:
    return episode.reward or 0.0


def _turns_without_sampling(episode: Episode) -> list[dict[str, Any]]:
    """Return the episode's turns as dicts, without what belonged to the earlier run's policy and rewards."""
    turns = (replace(turn, logprobs=[], versions=[], values=None, reward=0.0, grammar=None) for turn in episode.turns)
    rows = [turn_fields(turn) for turn in turns]
    # A row's content is hashed, so a field that only a hosted model's turns use must stay out of it.
    return [{key: value for key, value in row.items() if key != "usage"} for row in rows]
