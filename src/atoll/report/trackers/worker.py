"""One tracker's process. It reads JSON lines: what opens the run, figures, and at the end a summary."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Messages = Iterator[dict[str, Any]]


def to_wandb(folder: Path, opening: dict[str, Any], messages: Messages) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    entity, _, project = opening["project"].rpartition("/")
    settings = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, x_save_requirements=False)
    named = {key: opening[key] for key in ("id", "name", "config")}
    run = wandb.init(entity=entity or None, project=project, dir=folder, resume="allow", settings=settings, **named)
    # Its own step only goes forward, and ours goes back after a rollback. So its step is the tape's line.
    run.define_metric("*", step_metric="step")
    failed, first = True, run.step
    for message in messages:
        if "summary" in message:
            run.summary.update(message["summary"])
            failed = message["failed"]
        elif message["line"] >= first:
            run.log({"step": message["step"], **message["values"]}, step=message["line"], commit=True)
    run.finish(exit_code=int(failed))


def to_tensorboard(folder: Path, opening: dict[str, Any], messages: Messages) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    # One file, written anew from the tape, so that it never holds steps that were rolled back.
    (home := folder / "tensorboard").mkdir(exist_ok=True)
    with open(home / "events.out.tfevents.atoll", "wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for message in filter(lambda each: "values" in each, messages):
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in message["values"].items()]
            event = Event(wall_time=message["time"], step=message["step"], summary=Summary(value=values))
            writer.write(event.SerializeToString())
            writer.flush()


if __name__ == "__main__":
    lines = map(json.loads, sys.stdin)
    {"wandb": to_wandb, "tensorboard": to_tensorboard}[sys.argv[1]](Path(sys.argv[2]), next(lines), lines)
