"""Format reports, checks and proofs as plain text for a terminal."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from atoll.core.printable import printable, step_count

if TYPE_CHECKING:
    from atoll.core.records import Check
    from atoll.report.gate import Proof
    from atoll.report.verdict import Report


def describe_report(report: "Report", breakdowns: bool = False, unsolved: bool = False) -> str:
    """`breakdowns` and `unsolved` ask for those tables in full, in place of a line for each."""
    from atoll.cli.report_details import breakdown_lines, change_lines, never_solved_lines
    from atoll.report.usage import describe_usage

    lines = []
    # A plain evaluation, with no training, has no verdict to give.
    was_evaluated = report.before is not None or report.after is not None or report.held_out
    if report.steps or not was_evaluated:
        lines.append(f"Verdict: {report.verdict.replace('_', ' ')}, after {step_count(report.steps)}")
    lines += _success_lines(report)
    lines += _gain_lines(report)
    lines += _task_lines(report)
    lines += _held_out_row_lines(report)
    lines += _best_lines(report)
    if report.train_reward_first is not None:
        first, last = report.train_reward_first, report.train_reward_last
        lines.append(f"Training reward: {first:.3f} at first, {last:.3f} at last")
    lines += _grader_lines(report)
    if served := report.served:
        lines.append(f"Served: {served['checkpoint']}, acknowledged by the sampler as {served['hash']}")
        lines.append(f"Changed: {served['changed']} of its {served['tensors']} trained tensors differ from the base")
    elif parent := report.parent:
        lines.append(f"{'Started' if report.steps else 'Weights'} from: {parent['run']}, at step {parent['step']}")
    lines += describe_usage(report.judge, report.hosted)
    lines += breakdown_lines(report, breakdowns)
    lines += never_solved_lines(report, unsolved)
    lines += change_lines(report)
    lines += [f"! {finding.message}" for finding in report.findings]
    lines.append(f"Model: {report.model}" if report.model else f"Run folder: {report.out}")
    return printable("\n".join(lines))


def _when(report: "Report", evaluation: str) -> str:
    """Return " before" or " after", or nothing if there was no training to come before or after."""
    return f" {evaluation}" if report.steps else ""


def _is_on_training_tasks(report: "Report") -> bool:
    return bool(report.hosted and report.hosted["split"] == "train")


def _success_lines(report: "Report") -> Iterator[str]:
    success = {"before": report.before, "after": report.after}
    if values := [f"{value:.3f}{_when(report, name)}" for name, value in success.items() if value is not None]:
        label = "Training tasks'" if _is_on_training_tasks(report) else "Held-out"
        yield f"{label} success (pass@1, {report.tasks} tasks): {', '.join(values)}"
    if (report.judge or report.graders) and report.reward_before is not None and report.after is None:
        yield f"Mean reward: {report.reward_before:.3f}"
    for name, curve in report.pass_at_k.items():
        if len(curve) > 1:
            values = [f"{value:.3f}" for value in curve[:8]]
            yield f"pass@1 to pass@{len(values)}{_when(report, name)}: {', '.join(values)}"


def _gain_lines(report: "Report") -> Iterator[str]:
    if report.gain is not None and report.gain_ci95:
        yield f"Gain: {report.gain:+.3f} (95% interval {describe_interval(report.gain_ci95)})"
    if report.reward_gain is not None and report.reward_gain_ci95:
        yield f"Held-out reward: {report.reward_before:.3f} before, {report.reward_after:.3f} after"
        interval = describe_interval(report.reward_gain_ci95)
        yield f"Gain in reward, on which the verdict rests: {report.reward_gain:+.3f} (95% interval {interval})"


def describe_interval(bounds: tuple[float, float]) -> str:
    low, high = bounds
    return f"{low:+.3f} to {high:+.3f}"


def _task_lines(report: "Report") -> Iterator[str]:
    for name, failed in report.failed.items():
        if failed:
            classes = ", ".join(f"{count} {kind}" for kind, count in failed.items())
            yield f"Failed rollouts{_when(report, name)}, counted as unsolved: {classes}"
    if report.gained or report.lost:
        yield f"Tasks gained: {_count_with_examples(report.gained)}"
        yield f"Tasks lost: {_count_with_examples(report.lost)}"
    if len(report.envs) > 1:
        width = max(len(name) for name in report.envs)
        for name, figures in report.envs.items():
            yield f"  {name:{width}}  {_describe_environment(figures)}"


def _count_with_examples(task_ids: list[str]) -> str:
    if not task_ids:
        return "0"
    examples = [task_id[:40] for task_id in task_ids[:3]]
    if len(task_ids) > 3:
        examples.append("…")
    return f"{len(task_ids)} ({', '.join(examples)})"


def _describe_environment(figures: dict[str, Any]) -> str:
    curves = figures["pass_at_k"].values()
    largest_k = max(len(curve) for curve in curves)
    parts = [f"{figures['tasks']} tasks"]
    for k in sorted({1, largest_k}):
        parts.append(f"pass@{k} " + " to ".join(f"{curve[k - 1]:.3f}" for curve in curves))
    if figures["gain_ci95"]:
        parts.append(f"gain {figures['gain']:+.3f} ({describe_interval(figures['gain_ci95'])})")
    if any(figures["failed"].values()):
        parts.append(" to ".join(str(sum(counts.values())) for counts in figures["failed"].values()) + " failed")
    return ", ".join(parts)


def _grader_lines(report: "Report") -> Iterator[str]:
    evaluated = "on training tasks" if _is_on_training_tasks(report) else "held out"
    for name, scores in report.graders.items():
        held_out = [f"{scores[when]:.3f}{_when(report, when)}" for when in ("before", "after") if when in scores]
        training = [f"{scores[when]:.3f} at {when}" for when in ("first", "last") if when in scores]
        parts = {evaluated: held_out, "in training": training}
        described = [f"{where} {', '.join(values)}" for where, values in parts.items() if values]
        yield f"Grader {name}: {'; '.join(described)}"


def _held_out_row_lines(report: "Report") -> Iterator[str]:
    for measure in next(iter(report.held_out.values()), ()):
        values = ", ".join(f"{measures[measure]:.3f} {name}" for name, measures in report.held_out.items())
        yield f"Held-out rows, {measure.replace('_', ' ').replace('kl ', 'KL ')}: {values}"


def _best_lines(report: "Report") -> Iterator[str]:
    best = report.best
    if not best:
        return
    if best["step"] == report.steps:
        yield f"Best checkpoint: the last, at step {best['step']}"
        return
    yield f"Best checkpoint: step {best['step']}, kept as {report.out.rstrip('/')}/checkpoints/best"
    if best["tasks"]:
        measure, key = ("reward", "reward_gain") if best["reward_gain_ci95"] else ("success", "gain")
        gain = f"{best[key]:+.3f} (95% interval {describe_interval(best[f'{key}_ci95'])})"
        yield f"Its gain in {measure}, on the {best['tasks']} held-out tasks that did not choose it: {gain}"


def describe_checks(checks: "list[Check]") -> str:
    width = max(len(check.name) for check in checks) + 2
    lines = [f"{'ok' if check.ok else 'FAIL':6}{check.name:{width}}{check.detail}" for check in checks]
    return printable("\n".join(lines))


def describe_proof(proof: "Proof") -> str:
    lines = [f"{'Not proven' if proof.failures else 'Proven'}, from {proof.source}"]
    answers = {
        "The policy changed": proof.changed,
        "The samplers served it": proof.served,
        "The islands agree": proof.agreed,
    }
    for question, answer in answers.items():
        if answer is not None:
            lines.append(f"{question}: {'yes' if answer else 'no'}")
        elif proof.source == "adapter files":
            lines.append(f"{question}: not shown")
    lines += [f"Last weights of {name}: {digest}" for name, digest in proof.hashes.items()]
    lines += [f"! {failure.kind}: {failure.message}" for failure in proof.failures]
    return printable("\n".join(lines))
