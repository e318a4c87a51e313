"""Findings about updates that were skipped, were computed from the wrong probabilities, or did harm."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean, median

from atoll.report.findings.history import Finding, History, mean, tasks_are_learned

# Rounding explains a mean gap up to this between the sampler's and the learner's log-probabilities.
MAX_GAP = {"fp32": 1e-3, "bf16": 0.1}
CRITIC_STEPS = 16  # a critic is judged on this many of the latest steps


def not_finite(run: History) -> Iterator[Finding]:
    of_critic = sum(step.get("critic", {}).get("skipped") == "not finite" for step in run.steps)
    of_actor = sum(step["skipped"] == "not finite" for step in run.steps)
    if of_critic:
        setting = "algorithm.critic.lr"
        advice = f"Lower {setting} and head_lr."
    elif of_actor:
        setting = "algorithm.lr"
        advice = f"Lower {setting}, or fix algorithm.loss." if run.setting("algorithm.loss") else f"Lower {setting}."
    else:
        return
    evidence = f"{of_critic or of_actor} of {len(run.steps)} steps were skipped as their gradient was not finite."
    yield Finding("not_finite", f"{evidence} {advice}", setting)


def unchanged(run: History) -> Iterator[Finding]:
    """Explain why the sampler's weights never changed, in a run where they did not."""
    skip_reasons = Counter(step["skipped"] for step in run.steps)
    updates = skip_reasons[None]
    # While the run trains, its first updates may not have been published yet.
    unpublished = 2 * (run.setting("publish_every") or 1) if run.in_progress else 0
    evidence = f"The sampler's weights never changed in {len(run.steps)} steps"
    if run.setting("algorithm.lr") == 0:
        yield Finding("unchanged", f"{evidence}, since algorithm.lr is 0.", "algorithm.lr")
    elif updates > unpublished:
        yield Finding("unchanged", f"{evidence}: algorithm.lr is too low to move them.", "algorithm.lr")
    elif run.in_progress:
        return
    elif skip_reasons["critic warm-up"] == len(run.steps):
        setting = "algorithm.critic.warmup_steps"
        yield Finding("unchanged", f"{evidence}: the run ended within {setting}.", setting)
    else:
        yield Finding("unchanged", f"{evidence}: every step was skipped.")


def sampler_gap(run: History) -> Iterator[Finding]:
    """Report that the sampler and the learner disagree on tokens with a lag of 0, where their weights are the same."""
    precision = run.start["precision"]
    gaps = [step["gap"]["0"]["mean"] for step in run.steps if "0" in step["gap"]]
    if gaps and fmean(gaps) > MAX_GAP[precision]:
        evidence = (
            f"With equal weights, the sampler's and the learner's log-probabilities differ by {fmean(gaps):.3g}, "
            f"but rounding in {precision} explains only {MAX_GAP[precision]:g}."
        )
        if precision != "fp32":
            setting = "model.precision"
            advice = f"Try {setting} = 'fp32'."
        elif run.setting("sampler.kind") in ("vllm", "sglang"):
            setting = "sampler.args"
            advice = f"Look in {setting} for what changes the server's arithmetic, such as quantisation."
        else:
            setting = "model.attention"
            advice = f"Try {setting} = 'unfused'."
        yield Finding("sampler_gap", f"{evidence} {advice}", setting)


def stale(run: History) -> Iterator[Finding]:
    account = run.steps[-1]["account"]
    min_tasks = 5 if run.in_progress else 1
    if account["stale"] > account["drawn"] / 5 and account["stale"] >= min_tasks:
        message = (
            f"{account['stale']} of {account['drawn']} tasks went stale, and their rollouts were thrown away. "
            f"Raise max_lag from {run.setting('max_lag') or 0}."
        )
        yield Finding("stale", message, "max_lag")


def masked(run: History) -> Iterator[Finding]:
    """Report that the loss clips or masks too many tokens."""
    shares = [step["masked"] for step in run.steps if step.get("masked") is not None][-20:]
    min_steps = 3 if run.in_progress else 1
    if len(shares) >= min_steps and fmean(shares) > run.method.max_masked:
        to_lower = ["algorithm.lr"]
        if run.method.ratio_is_to_sampler and run.setting("max_lag"):
            to_lower.append("max_lag")
        to_lower += [key for key in ("algorithm.epochs", "algorithm.mini_batches") if run.setting(key) > 1]
        message = (
            f"In the last {len(shares)} updated steps, {fmean(shares):.0%} of the tokens with an advantage were "
            "masked, as the policy had moved too far from the one that sampled them. "
            f"Lower {' or '.join(to_lower)}, or widen algorithm.bounds."
        )
        yield Finding("masked", message, "algorithm.lr")


def entropy_collapse(run: History) -> Iterator[Finding]:
    """Report a policy that is sure and mostly wrong. One that is sure and right has simply learned its tasks."""
    steps = [step for step in run.steps if step.get("entropy") is not None and step["reward"] is not None]
    if len(steps) < 6:
        return
    first_steps, last_steps = steps[:3], steps[-3:]
    at_first = max(step["entropy"] for step in first_steps)
    at_last = mean(last_steps, "entropy")
    if at_last < at_first / 10 and all(step["success"] < 0.5 for step in last_steps):
        message = (
            f"Entropy collapsed from {at_first:.2f} to {at_last:.3f} nats a token by step {steps[-1]['step']}, "
            f"with success at {mean(last_steps, 'success'):.2f}: the policy has stopped exploring. "
            "Lower algorithm.lr, or raise algorithm.entropy."
        )
        yield Finding("entropy_collapse", message, "algorithm.lr")


def weak_critic(run: History) -> Iterator[Finding]:
    """Report a critic whose values explain none of the variance of the returns."""
    by_step = [step["critic"].get("explained_variance") for step in run.steps if step.get("critic")]
    after_warmup = by_step[run.setting("algorithm.critic.warmup_steps") :]
    recent = [value for value in after_warmup if value is not None][-CRITIC_STEPS:]
    if len(recent) < CRITIC_STEPS:
        return
    explained = median(recent)
    if explained < 0.02 and not tasks_are_learned(run.steps):
        # A critic that does much worse than a constant is diverging. One near zero is learning too slowly.
        change = "Lower" if explained < -0.25 else "Raise"
        message = (
            f"The critic explains nothing: its explained variance was {explained:.2f} over the last {len(recent)} "
            "steps, so advantages are as noisy as without it. "
            f"{change} algorithm.critic.lr and head_lr, or set algorithm.critic.pretrained."
        )
        yield Finding("critic", message, "algorithm.critic.lr")
