"""`train` and `evaluate`: check all that can be checked, claim the folder, and only then load a model."""

import asyncio
import ctypes
import gc
import os
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from atoll.config.hosted import HostedPlan
from atoll.config.identity import refuse_changes
from atoll.config.lineage import Parent
from atoll.config.load import RecipeSource, load
from atoll.config.plan import Plan
from atoll.config.recipe import Recipe
from atoll.config.splits import with_hold_out_of
from atoll.core.errors import Interrupted, RunError, UserError
from atoll.core.records import Check, Episode, Event
from atoll.model.allocator import share_one_heap
from atoll.placement.sampler_choice import choose_sampler
from atoll.report.display import Display, NotebookDisplay
from atoll.report.findings.alerts import Alerts
from atoll.report.notebook import in_notebook
from atoll.report.trackers import Trackers
from atoll.report.verdict import Report, report_on
from atoll.run.critics import check_pretrained
from atoll.run.hosted import HostedEvaluation
from atoll.store.download import leases
from atoll.store.folder import RunFolder, refuse_differences
from atoll.store.names import RunWeights, open_weights
from atoll.store.places import claim, evaluation_place

if TYPE_CHECKING:
    from atoll.run.launch import Launch
    from atoll.run.run import Watcher

PathLike = str | os.PathLike[str]
SMALL_MODEL_BYTES = 2**26  # after a model this small, freeing memory is not worth the time


@leases.for_run()
def train(
    recipe: RecipeSource, overrides: Mapping[str, Any] | None = None, *, watcher: "Watcher | None" = None
) -> Report:
    """Train as `atoll train` does, resuming if the run folder has a checkpoint.

    `recipe` is a dict, a TOML file or a packaged name. `overrides` has dotted keys, such as `{"algorithm.lr": 1e-5}`.
    In both, tasks may be rows, and graders, agents and environments may be objects.
    `watcher` is called with each event and its episodes, in place of showing progress.
    Raises `UserError`, `RunError`, or, once the run is saved, `KeyboardInterrupt`.
    """
    loaded = load(recipe, overrides)
    with _running(loaded, watcher, training=True) as watcher:
        return _train(Plan.make(loaded, ("train", "eval")), watcher)


def _train(plan: Plan, watcher: "Watcher") -> Report:
    with claim(plan.recipe.out, plan.recipe.checkpoint.keep, _notifier(watcher)) as folder:
        refuse_changes(folder, plan.identity(), plan.made_for)
        plan = choose_sampler(plan, _earlier_sampler(folder))
        resume, damaged = folder.resume_point(plan.recipe.steps)
        if not resume:
            check_pretrained(plan)
        checks = _require(plan.checks())
        if not resume:
            checks += _require(plan.judge_trials())
        checks += [Check("checkpoint", False, f"{path.name} is damaged, so not used") for path in damaged]
        with_alerts = Alerts(folder.log.live, watcher)
        with _with_trackers(plan, folder, with_alerts) as watchers:
            launch_and_wait(plan, folder, checks, watchers, lambda launch: launch.train(resume))
        return report_on(folder)


@leases.for_run()
def evaluate(
    recipe: RecipeSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    checkpoint: PathLike | None = None,
    watcher: "Watcher | None" = None,
) -> Report:
    """Evaluate the recipe's model on the held-out tasks, as `atoll eval` does.

    `checkpoint` is a run, whose latest checkpoint is then evaluated too, or one of a run's checkpoint folders.
    """
    loaded = load(recipe, overrides)
    with _running(loaded, watcher, training=False) as watcher:
        if loaded.hosted and checkpoint is not None:
            raise UserError("--checkpoint has no effect with [hosted], whose model is evaluated in its place")
        if loaded.hosted:
            return _evaluate_hosted(HostedPlan.of(loaded), watcher)
        weights = None if checkpoint is None else open_weights(checkpoint)
        if weights:
            loaded = _with_frozen_share_of(with_hold_out_of(loaded, weights.run), weights)
        return _evaluate(Plan.make(loaded, ("eval",)), weights, watcher)


def _with_frozen_share_of(recipe: Recipe, weights: RunWeights) -> Recipe:
    """A checkpoint has only the weights that its run trained, so the model must be frozen as it was there."""
    model = recipe.model.model_copy(update={"frozen_share": weights.frozen_share})
    return recipe.model_copy(update={"model": model})


def _evaluate(plan: Plan, weights: RunWeights | None, watcher: "Watcher") -> Report:
    plan = choose_sampler(plan)
    saved = baseline = precision = None
    if weights:
        source, saved = weights.run, weights.checkpoint
        plan = replace(plan, parent=Parent.of(weights, saved.step))
        precision = source.precision
        made_for = (source.last("start") or {})["made_for"]
        refuse_differences(source.name, made_for, {key: plan.made_for[key] for key in ("base_model", "adapter")})
        baseline = _stored_baseline(source, plan)
    out = evaluation_place(plan.recipe.out, plan.evaluation_hash)
    with claim(out, plan.recipe.checkpoint.keep, _notifier(watcher)) as folder:
        with _with_trackers(plan, folder, watcher) as watchers:
            checks = _require(plan.checks())
            launch_and_wait(plan, folder, checks, watchers, lambda launch: launch.evaluate(saved, baseline, precision))
        return report_on(folder)


