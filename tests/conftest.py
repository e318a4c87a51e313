import functools
import os

import pytest
from hypothesis import settings

from atoll.model import fla
from tests.support.models import tiny_model

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
fla.hide_unless_cuda("cpu")  # tests run transformers' own hybrids on the CPU, even where the `gpu` extra is installed

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.register_profile("deep", settings.get_profile("seeded"), max_examples=2000)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no worker starts a long one as the others finish."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models(arch)` is the folder of a tiny model, made once."""
    return functools.cache(lambda arch="llama": tiny_model(tmp_path_factory.mktemp(arch), arch))


@pytest.fixture(scope="session")
def seers(tmp_path_factory):
    """`seers(arch)` is the folder of a tiny model that sees, made once."""
    from tests.support.seeing import tiny_seer

    return functools.cache(lambda arch="idefics3": tiny_seer(tmp_path_factory.mktemp(arch), arch))


@pytest.fixture
def project(tmp_path, models):
    from tests.support.runs import Project

    return Project(tmp_path, models())
