"""What a run shows while it works: a live panel on a terminal or in a notebook, and elsewhere a line an event."""

import datetime
import time
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from atoll.core.printable import printable
from atoll.core.records import Episode, Event
from atoll.report.curves import curves
from atoll.report.hints_and_taste import describe_hints_and_taste
from atoll.report.notebook import progress_html

BARS = "▁▂▃▄▅▆▇█"
REDRAW_SECONDS = 0.5  # in a notebook, whose server drops output that comes too fast


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Carry on without output. Ctrl-C ends a `tee` at once, while the run has yet to save."""
        self.quiet = True


class Display:
    """The watcher of `atoll train` and `atoll eval`, and the default one of `atoll.train` in a script."""

    stopping = "Saving, then stopping. Ctrl-C again stops at once, and leaves any containers to the next run."
    saved = "Saved. The same command resumes."

    def __init__(self, training: bool) -> None:
        self.console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        # The panel is redrawn only on events, since a thread that refreshed it would take time from the sampler.
        self.live = Live(console=self.console, auto_refresh=False, transient=True, redirect_stdout=False)
        self.training = training
        self.planned_steps = 0
        self.evaluation_seconds = 0.0
        self.curve: list[float] = []  # each step's reward, or its loss if it has no reward
        self.step_seconds: deque[float] = deque(maxlen=10)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.live.stop()

    def __call__(self, event: Event, episodes: Sequence[Episode]) -> None:
        match event["type"]:
            case "loading":
                self._print(f"Loading {event['model']}")
            case "start" if "hosted" in event:
                self._print(f"Asking {event['hosted']['name']}")
            case "start":
                self._show_start(event)
            case "rollback" if self.training:
                self._print(f"The steps after {event['step']} were not saved, and are done again")
            case "waiting" | "storage" | "tracker" | "lost":
                self._print(event["message"])
            case "mastered":
                self._print(f"The tasks have nothing left to teach, so training ends at step {event['step']}")
            case "unfinished":
                self._print(f"`atoll view` and `atoll export` show the {event['stored']} episodes before the failure")
            case "finding":
                self._print(f"! {event['message']}")
            case "replaced":
                self._print(f"Replacing a {event['part']} that died: {event['cause']}")
            case "evaluating" if event["done"] % 16 == 0:
                self._draw_evaluation(event)
            case "eval" if event.get("split") != "train":  # a hosted model may be given the training tasks
                self.evaluation_seconds = event["seconds"]
                line = f"Held-out success at step {event['step']}: {event['success']:.3f}"
                if any(event.get("trained_on", ())):
                    line += f" (with {sum(event['trained_on'])} that the report leaves out, as they were trained on)"
                if event.get("resumed"):
                    line += f" ({event['resumed']} tasks were finished before the interruption)"
                self._print(line)
            case "held_out":
                measures = ", ".join(f"{name} {value:.3f}" for name, value in event["measures"].items())
                self._print(f"Held-out rows at step {event['step']}: {measures}")
            case "step":
                self._show_step(event, episodes)
            case "stopping":
                self._print(self.stopping)
            case "stop" if event["reason"] == "interrupted":
                self._print(self.saved)

    def _show_start(self, event: Event) -> None:
        self.planned_steps = event["identity"]["steps"]
        rows = "" if event["shares_prefixes"] else ", in separate rows (it cannot share a prefix)"
        self._print(f"Model: on {event['device']} in {event['precision']}{rows}")
        for name, detail in event["checks"].items():
            self._print(f"{name.capitalize()}: {detail}")
        for index, env in enumerate(event["identity"]["envs"]):
            if env.get("hold_out"):
                self._print(f"Held out: {env['hold_out']} tasks of envs.{index}.tasks (envs.{index}.hold_out)")
        if event["resumed"]:
            self._print(f"Resuming from step {event['resumed']}")

    def _show_step(self, event: Event, episodes: Sequence[Episode]) -> None:
        metric = "loss" if event["reward"] is None else "reward"  # episodes from a file have no reward
        value = event[metric] if event[metric] is not None else 0.0
        self.curve.append(value)
        self.step_seconds.append(event["seconds"])
        steps_left = self.planned_steps - event["step"]
        time_left = datetime.timedelta(seconds=round(steps_left * fmean(self.step_seconds) + self.evaluation_seconds))

        status = f"{metric} {value:.2f}  {event['seconds']:.1f} s a step  {time_left} left"
        if event["skipped"]:
            status += f"  skipped: {event['skipped']}"
        if event["failures"]:
            status += f"  {sum(event['failures'].values())} failed"
        if event.get("crashes"):
            status += f"  {sum(event['crashes'].values())} crashed"
        status += describe_hints_and_taste(event)
        self._draw_step(event, status, metric, episodes)

    def _draw_evaluation(self, event: Event) -> None:
        self._redraw(_bar("Evaluating", event["done"], event["total"], ""))

    def _draw_step(self, event: Event, status: str, metric: str, episodes: Sequence[Episode]) -> None:
        if not self.console.is_terminal:
            self._print(f"Step {event['step']}/{self.planned_steps}  {status}")
            return
        self._redraw(
            _bar("Step", event["step"], self.planned_steps, status),
            Text(f"{metric.capitalize()} {_sparkline(self.curve[-60:])}"),
            _episode_panel(next(episode for episode in episodes if episode.status == "ok")),
        )

    def _print(self, line: str) -> None:
        self.console.print(printable(line))

    def _redraw(self, *parts: Table | Text | Panel) -> None:
        if self.console.is_terminal:
            self.live.start()
            self.live.update(Group(*parts), refresh=True)


class NotebookDisplay(Display):
    """Shows a bar and the curves so far in one output of the cell, which it updates. Other events get a line."""

    stopping = "Saving, then stopping. To stop at once, restart the kernel."
    saved = "Saved. Run the cell again to resume."

    def __init__(self, training: bool) -> None:
        from IPython.display import display

        super().__init__(training)
        # This is made on the cell's own thread. An update from the run's thread then finds the right cell.
        self._output: Any = display({"text/plain": ""}, raw=True, display_id=True)
        self._steps: list[Event] = []
        self._drawn_at = 0.0

    def __exit__(self, *_: object) -> None:
        self._output.update({"text/plain": ""}, raw=True)  # the report takes its place

    def _print(self, line: str) -> None:
        print(printable(line), flush=True)

    def _draw_evaluation(self, event: Event) -> None:
        self._draw("Evaluating", event["done"], event["total"], "")

    def _draw_step(self, event: Event, status: str, metric: str, episodes: Sequence[Episode]) -> None:
        self._steps.append(event)
        is_first = len(self._steps) == 1
        if is_first or time.monotonic() - self._drawn_at >= REDRAW_SECONDS:
            self._draw("Step", event["step"], self.planned_steps, status)

    def _draw(self, label: str, done: int, total: int, status: str) -> None:
        self._drawn_at = time.monotonic()
        page = progress_html(label, done, total, status, curves(self._steps, ()))
        self._output.update({"text/html": page, "text/plain": f"{label} {done}/{total}  {status}"}, raw=True)


def _bar(label: str, done: int, total: int, status: str) -> Table:
    row = Table.grid(padding=(0, 1))
    row.add_row(Text(f"{label} {done}/{total}"), ProgressBar(total, done, width=20), Text(status))
    return row


def _sparkline(values: list[float]) -> str:
    low, high = min(0.0, *values), max(1.0, *values)
    return "".join(BARS[round((value - low) / (high - low) * (len(BARS) - 1))] for value in values)


def _episode_panel(episode: Episode) -> Panel:
    def short(text: str) -> str:
        return printable(text.strip().replace("\n", " ⏎ ")[:240])

    lines = [Text(short(episode.prompt), overflow="fold", no_wrap=False)]
    lines += [
        Text(f"> {short(turn.text)}", style="cyan", overflow="fold", no_wrap=False) for turn in episode.turns[-3:]
    ]
    reward = "" if episode.reward is None else f": reward {episode.reward:g}"
    return Panel(Group(*lines), title=Text(short(episode.task_id) + reward), title_align="left")
