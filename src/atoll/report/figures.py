"""Flatten the numbers in an event into the metric names that trackers such as TensorBoard take."""

from collections.abc import Iterator
from typing import Any

from atoll.core.records import Event

_PREFIX_OF_EVENT = {"step": "train", "eval": "eval", "held_out": "held_out"}


def figures(event: Event) -> dict[str, float]:
    """Return the event's numbers under names such as `train/reward`, `train/gap/0/mean` or `eval/envs/NAME/success`."""
    prefix = _PREFIX_OF_EVENT.get(event["type"])
    if not prefix:
        return {}
    if event["type"] == "held_out":
        values = event["measures"]
    else:
        left_out = {"time", "step", "resumed"}
        if len(event.get("envs", ())) < 2:
            left_out.add("envs")  # a single environment's numbers would repeat the totals
        values = {key: value for key, value in event.items() if key not in left_out}
    return dict(sorted(_flatten(values, prefix)))


def _flatten(value: Any, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(item, f"{name}/{key}")
    elif type(value) in (int, float):  # which leaves out booleans
        yield name, value
