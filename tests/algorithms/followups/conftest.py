from pathlib import Path

import pytest


@pytest.fixture
def project(project):
    project.values["envs"][0]["kind"] = f"{Path(__file__).with_name('rescued.py')}:Environment"
    project.tasks([{"hint": "so"}] * 8)
    return project
