"""What a cloud job rents and installs."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from transformers import AutoConfig
from uv import find_uv_bin

from atoll import recipes
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.core.errors import UserError
from atoll.placement.cloud import install, task
from atoll.placement.cloud.jobs import make_job
from tests.placement.cloud.test_cloud import OUT, SKY, program
from tests.recipes.test_gpu_recipes import RECIPES
from tests.support.parts import require

ROOT = Path(__file__).parents[3]
GPU_RECIPES = [name for name in recipes.names() if name.startswith("gpu-")]
TWO_NODES = "cloud.nodes=2 cloud.gpus=H100:8 cluster.learner_ranks=16"
HELD_OUT = "envs.0.eval_tasks=s3://bucket/tasks.jsonl"
# In place of installing, this `uv` resolves the same arguments for a job's machine, and lists the result.
RESOLVING_UV = """
[[ $1 == pip ]] || exit 0
exec "$UV" pip install --dry-run --target "$4" --python "$PYTHON" --python-version 3.12 \\
  --python-platform x86_64-manylinux_2_35 "${@:5}" 2>"$4.resolved"
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def gpu_job(name, folder, *words):
    """The job of a packaged recipe, on the GPUs that it takes, with a configuration of its model's published size."""
    (gpus, _, kind), sizes = RECIPES[name]
    AutoConfig.for_model(kind, **sizes).save_pretrained(folder / "model")
    machines = [f"cloud.gpus=H100:{min(gpus, 8)}", f"cloud.nodes={max(1, gpus // 8)}"]
    inputs = [f"model.name={folder / 'model'}", "envs.0.tasks=s3://bucket/tasks"]
    return make_job(name, parse_overrides([OUT, *machines, *inputs, *words]))


def resources(project, words):
    recipe = load(project.path, parse_overrides(words.split()))
    return task.resources(recipe, recipe.cloud)


def resolve(job, home, uv_cache):
    """Run the job's setup. Return the versions in each environment that resolves, and the error of any other."""
    program(home / "bin", "uv", RESOLVING_UV)
    env = os.environ | {"HOME": str(home), "PATH": f"{home}/bin:{os.defpath}", "UV_CACHE_DIR": str(uv_cache)}
    env |= {"UV": find_uv_bin(), "PYTHON": sys.executable}
    subprocess.run(["bash", "-c", job.task["setup"]], cwd=job.task["workdir"], env=env)
    outputs = {path.stem: path.read_text() for path in home.glob("*.resolved")}
    errors = {name: text for name, text in outputs.items() if "error:" in text}
    return {name: dict(re.findall(r"\+ (\S+)==(\S+)", outputs[name])) for name in outputs.keys() - errors}, errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [
        *((name, "") for name in GPU_RECIPES),
        ("gpu-8b", "envs.0.provider=daytona"),  # Harbor beside vLLM's communicator
    ],
)
def test_what_a_gpu_recipe_installs_resolves(name, words, tmp_path, tmp_path_factory):
    job = gpu_job(name, tmp_path, *words.split())
    versions, errors = resolve(job, tmp_path, tmp_path_factory.getbasetemp() / "uv")
    sampler = load(name).sampler
    assert not errors
    ours, engine = versions.pop("atoll-env"), versions.pop(f"atoll-{sampler.kind}")
    assert not versions and {"flash-linear-attention", "triton", "s3fs"} <= ours.keys()
    assert ("harbor" in ours) == bool(words)
    assert (f"{sampler.kind}=={engine[sampler.kind]}", f"torch=={engine['torch']}") == install.ENGINES[sampler.kind]
    if sampler.transfer == "collective":
        assert ours["vllm"] == engine["vllm"] and ours["nvidia-nccl-cu13"] == engine["nvidia-nccl-cu13"]


def test_the_pins_agree_with_the_project():
    assert install.TORCH in (ROOT / "constraints.txt").read_text().splitlines()
    assert install.VLLM_OVERRIDES[0] in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


def test_the_server_starts_from_its_own_environment_and_all_else_from_atolls(project, tmp_path):
    words = [OUT, "cloud.gpus=L4:2", "sampler.kind=vllm", "sampler.transfer=collective"]
    job = make_job(str(project.path), parse_overrides(words))
    for environment in ("atoll-env", "atoll-vllm"):
        for name in ("vllm", "python"):
            program(tmp_path / environment / "bin", name, f"echo {name} of {environment}")
    program(tmp_path / "atoll-env/bin", "atoll", "vllm; python")
    program(tmp_path / ".local/bin", "uv", "")
    script = job.task["setup"] + job.task["run"]
    env = {"HOME": str(tmp_path), "PATH": os.defpath}
    printed = subprocess.check_output(["bash", "-c", script], cwd=job.task["workdir"], env=env, text=True)
    assert printed.splitlines() == ["vllm of atoll-vllm", "python of atoll-env"]


