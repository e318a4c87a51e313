"""Findings about hints that were missing or did not help, and about a taste judge that did not answer."""

from collections.abc import Iterator

from atoll.report.findings.history import Finding, History, total
from atoll.report.findings.rewards import MIN_GROUPS


def no_hint(run: History) -> Iterator[Finding]:
    """Report each environment in which too many groups needed a hint and got none."""
    any_env_has_hints = any(step["hints"]["hinted"] for step in run.steps if "hints" in step)
    for env, steps in run.by_env(run.steps).items():
        groups = total(steps, "groups")
        if run.in_progress and groups < MIN_GROUPS:
            continue
        hints = [step["hints"] for step in steps if "hints" in step]
        missing, hinted = total(hints, "missing"), total(hints, "hinted")
        # If only other environments have hints, this one is meant to do without, unless most of its groups need one.
        meant_to_do_without = any_env_has_hints and not hinted
        tolerated = groups / 2 if meant_to_do_without else min(hinted, groups / 2)
        if missing > tolerated:
            cause = next(metrics["cause"] for metrics in reversed(hints) if metrics["missing"])
            of_env = f" of {env}" if env else ""
            message = f"{missing} of {groups} groups{of_env} needed a hint and got none ({cause}). Check hints.sources."
            yield Finding("no_hint", message, "hints.sources", about=env)


def not_rescued(run: History) -> Iterator[Finding]:
    """Report that no hint ever raised a group's best reward."""
    hints = [step["hints"] for step in run.steps if "hints" in step]
    hinted = total(hints, "hinted")
    min_groups = MIN_GROUPS if run.in_progress else 1
    if hinted >= min_groups and not total(hints, "rescued"):
        evidence = f"None of {hinted} hinted groups was rescued"
        if failed := total(hints, "failed"):
            evidence += f", and {failed} hinted rollouts failed"
        message = f"{evidence}. Give hints that say more, or raise hints.rollouts."
        yield Finding("not_rescued", message, "hints.rollouts")


def judge_failed(run: History) -> Iterator[Finding]:
    taste = [step["taste"] for step in run.steps if "taste" in step]
    if failed := total(taste, "fallbacks"):
        cause = next(metrics["cause"] for metrics in reversed(taste) if metrics["fallbacks"])
        message = (
            f"The judge failed in {failed} of {failed + total(taste, 'groups')} groups, "
            f"which kept the verifier's reward ({cause}). Fix taste.models, or add another model to it."
        )
        yield Finding("judge_failed", message, "taste.models")
