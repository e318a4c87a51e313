import shlex
import tomllib

import pytest

from atoll.cli.doctor.checks import examine
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.config.plan import Plan
from atoll.placement import sampler_choice
from atoll.placement.sampler_choice import Gpus, choose_sampler
from tests.support.engines import Engines
from tests.support.models import tiny_model
from tests.support.runs import Project


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("served"), head_dim=64)


@pytest.fixture
def project(tmp_path, model):
    project = Project(tmp_path, model)
    project.values["model"] |= {"device": "auto", "precision": "auto"}
    project.values["sampling"] |= {"context": 256}
    project.tasks([{}] * 20)
    return project


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives the machine one GPU, and returns what installs an engine in an environment of its own."""
    root = tmp_path / "engines"
    (root / "bin").mkdir(parents=True)
    (root / "pyvenv.cfg").touch()
    (root / "bin/nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", f"{root}/bin:/usr/bin:/bin")
    monkeypatch.setattr("sys.executable", str(root / "bin/python"))
    monkeypatch.setattr(sampler_choice, "find_gpus", lambda: Gpus(1, 80 * 10**9, True))

    def install(kind, version, script=""):
        record = root / f"lib/python3.12/site-packages/{kind}-{version}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {kind}\nVersion: {version}\n")
        (root / "bin" / kind).write_text(f"#!/bin/sh\n{script}\n")
        (root / "bin" / kind).chmod(0o755)

    return install


def chosen(project, *words):
    plan = choose_sampler(Plan.make(load(project.path, parse_overrides(words)), ("train",)))
    return plan.recipe.sampler.kind, plan.sampler_note


def test_the_first_engine_that_is_new_enough_is_taken(project, install):
    assert chosen(project) == ("embedded", "embedded, since neither vLLM nor SGLang is installed")
    install("vllm", "0.9.2")
    assert chosen(project) == ("embedded", "embedded, since vLLM 0.9.2 is older than 0.35")
    install("sglang", "1.0.1")
    assert chosen(project)[0] == "sglang"
    assert chosen(project, "sampler.kind=embedded") == chosen(project, "model.device=cpu") == ("embedded", None)


@pytest.mark.parametrize(
    ("words", "gpus", "kind", "note"),
    [
        ("", {}, "vllm", "in turns with the learner"),
        ("lora.rank=8", {}, "vllm", "in turns with the learner"),
        ("max_lag=1", {"number": 2}, "vllm", "a GPU of its own"),
        ("max_lag=1", {}, "embedded", "need 2 GPUs"),
        ("islands.count=2", {}, "embedded", "need 2 GPUs"),
        ("sampling.cache_mb=9", {}, "embedded", "cache_mb"),
        ("model.precision=fp32", {}, "embedded", "bf16"),
        ("lora.targets=['embed_tokens']", {}, "embedded", "lora.targets"),
        ("cluster.address=auto", {}, "embedded", "cluster's nodes"),
        ("", {"has_bf16": False}, "embedded", "bf16"),
        ("", {"memory": 400_000}, "embedded", "lower sampling.context"),
        ("repeatable=true", {}, "embedded", ""),
    ],
)
def test_a_server_is_taken_only_where_it_can_serve(project, install, monkeypatch, words, gpus, kind, note):
    install("vllm", "0.36.0")
    monkeypatch.setattr(sampler_choice, "find_gpus", lambda: Gpus(1, 80 * 10**9, True)._replace(**gpus))
    found_kind, found_note = chosen(project, *words.split())
    assert found_kind == kind and note in (found_note or "")


@pytest.mark.parametrize(("arch", "sizes"), [("gemma2", {"head_dim": 64}), ("llama", {})])
def test_a_model_that_a_server_may_not_run_stays_embedded(project, install, tmp_path, arch, sizes):
    install("vllm", "0.36.0")
    kind, note = chosen(project, f"model.name={tiny_model(tmp_path / 'other', arch, **sizes)}")
    assert kind == "embedded" and "set sampler.kind to try one" in note


@pytest.mark.parametrize("words", ["tinker={} lora={}", "algorithm.name=sft"])
def test_the_former_default_is_no_unused_key_in_a_stored_recipe(words):
    name = "quickstart" if "tinker" in words else "sft"
    former = [*words.split(), "sampler.kind=embedded", "sampler.transfer=disk"]
    assert load(name, parse_overrides(former)).sampler.kind == "embedded"


@pytest.mark.slow
def test_a_new_run_takes_the_engine_and_says_so_but_one_that_has_trained_keeps_its_sampler(project, model, request):
    engines = Engines(model)
    request.addfinalizer(engines.close)
    script = f'shift; exec {shlex.join(engines.command("vllm"))} "$@"'
    project.train("steps=1")
    request.getfixturevalue("install")("vllm", "0.35.0", script)
    project.train("steps=2")
    assert not engines.made and "as earlier" in project.events("start")[-1]["checks"]["sampler"]

    out = project.folder / "new"
    project.train("steps=1", f"out={out}")
    assert len(engines.made) == 1 and project.events("start", out)[0]["checks"]["sampler"].startswith("vLLM")
    assert tomllib.loads((out / "recipe.toml").read_text())["sampler"]["shares_gpu"]
    load(out / "recipe.toml")
    assert any(check.name == "sampler" and check.detail.startswith("vLLM") for check in examine(load(project.path)))
