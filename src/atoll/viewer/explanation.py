"""Prepare what a stored episode says of its reward and its advantage, and of why it was not trained on."""

import math

from atoll.core.explanation import result_of
from atoll.core.records import Operation
from atoll.store.events import UNFINISHED, last_event
from atoll.viewer.runs import Json, Run

# These are the values of `Episode.untrained`, in words.
UNTRAINED = {
    "critic warm-up": "The critic was still warming up, so only it learned from this step.",
    "no gradient": "Nothing in its batch had a gradient, as when every advantage is 0, so that update was skipped.",
    "not finite": "The gradient of its batch was not finite, so that update was skipped.",
    "the run failed": "The run failed before this step was finished.",
    "training had ended": "Training ended before this episode was needed.",
}


def explanation(run: Run, file: str, node: Json) -> Json:
    """Return the fields that the page needs of an episode in `file`, beyond or in place of the stored ones."""
    return {
        "reward_from": _with_results(node.get("reward_from", [])),
        "advantage_from": _with_results(node.get("advantage_from", [])),
        "not_trained": _why_not_trained(node, run.episode_files[file]),
        "has_teacher": bool(_algorithm(run).get("on_policy")),
    }


def why_turn_is_not_trained(run: Run, node: Json, index: int) -> str | None:
    """Return why this turn is not trained on even if its episode is, or None."""
    turn = node["turns"][index]
    if not turn["used"]:
        return "The agent never got this reply."
    if turn["kind"] != "summary" or node["advantage"] is None:
        return None
    # An episode that was stored without `untrained_turns` went by its recipe.
    is_trained = _algorithm(run).get("train_summaries", True) and index not in node.get("untrained_turns", ())
    return None if is_trained else "The recipe has train_summaries = false."


def before_failure(run: Run) -> Json | None:
    """Return the file and the number of the episodes that a failed run stored as it stopped, if there are any."""
    event = last_event(run.events, UNFINISHED)
    return {"file": event["file"], "count": event["stored"]} if event else None


def _with_results(operations: list[Operation]) -> list[Json]:
    """Add to each operation the number so far, which is None if it is not finite."""
    shown = []
    for count, operation in enumerate(operations, 1):
        result = result_of(operations[:count])
        shown.append({**operation, "result": result if math.isfinite(result) else None})
    return shown


def _why_not_trained(node: Json, event: Json) -> str | None:
    """Nothing is said of an evaluation's episodes, since nobody expects them to be trained on."""
    if event["type"] == "eval" or node["split"] == "eval":
        return None
    if node["dropped"] == "stale":
        return "Its tokens were sampled more than max_lag steps ago, so its task was drawn again."
    if node["status"] != "ok":
        return "It has no reward, and so it does not count in its group."
    if node["dropped"]:
        return f"It was filtered out, with the reason: {node['rejected']}."
    reason: str | None = node.get("untrained", event.get("skipped"))  # an early run has it only in its event
    return reason and UNTRAINED.get(reason, reason)


def _algorithm(run: Run) -> Json:
    return dict(run.start.get("identity", {}).get("algorithm", {}))
