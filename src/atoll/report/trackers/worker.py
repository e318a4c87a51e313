"""One tracker's process. It reads JSON lines: a header that names the run, metrics, and at the end a summary."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Messages = Iterator[dict[str, Any]]


def to_wandb(folder: Path, header: dict[str, Any], messages: Messages) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    entity, _, project = header["project"].rpartition("/")
    settings = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, x_save_requirements=False)
    named = {key: header[key] for key in ("id", "name", "config")}
    run = wandb.init(entity=entity or None, project=project, dir=folder, resume="allow", settings=settings, **named)
    # W&B's step only goes forward, and ours goes back after a rollback. So its step is the event log's line number.
    run.define_metric("*", step_metric="step")
    failed = True  # without a summary, the run was killed
    first_new_line = run.step
    for message in messages:
        if "summary" in message:
            run.summary.update(message["summary"])
            failed = message["failed"]
        elif message["line"] >= first_new_line:
            run.log({"step": message["step"], **message["values"]}, step=message["line"], commit=True)
    run.finish(exit_code=int(failed))


def to_tensorboard(folder: Path, header: dict[str, Any], messages: Messages) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    # The one file is written anew from the event log, so that it never has steps that were rolled back.
    path = folder / "tensorboard" / "events.out.tfevents.atoll"
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for message in messages:
            if "values" not in message:
                continue
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in message["values"].items()]
            event = Event(wall_time=message["time"], step=message["step"], summary=Summary(value=values))
            writer.write(event.SerializeToString())
            writer.flush()


if __name__ == "__main__":
    tracker, run_folder = sys.argv[1:]
    send = {"wandb": to_wandb, "tensorboard": to_tensorboard}[tracker]
    lines = (json.loads(line) for line in sys.stdin)
    send(Path(run_folder), next(lines), lines)