def test_a_learner_that_broadcasts_has_its_engines_pytorch(project):
    def commands(*words):
        return install.commands(["atoll"], load(project.path, parse_overrides(["sampler.kind=sglang", *words])))

    assert commands()[1].endswith(install.TORCH)
    assert commands("sampler.transfer=collective")[1].endswith(install.ENGINES["sglang"].torch)
    assert not any("atoll-sglang" in line for line in commands("sampler.command=['mine']"))
    with pytest.raises(UserError, match="different versions of NCCL"):
        commands("sampler.transfer=collective", "eval.sampler={kind='vllm',transfer='collective'}", HELD_OUT)


@pytest.mark.parametrize(
    ("name", "disk", "memory"),
    [
        # Three checkpoints of 12 bytes a parameter, and the state of an optimizer that takes turns with the sampler.
        ("gpu-30b-moe", 3 * 12 * 30.5, 16 * 30.5 / 2),
        ("gpu-8b", 3 * 12 * 8.2, 8 * 16),
    ],
)
def test_a_large_recipe_gets_more_than_the_defaults(name, disk, memory, tmp_path):
    asked = gpu_job(name, tmp_path).task["resources"]
    assert disk < asked["disk_size"] < 2.5 * disk
    assert memory < float(asked["memory"].removesuffix("+")) < 3.5 * memory
    with_lora = gpu_job(name, tmp_path, "lora.rank=8", "sampler.transfer=disk").task["resources"]
    assert with_lora["disk_size"] < asked["disk_size"] - disk


def test_a_small_recipe_keeps_the_defaults_and_the_users_values_win(project):
    small = resources(project, "cloud.gpus=L4")
    assert "disk_size" not in small and small["memory"] == "16+"
    assert "memory" not in resources(project, "cloud.resources.instance_type=g6.xlarge")
    given = "cloud.resources={disk_size=40,memory='7',network_tier='standard'}"
    mine = resources(project, f"{TWO_NODES} {given} model.name=memory://nowhere")
    assert (mine["disk_size"], mine["memory"], mine["network_tier"]) == (40, "7", "standard") and "ordered" not in mine


def test_a_model_at_a_url_is_sized_from_its_configuration(project, tmp_path):
    (_, _, kind), sizes = RECIPES["gpu-8b"]
    AutoConfig.for_model(kind, **sizes).save_pretrained(tmp_path / "model")
    assert resources(project, f"cloud.gpus=H100 model.name=file://{tmp_path}/model")["disk_size"] > 3 * 12 * 8.2
    with pytest.raises(UserError, match=r"no config\.json.*set disk_size and memory"):
        resources(project, f"cloud.gpus=H100 model.name=file://{tmp_path}/other")


@pytest.mark.parametrize(
    "words",
    [
        "cloud.gpus=H100:8 cluster.learner_ranks=8",
        "cloud.nodes=2 cloud.gpus=H100:8 cluster.learner_ranks=8",
        "cloud.nodes=2 cloud.gpus=L4 cluster.learner_ranks=2",
        f"{TWO_NODES} cloud.resources.image_id=ami-1",
    ],
)
def test_the_standard_network_is_kept(project, words):
    assert "ordered" not in resources(project, words)


@pytest.mark.slow
def test_skypilot_reads_the_sizes_and_tries_each_providers_fast_network_first(tmp_path):
    require(SKY.exists(), "SkyPilot: run scripts/services.sh")
    anywhere = gpu_job("gpu-30b-moe", tmp_path).task["resources"]
    in_order = gpu_job("gpu-30b-moe", tmp_path, "cloud.providers=['lambda','aws']").task["resources"]
    script = """if True:
        import json, sys, sky
        for config in json.load(sys.stdin):
            read = sky.Resources.from_yaml_config(config)
            print(json.dumps([[str(one.cloud), one.network_tier.value, one.disk_size, one.memory] for one in read]))
    """
    env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    command = ["unshare", "--net", "--map-root-user", SKY, "-c", script]
    printed = subprocess.check_output(command, input=json.dumps([anywhere, in_order]), env=env, text=True)
    size = [anywhere["disk_size"], anywhere["memory"]]
    assert [*map(json.loads, printed.splitlines()[-2:])] == [
        [[cloud, tier, *size] for cloud in clouds for tier in ("best", "standard")]
        for clouds in (["None"], ["Lambda", "AWS"])
    ]
