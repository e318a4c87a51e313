"""Build a run's charts from its event log. Each chart says what it shows, and which episodes its points count."""

from collections.abc import Callable, Iterator, Mapping
from statistics import fmean
from typing import NamedTuple

from atoll.core.records import Event
from atoll.report.curves import chunks, grader_title, rounded
from atoll.viewer.runs import Json, Run
from atoll.viewer.times import running_times

ALL = ""  # the name of the line for all environments together

# These are parameters of the episode list. A point adds its own steps and environment to them.
HELD_OUT = {"split": "eval", "counted": "yes"}
TRAINING = {"split": "train", "counted": "yes"}
JUDGED = {"split": "train", "judged": "yes"}
WHOLE_STEP = {"split": "train"}

# Returns a curve's value from an event, or from the event's metrics for one environment.
Reader = Callable[[Json], float | None]


class Curve(NamedTuple):
    title: str
    about: str
    episodes: Mapping[str, str] | None  # the parameters that list what a point counts, if that is episodes
    read: Reader
    hidden_if_zero: bool = False  # a share or a count that was always 0 needs no chart


def _metric(*path: str) -> Reader:
    def read(metrics: Json) -> float | None:
        for key in path[:-1]:
            metrics = metrics.get(key, {})
        return metrics.get(path[-1])

    return read


def _per_episode(key: str) -> Reader:
    def read(metrics: Json) -> float | None:
        if key not in metrics or not metrics.get("episodes"):
            return None
        total = sum(metrics[key].values()) if isinstance(metrics[key], dict) else metrics[key]
        return total / metrics["episodes"]

    return read


def _success_if_rewarded(metrics: Json) -> float | None:
    return None if metrics.get("reward") is None else metrics.get("success")


def _share_rescued(metrics: Json) -> float | None:
    hints = metrics.get("hints", {})
    return hints["rescued"] / hints["hinted"] if hints.get("hinted") else None


# fmt: off
HELD_OUT_SUCCESS = Curve(
    "Held-out success", "The share of held-out episodes solved. Unlike the verdict, it counts any repeated task.",
    HELD_OUT, _metric("success"))
TRAINING_REWARD = Curve(
    "Training reward", "The grader's mean reward, without hints or a taste score.",
    TRAINING, _metric("reward"))
OF_A_STEP = (
    TRAINING_REWARD,
    Curve("Training success", "The share of episodes that were solved, without hints.",
          TRAINING, _success_if_rewarded),
    Curve("Judge's score", "The mean score that the judge gave, from 0 to 1.", JUDGED, _metric("judge", "score")),
    Curve("Taste score", "The taste judge's mean score of how the tasks were solved.", JUDGED,
          _metric("taste", "mean")),
    Curve("Groups rescued by a hint", "Of the groups that got a hint, the share whose best reward it raised.",
          WHOLE_STEP | {"hinted": "yes", "by": "group"}, _share_rescued),
    Curve("Entropy", "How varied the replies are, in nats per token. Near 0, they are all alike.", TRAINING,
          _metric("entropy")),
    Curve("Tokens per episode", "The mean number of tokens that the model wrote.", TRAINING,
          _per_episode("sampled_tokens"), hidden_if_zero=True),
    Curve("Share of episodes failed", "These got no reward, as a sandbox, grader or other part broke.",
          TRAINING | {"outcome": "failed"}, _per_episode("failures"), hidden_if_zero=True),
    Curve("Share of episodes crashed", "In these, a reply crashed the agent, grader or environment.",
          TRAINING | {"outcome": "crashed"}, _per_episode("crashes"), hidden_if_zero=True),
    Curve("Loss", "What the learner minimises. In reinforcement learning, it need not fall.", WHOLE_STEP,
          _metric("loss")),
    Curve("Gradient norm", "The size of the gradient, before it is clipped.", WHOLE_STEP, _metric("grad_norm")),
    Curve("Share of tokens masked", "Tokens that the loss gave no gradient, as the policy had moved too far.",
          WHOLE_STEP, _metric("masked"), hidden_if_zero=True),
    Curve("Critic's explained variance", "At 1 the critic predicts returns exactly. At 0 it does no better than "
          "their mean.", WHOLE_STEP, _metric("critic", "explained_variance")),
    Curve("Log-probability gap", "How far the sampler and the learner disagree, with the same weights.",
          WHOLE_STEP, _metric("gap", "0", "mean")),
    Curve("Share of routings that differ", "How often the sampler and the learner chose different experts.",
          WHOLE_STEP, _metric("gap", "0", "experts"), hidden_if_zero=True),
)
# fmt: on


