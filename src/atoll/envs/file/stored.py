"""Choose episodes of an earlier run to train on. They keep their stored token ids, or a hosted model's messages."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from atoll.core.errors import UserError
from atoll.core.images import images_of
from atoll.core.records import Episode, Event, Message, Split, Task
from atoll.envs.base import RowFormat
from atoll.envs.graders.weighted import SCORES, curve_names, scores_of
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
    first_graders = _first_graders(start)
    for group in _usable_groups(_with_scores_of_roots(run.episodes()), split, wanted.paired):
        best = max(group, key=_reward)
        worst = min(group, key=_reward)
        is_tied_pair = wanted.paired and best.reward == worst.reward
        score = _deciding_score(best, first_graders.get(best.env), wanted.paired)
        if is_tied_pair or score is None or score < threshold:
            continue
        if hosted:
            rows += _rows_of_messages(best, wanted)
        else:
            chosen = [best, worst] if wanted.paired else [best]
            answers = [_turns_without_sampling(episode) for episode in chosen]
            rows.append(Task(best.id, best.prompt, {"answers": answers, "stored": True, "task_hash": best.task_hash}))
    if not rows:
        message = f"{source} has no {split} episode with a reward of {threshold:g} or more (threshold)"
        if wanted.paired:
            message += " beside a worse one of its group"
        raise UserError(message)
    return rows


def _first_graders(start: Event) -> dict[str, str]:
    """Return, for each environment of a run that had a list of graders, the name of the first."""
    envs = zip(start.get("env_names", ()), start.get("identity", {}).get("envs", ()), strict=False)
    return {name: curve_names(env["grader"])[0] for name, env in envs if isinstance(env.get("grader"), list)}


def _with_scores_of_roots(episodes: Iterable[Episode]) -> Iterator[Episode]:
    """Give a child that has its root's reward the scores that were added up to make it. The root comes first."""
    scores: dict[str, float] = {}
    for episode in episodes:
        if not episode.parent:
            scores = scores_of(episode)
        elif scores and episode.info.get("judge") == "root":
            episode.info = episode.info | {SCORES: scores}
        yield episode


def _deciding_score(episode: Episode, first_grader: str | None, paired: bool) -> float | None:
    """Return the score that `threshold` applies to. As in the run, a bonus for style cannot lift a wrong answer."""
    if first_grader and (scores := scores_of(episode)):
        return scores.get(first_grader)
    if "own_reward" in episode.judgement:  # a judge's score was added to it
        return float(episode.judgement["own_reward"])
    if "ranked" in episode.judgement and not paired:
        return None  # a rank says which of a pair is better, but not that an episode is good
    return episode.verified or 0.0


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
        messages, tools = episode.conversation(last)
        prompt = episode.opening(last)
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
