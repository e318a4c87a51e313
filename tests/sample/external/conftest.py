"""ATOLL_TEST_VLLM or ATOLL_TEST_SGLANG, the command of a real server, puts it under the tests that take `command`."""

import os
import shlex
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.support.engines import Engines, trainer_init
from tests.support.models import tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """With heads as wide as the real engines' kernels need."""
    return tiny_model(tmp_path_factory.mktemp("served"), hidden_size=128, head_dim=32)


@pytest.fixture
def engines(model, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if not os.environ.get("ATOLL_TEST_VLLM"):
        module = SimpleNamespace(trainer_init=trainer_init, __spec__=None)
        monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer.nccl_common", module)
    with mock.patch.dict(os.environ):  # a run sets variables for NCCL
        yield (engines := Engines(model))
    engines.close()


@pytest.fixture(params=["vllm", "sglang"])
def kind(request):
    return request.param


@pytest.fixture
def command(kind, engines):
    return shlex.split(os.environ.get(f"ATOLL_TEST_{kind.upper()}", "")) or engines.command(kind)


@pytest.fixture
def by_url(engines, monkeypatch):
    """Starts a stand-in as the manual says to, but for the flags and variables in `without`."""

    def start(kind, *more, without=(), **variables):
        flags = ["--enable-scale-out", "--logprobs-mode=processed_logprobs", "--generation-config=vllm"]
        flags += ['--weight-transfer-config={"backend": "nccl"}']
        flags += ['--structured-outputs-config={"backend": "guidance"}']
        flags = flags if kind == "vllm" else ["--grammar-backend=llguidance"]
        variables |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        for name in ("VLLM_API_KEY", "SGLANG_ADMIN_API_KEY"):
            monkeypatch.setenv(name, variables.setdefault(name, "sesame"))
        words = [word for word in [*flags, *more] if word.split("=")[0] not in without]
        return engines.make(kind, words, {name: value for name, value in variables.items() if name not in without})

    return start


@pytest.fixture
def project(tmp_path, model):
    from tests.support.runs import Project

    project = Project(tmp_path, model)
    project.values["sampling"] |= {"context": 256, "temperature": 0.7}
    project.values["algorithm"]["lr"] = 3e-3
    project.tasks([{}] * 20)
    return project
