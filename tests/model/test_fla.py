import functools
import json
import os
import subprocess
import sys

import pytest
import torch

from atoll.cli.doctor.checks import examine
from atoll.config.load import load
from atoll.model import fla
from atoll.sample.hybrid import can_decode
from tests.support.models import tiny_model
from tests.support.tensors import network


@pytest.fixture
def fake_fla(tmp_path):
    """A folder with a package that has flash-linear-attention's layout, and whose kernel fails as it does on a CPU."""
    package = tmp_path / "site/fla/ops/gated_delta_rule"
    package.mkdir(parents=True)
    (package.parents[1] / "__init__.py").touch()
    (package / "__init__.py").write_text("def chunk_gated_delta_rule(*arguments):\n    raise RuntimeError('no GPU')")
    return tmp_path / "site"


def test_only_a_hybrid_on_cuda_without_the_kernels_is_told_to_install_them(tmp_path, fake_fla, monkeypatch):
    def told(layer_type, device):
        (tmp_path / "config.json").write_text(json.dumps({"layer_types": [layer_type]}))
        return [check.detail for check in fla.checks(tmp_path, device)]

    monkeypatch.setitem(sys.modules, "fla", None)
    assert told("linear_attention", "cuda")[0].endswith("pip install '.[gpu]'")
    assert not told("linear_attention", "cpu") and not told("full_attention", "cuda")
    monkeypatch.delitem(sys.modules, "fla")
    monkeypatch.syspath_prepend(fake_fla)
    assert not told("linear_attention", "cuda")


def test_doctor_says_so(project, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)
    recipe = load(project.path, {"model.name": tiny_model(tmp_path / "hybrid", "qwen3_5"), "model.device": "cuda"})
    assert "pip install '.[gpu]'" in {check.name: check.detail for check in examine(recipe)}["linear attention"]


def test_the_start_of_a_run_says_so(project, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)
    checks = fla.checks
    monkeypatch.setattr(fla, "checks", lambda folder, device: checks(folder, "cuda"))
    project.train(f"model.name={tiny_model(tmp_path / 'hybrid', 'qwen3_5')}", "steps=0")
    assert "pip install '.[gpu]'" in project.events("start")[0]["checks"]["linear attention"]


@pytest.mark.slow
def test_a_hybrid_runs_on_the_cpu_where_the_kernels_are_installed(tmp_path, fake_fla):
    script = """if True:
        import pathlib, sys
        from atoll.model.hardware import Hardware
        from atoll.model.network import Network
        assert Network(pathlib.Path(sys.argv[1]), Hardware("cpu", "fp32")).trains_on_trees
    """
    command = [sys.executable, "-c", script, tiny_model(tmp_path / "hybrid", "qwen3_5")]
    path = os.pathsep.join([str(fake_fla), *sys.path])
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


def test_the_trials_at_a_models_start_never_call_the_kernels(models, monkeypatch):
    """They run in fp32, for which the package would first tune its kernels for minutes."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    dtypes = []

    def recording(own_kernel):
        @functools.wraps(own_kernel)
        def kernel(query, *others, **options):
            dtypes.append(query.dtype)
            return own_kernel(query, *others, **options)

        return kernel

    for name in fla.WRAPPERS:
        monkeypatch.setattr(modeling_qwen3_5, name, recording(getattr(modeling_qwen3_5, name)))
    net = network(models("qwen3_5"))
    assert net.shares_linear_state and can_decode(net) and not dtypes
    net.model(input_ids=torch.tensor([[3, 4]]))
    assert dtypes
