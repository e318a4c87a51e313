"""`train` and `evaluate`: check all that can be checked, claim the folder, and only then load a model."""

import asyncio
import ctypes
import gc
import os
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from atoll.config.identity import refuse_changes
from atoll.config.load import load
from atoll.config.plan import Plan
from atoll.core.errors import RunError, UserError
from atoll.core.records import Check, Episode, Event
from atoll.report.findings.alerts import Alerts
from atoll.report.trackers import Trackers
from atoll.report.verdict import Report, report_on
from atoll.run.critics import check_pretrained
from atoll.store.download import leases
from atoll.store.folder import RunFolder, refuse_differences
from atoll.store.places import claim, evaluation_place, open_checkpoint

if TYPE_CHECKING:
    from atoll.run.launch import Launch
    from atoll.run.run import Watcher

PathLike = str | os.PathLike[str]


@leases.for_run()
def train(recipe: PathLike, overrides: Mapping[str, Any] | None = None, *, watcher: "Watcher | None" = None) -> Report:
    """Train as `atoll train` does, resuming if the run folder has a checkpoint.

    `recipe` is a TOML file or a packaged name, and `overrides` has dotted keys, such as `{"algorithm.lr": 1e-5}`.
    `watcher` is called with each event and its episodes. Raises `UserError`, `RunError`, or, once the run is saved,
    `KeyboardInterrupt`.
    """
    plan = Plan.make(load(recipe, overrides), ("train", "eval"))
    with claim(plan.recipe.out, plan.recipe.checkpoint.keep, _teller(watcher)) as folder:
        refuse_changes(folder, plan.identity(), plan.made_for)
        resume, damaged = folder.resume_point(plan.recipe.steps)
        if not resume:
            check_pretrained(plan)
        checks = _passed(plan) + [
            Check("checkpoint", False, f"{path.name} is damaged, so not used") for path in damaged
        ]
        with _tracked(plan, folder, watcher and Alerts(folder.log.live, watcher)) as watchers:
            launch_and_wait(plan, folder, checks, watchers, lambda launch: launch.train(resume))
        return report_on(folder)


@leases.for_run()
def evaluate(
    recipe: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    checkpoint: PathLike | None = None,
    watcher: "Watcher | None" = None,
) -> Report:
    """Evaluate the recipe's model, as `atoll eval` does, or `checkpoint`: a run's latest, or one of its folders."""
    plan = Plan.make(load(recipe, overrides), ("eval",))
    saved = baseline = precision = None
    if checkpoint is not None:
        source, saved = open_checkpoint(checkpoint)
        precision = source.precision
        made_for = (source.last("start") or {})["made_for"]
        refuse_differences(source.name, made_for, {key: plan.made_for[key] for key in ("base_model", "adapter")})
        if event := source.evaluation(0, plan.evaluation):
            theirs = ("type", "time", "prev", "file", "sha256", "images")
            baseline = {key: event[key] for key in event if key not in theirs} | {"seconds": 0.0, "resumed": 0}
    with claim(
        evaluation_place(plan.recipe.out, plan.evaluation), plan.recipe.checkpoint.keep, _teller(watcher)
    ) as folder:
        with _tracked(plan, folder, watcher) as watchers:
            launch_and_wait(
                plan, folder, _passed(plan), watchers, lambda launch: launch.evaluate(saved, baseline, precision)
            )
        return report_on(folder)


@contextmanager
def _tracked(plan: Plan, folder: RunFolder, watcher: "Watcher | None") -> Iterator["Watcher | None"]:
    if not plan.recipe.track:
        yield watcher
        return
    trackers = Trackers(plan.recipe.track, plan.recipe.stored(), folder, _teller(watcher, "tracker"))

    def both(event: Event, episodes: Sequence[Episode]) -> None:
        trackers(event, episodes)
        if watcher:
            watcher(event, episodes)

    with closing(trackers):
        yield both


def _teller(watcher: "Watcher | None", kind: str = "storage") -> Callable[[str], None]:
    return lambda message: watcher({"type": kind, "message": message}, ()) if watcher else None


def _passed(plan: Plan) -> list[Check]:
    checks = plan.checks()
    if failed := [check for check in checks if not check.ok]:
        raise UserError("; ".join(f"{check.name}: {check.detail}" for check in failed))
    return checks


def launch_and_wait(
    plan: Plan,
    folder: RunFolder,
    checks: list[Check],
    watcher: "Watcher | None",
    work: Callable[["Launch"], Coroutine[Any, Any, None]],
) -> None:
    """Run on a thread of its own: the caller may have an event loop already, and Ctrl-C must not cut an update."""
    watcher = watcher or (lambda *_: None)
    watcher({"type": "loading", "model": plan.recipe.model.name}, ())
    from atoll.run.launch import Launch
    from atoll.run.run import Interrupted

    runner, ended = asyncio.Runner(loop_factory=asyncio.new_event_loop), Future[None]()
    launch, loop = Launch(plan, folder, checks, watcher, asyncio.Event()), runner.get_loop()

    def main() -> None:
        try:
            with runner:
                runner.run(work(launch))
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=main, name="atoll-run", daemon=True).start()
    try:
        while not ended.done():
            wait([ended], timeout=0.5)
            if folder.must_stop:
                with suppress(RuntimeError):  # the loop has just closed
                    loop.call_soon_threadsafe(launch.stop.set)
    except KeyboardInterrupt:
        if not loop.is_closed():
            loop.call_soon_threadsafe(launch.stop.set)
            launch.watcher({"type": "stopping"}, ())
    try:
        ended.result()
    except Interrupted:
        raise KeyboardInterrupt from None
    except OSError as error:
        raise RunError(f"{error}. Once that is mended, the same command resumes from the last checkpoint") from error
    if sum(file.stat().st_size for file in plan.model.glob("*.safetensors")) > 2**26:  # or it is not worth the time
        _give_memory_back()


def _give_memory_back() -> None:
    """The parts refer to one another, and glibc keeps what a thread has freed: the next run has other threads."""
    gc.collect()
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