@contextmanager
def _running(recipe: Recipe, watcher: "Watcher | None", training: bool) -> Iterator["Watcher"]:
    """Yield the watcher, or else one that shows progress. Afterwards, note what the run did to the recipe's objects."""
    share_one_heap()
    try:
        if watcher is not None:
            yield watcher
        else:
            with NotebookDisplay(training) if in_notebook() else Display(training) as display:
                yield display
    finally:
        recipe.objects.note_state()


def _evaluate_hosted(plan: HostedPlan, watcher: "Watcher") -> Report:
    checks = _require(plan.checks())
    out = evaluation_place(plan.recipe.out, plan.evaluation_hash)
    with claim(out, plan.recipe.checkpoint.keep, _notifier(watcher)) as folder:
        with _with_trackers(plan, folder, watcher) as watchers:
            evaluation = HostedEvaluation(plan, folder, checks, watchers or watcher)
            _run_and_wait(evaluation.run, evaluation.stop, folder, evaluation.watcher)
        return report_on(folder)


def _earlier_sampler(folder: RunFolder) -> str | None:
    """Return the kind of sampler with which the folder's run has trained, if it has."""
    start = folder.last("start")
    return start["identity"].get("sampler", {}).get("kind") if start and folder.has_trained else None


def _stored_baseline(run: RunFolder, plan: Plan) -> dict[str, Any] | None:
    """Return the results of the run's evaluation of its base model, if that had the same settings as the plan's."""
    event = run.evaluation(0, plan.evaluation_hash)
    if not event:
        return None
    only_for_that_folder = ("type", "time", "prev", "file", "sha256", "images")
    results = {key: value for key, value in event.items() if key not in only_for_that_folder}
    return results | {"seconds": 0.0, "resumed": 0}


@contextmanager
def _with_trackers(plan: Plan, folder: RunFolder, watcher: "Watcher | None") -> Iterator["Watcher | None"]:
    """Yield a watcher that also sends each event to the recipe's trackers, such as TensorBoard."""
    if not plan.recipe.track:
        yield watcher
        return
    trackers = Trackers(plan.recipe.track, plan.recipe.stored(), folder, _notifier(watcher, "tracker"))

    def both(event: Event, episodes: Sequence[Episode]) -> None:
        trackers(event, episodes)
        if watcher:
            watcher(event, episodes)

    with closing(trackers):
        yield both


def _notifier(watcher: "Watcher | None", kind: str = "storage") -> Callable[[str], None]:
    """Return a function that passes a message to the watcher, as an event of this kind."""

    def notify(message: str) -> None:
        if watcher:
            watcher({"type": kind, "message": message}, ())

    return notify


def _require(checks: list[Check]) -> list[Check]:
    """Return the checks. Raises `UserError` if any has failed."""
    failed = [check for check in checks if not check.ok]
    if failed:
        raise UserError("; ".join(f"{check.name}: {check.detail}" for check in failed))
    return checks


def launch_and_wait(
    plan: Plan,
    folder: RunFolder,
    checks: list[Check],
    watcher: "Watcher | None",
    work: Callable[["Launch"], Coroutine[Any, Any, None]],
) -> None:
    """Launch the run's parts for `work`, and wait for it."""
    watcher = watcher or (lambda *_: None)
    watcher({"type": "loading", "model": plan.recipe.model.name}, ())
    # This imports torch, which takes seconds, so it comes after every check.
    from atoll.run.launch import Launch

    launch = Launch(plan, folder, checks, watcher, stop=asyncio.Event())
    _run_and_wait(lambda: work(launch), launch.stop, folder, watcher)
    if sum(file.stat().st_size for file in plan.model.glob("*.safetensors")) > SMALL_MODEL_BYTES:
        _free_memory()


def _run_and_wait(
    work: Callable[[], Coroutine[Any, Any, None]], stop: asyncio.Event, folder: RunFolder, watcher: "Watcher"
) -> None:
    """Run `work` on a thread of its own, and wait for it. Ctrl-C sets `stop`, and the wait goes on.

    It has its own thread because the caller may have an event loop already, and Ctrl-C must not cut an update short.
    """
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    ended = Future[bool]()  # its result is False if the run was interrupted

    def main() -> None:
        try:
            with runner:
                runner.run(work())
            ended.set_result(True)
        except Interrupted:
            ended.set_result(False)  # a notebook keeps the last traceback, and this one would keep the models alive
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=main, name="atoll-run", daemon=True).start()
    try:
        while not ended.done():
            wait([ended], timeout=0.5)
            if folder.must_stop:
                with suppress(RuntimeError):  # the loop has just closed
                    loop.call_soon_threadsafe(stop.set)
    except KeyboardInterrupt:
        if not loop.is_closed():
            loop.call_soon_threadsafe(stop.set)
            watcher({"type": "stopping"}, ())
    # A kernel lives on after a second interrupt, so the run would go on writing to a folder that it no longer holds.
    while in_notebook() and not ended.done():
        with suppress(KeyboardInterrupt):
            wait([ended], timeout=0.5)
    try:
        finished = ended.result()
    except OSError as error:
        raise RunError(f"{error}. Once that is mended, the same command resumes from the last checkpoint") from error
    if not finished:
        if in_notebook():
            _free_memory()
        raise KeyboardInterrupt


def _free_memory() -> None:
    """Return a finished run's memory to the system, so that the next run in this process can have it.

    The parts refer to one another, so only a collection frees them. And glibc keeps freed memory until it is trimmed.
    """
    gc.collect()
    with suppress(AttributeError, OSError, TypeError):  # not glibc
        ctypes.CDLL(None).malloc_trim(0)
