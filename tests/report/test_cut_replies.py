"""When replies that are cut short are a finding, in a run that trains against them."""

import pytest

from atoll.report.findings.episodes import limits
from atoll.report.findings.history import History


def history(cut_by_step, rewarded, in_progress, **algorithm):
    """Each step has 100 episodes. None of those that are cut short earns a reward."""
    step = {"type": "step", "episodes": 100, "reward": 0.1, "success": 0.1, "rewarded": rewarded}
    steps = [step | {"step": number, "limits": {"reply": cut}} for number, cut in enumerate(cut_by_step, 1)]
    return History([{"type": "start", "identity": {"algorithm": algorithm}}, *steps], in_progress)


@pytest.mark.parametrize(
    ("cut_by_step", "rewarded", "in_progress", "caps", "is_reported"),
    [
        ([80], 10, True, None, True),
        ([80], 10, True, True, False),
        ([80], 0, True, True, True),
        ([80] * 10, 10, True, True, True),
        ([80], 10, False, True, True),
        ([80] * 7 + [10] * 3, 10, False, True, False),
        ([80] * 7 + [10] * 3, 10, False, None, True),
    ],
)
def test_a_policy_gets_time_to_learn_to_stop(cut_by_step, rewarded, in_progress, caps, is_reported):
    run = history(cut_by_step, rewarded, in_progress, cap_truncated=caps)
    settings = [finding.setting for finding in limits(run, "training", run.steps)]
    assert settings == ["sampling.max_tokens"] * is_reported
