"""Task generation: the policy writes tasks (`kind = "taskgen"`), and attempts them (`kind = "generated"`).

Tasks are about a workspace, which is a database or a folder (`workspace.py`). The policy explores it, and proposes a
task with a verifier (`proposer.py`). If the proposal passes the gate (`gate.py`), the same policy attempts it several
times (`solver.py`), and the scores of those attempts give the proposal's reward.
"""

from atoll.envs.taskgen.settings import GeneratedSettings, TaskgenSettings

__all__ = ["GeneratedSettings", "TaskgenSettings"]