class Value(NamedTuple):
    value: float
    seconds: float  # for how long the run had been running


# By step, and then by island. A step that is evaluated twice keeps its later value.
Line = dict[int, dict[str, Value]]


def charts(run: Run) -> Json:
    """Return each chart by its title. With islands, a point is the mean over all of them."""
    curves = {curve.title: curve for curve in (HELD_OUT_SUCCESS, *OF_A_STEP)}
    lines: dict[str, dict[str, Line]] = {title: {} for title in curves}
    for island in run.islands or [run]:
        settings = island.start.get("evaluation")
        times = running_times(island.folder.log.events)
        for event in island.events:
            # An evaluation under other settings does not belong on the same line.
            if event.get("settings", settings) == settings:
                for curve, env, value in _values(event):
                    curves.setdefault(curve.title, curve)
                    line = lines.setdefault(curve.title, {}).setdefault(env, {})
                    line.setdefault(event["step"], {})[island.name] = Value(value, times[event["prev"]])
    return {title: _chart(curves[title], by_env) for title, by_env in lines.items() if by_env}


def first_and_last_tenth(run: Run) -> list[Json]:
    """Return the training reward at each end of the run as the report has it, but over all of its islands."""
    line: Line = {}
    steps = set()
    for island in run.islands or [run]:
        for event in island.events:
            if event["type"] == "step":
                steps.add(event["step"])
                if event["reward"] is not None:
                    line.setdefault(event["step"], {})[island.name] = Value(event["reward"], 0)
    tenth = max(1, len(steps) // 10)
    rewarded = sorted(line)
    ends = [rewarded[:tenth], rewarded[-tenth:]] if line else []
    return [_point(line, end) | {"episodes": TRAINING_REWARD.episodes} for end in ends]


def _values(event: Event) -> Iterator[tuple[Curve, str, float]]:
    """Yield the curve, the environment and the value of each point that an event adds."""
    for curve in _curves_of(event):
        for env, metrics in [(ALL, event), *event.get("envs", {}).items()]:
            value = curve.read(metrics)
            if value is not None:
                yield curve, env, value


def _curves_of(event: Event) -> Iterator[Curve]:
    if event["type"] == "step":
        yield from OF_A_STEP
        for name in event.get("graders", {}):
            about = "This grader's mean score in training, before its weight."
            yield Curve(grader_title(name), about, TRAINING, _metric("graders", name))
    elif event["type"] == "eval":
        yield HELD_OUT_SUCCESS
        for name in event.get("graders", {}):
            about = "This grader's mean score on the held-out tasks, before its weight."
            yield Curve(f"Held-out grader: {name}", about, HELD_OUT | {"unseen": "yes"}, _metric("graders", name))
    elif event["type"] == "held_out":
        for name in event["measures"]:
            about = "Measured on rows of the training file that were kept aside."
            yield Curve(f"Held-out rows: {name.replace('_', ' ')}", about, None, _metric("measures", name))


def _chart(curve: Curve, lines: dict[str, Line]) -> Json:
    points = {env: [_point(line, steps) for steps in chunks(sorted(line))] for env, line in lines.items()}
    is_zero = not any(point["value"] for line in points.values() for point in line)
    return {
        "about": curve.about,
        "episodes": curve.episodes,
        "hidden": curve.hidden_if_zero and is_zero,
        "lines": points,
    }


def _point(line: Line, steps: list[int]) -> Json:
    """Return one point for these steps. Each step of each island has the same weight in it."""
    values = [value for step in steps for value in line[step].values()]
    return {
        "first": steps[0],
        "last": steps[-1],
        "value": rounded(fmean(each.value for each in values)),
        "seconds": round(max(each.seconds for each in values), 3),
    }
