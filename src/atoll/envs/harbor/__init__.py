"""Tasks in Harbor's format, which Terminal-Bench 2 uses: a container to work in, and a verifier that grades it.

- Reading tasks: `settings.py`, `sets.py`, `task.py`, `config.py` and `canary.py`.
- Running an episode: `session.py`, with `trial.py` for its sandbox and `tools.py` for MCP servers.
- Grading: `grading.py` goes through the steps, `verifier.py` runs the tests, and `reward.py` reads what they wrote.
- Protecting the tests from the agent: `guard.py`, which relies on `image.py`, `suite.py` and `reference.py`.
- Checks for the user: `doctor.py`, and `check.py` with `cheats.py`.
"""

from atoll.envs.harbor.settings import HarborSettings

__all__ = ["HarborSettings"]
