"""What a real learner's publication gives a server, and by which way."""

import asyncio
import json
import os
import stat
import sys
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from atoll.core.errors import RunError
from atoll.model.base_files import BaseFiles
from atoll.model.hardware import Hardware
from atoll.model.weights import OnRanks
from atoll.run.learners import Learners
from atoll.sample import server as server_module
from atoll.sample.external import connect, transfer
from atoll.sample.external.engine_api import Refused
from atoll.sample.server import ReplicaSpec
from atoll.sample.settings import SamplerSettings
from tests.model.test_loading import edited
from tests.sample.external.test_runs import assert_on_policy, table
from tests.support import ranks
from tests.support.engines import Engines, Refusal, handle_of
from tests.support.models import ARCHITECTURES, tiny_model
from tests.support.tensors import Keeper, actor, forest

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.fixture
def ipc(monkeypatch):
    """Lets the CPU stand for a GPU whose memory another process can read."""
    if sys.platform != "linux":
        pytest.skip("the stand-in reads another process's memory through /proc")
    monkeypatch.setattr(server_module, "IPC_DEVICES", ("cpu",))
    monkeypatch.setattr(transfer, "handle_of", handle_of)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def spec(folder, model, **keys):
    return ReplicaSpec(SamplerSettings(**keys), model, Hardware("cpu", "fp32"), None, 64, folder / "log")


def size(model):
    return sum(tensor.nbytes for tensor in load_file(model / "model.safetensors").values())


def released(folder, experts=False):
    """As Qwen3.5 is released: nested, with a vision tower and a head for further tokens, and with stacked experts."""
    sizes = ARCHITECTURES["qwen3_5"][1] | (EXPERTS | {"shared_expert_intermediate_size": 16} if experts else {})
    source = tiny_model(folder / "text", "qwen3_5_moe_text" if experts else "qwen3_5", **sizes)
    state = actor(source).network.model.state_dict()
    tensors = {name.replace("model.", "model.language_model."): each.clone() for name, each in state.items()}
    tensors |= {"model.visual.blocks.0.norm1.weight": torch.rand(4), "mtp.layers.0.norm.weight": torch.rand(4)}
    return edited(source, folder / "model", lambda _: tensors)


def tied(folder, *names):
    source = tiny_model(folder / "source", tie_word_embeddings=True)

    def store(tensors):
        embeddings = tensors.pop("model.embed_tokens.weight")
        return tensors | {name: embeddings.clone() for name in names}

    return edited(source, folder / "model", store)


CHECKPOINTS = {
    "a tower and a further head": released,
    "stacked experts": lambda folder: released(folder, experts=True),
    "separate experts": lambda folder: tiny_model(folder, "qwen3_moe"),
    "a tie under one name": lambda folder: tied(folder, "model.embed_tokens.weight"),
    "a tie under its alias": lambda folder: tied(folder, "lm_head.weight"),
    "a tie under both names": lambda folder: tied(folder, "model.embed_tokens.weight", "lm_head.weight"),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_publication_has_every_tensor_of_the_files_and_none_is_stale(tmp_path, name):
    model = CHECKPOINTS[name](tmp_path)
    learner, stored = actor(model), load_file(model / "model.safetensors")
    learner.write({key: weight + 1 for key, weight in learner.read(list(learner.shapes())).items()})
    learner.publish(1, [keeper := Keeper()])
    for key, tensor in stored.items():
        is_trained = not key.startswith(("mtp.", "model.visual."))
        assert keeper.tensors[key].equal(tensor + is_trained), key
    assert keeper.tensors.keys() - stored.keys() <= {"model.embed_tokens.weight"}


def test_nothing_is_read_from_the_files_if_a_weight_has_another_name_there(model):
    files = BaseFiles(actor(model).network)
    files.as_saved({"model.renamed.weight": torch.ones(1)})
    assert files.unsent() == []


@pytest.mark.slow
@pytest.mark.parametrize("way", ["disk", "collective", "ipc"])
async def test_vllm_takes_a_model_whose_tower_and_further_head_the_learner_lacks(
    engines, ipc, tmp_path, monkeypatch, way
):
    model = released(tmp_path, experts=True)
    own, learner = Engines(model), actor(model)
    keys = {"shares_gpu": True} if way == "ipc" else {"transfer": way}
    args = ["--speculative-config", json.dumps({"method": "mtp"})]
    try:
        async with connect(
            spec(tmp_path, model, kind="vllm", command=own.command("vllm"), args=args, **keys)
        ) as server:
            learner.step(forest())
            await server.commit(await asyncio.to_thread(learner.publish, 1, [await server.begin()]))
            assert own.made[0].traffic == {way: size(model)}
            monkeypatch.setattr(BaseFiles, "unsent", lambda _: [])
            with pytest.raises(Refused, match="did not load 2 parameters"):
                await server.commit(await asyncio.to_thread(learner.publish, 1, [await server.begin()]))
    finally:
        own.close()


@pytest.mark.slow
def test_on_a_shared_gpu_nothing_goes_through_the_disk(project, kind, engines, model, ipc, monkeypatch):
    held = []  # what the server had released each time that the learner left the GPU
    monkeypatch.setattr(Learners, "offload", lambda _: held.extend(engine.released.copy() for engine in engines.made))
    project.train(*table(kind=kind, command=engines.command(kind), shares_gpu=True))
    assert_on_policy(project)
    assert engines.made[0].traffic == {"ipc": 3 * size(model)}
    assert held == [{"kv_cache"}] * 3


async def test_only_a_vllm_that_nobody_else_can_reach_may_unpickle(engines, model, ipc, tmp_path):
    keys = {"kind": "vllm", "command": engines.command("vllm"), "shares_gpu": True}
    async with connect(spec(tmp_path, model, **keys)), connect(spec(tmp_path, model, **keys, transfer="disk")):
        shared, by_files = engines.made
        assert shared.args.port == 0 and stat.S_IMODE(os.stat(os.path.dirname(shared.args.uds)).st_mode) == 0o700
        assert "VLLM_ALLOW_INSECURE_SERIALIZATION" not in by_files.environment


async def test_a_refused_handle_names_the_way_out_and_a_dead_server_spares_the_learner(
    kind, engines, model, ipc, tmp_path
):
    def refuse(route):
        if route.startswith("/update_weights"):
            raise Refusal(500, "invalid device context")

    learner = actor(model)
    async with connect(spec(tmp_path, model, kind=kind, command=engines.command(kind), shares_gpu=True)) as server:
        engines.made[0].before = refuse
        with pytest.raises(RunError, match=r'invalid device context.*transfer = "disk"'):
            await asyncio.to_thread(learner.publish, 0, [await server.begin()])
        engines.made[0].stop()
        await asyncio.to_thread(learner.publish, 0, [await server.begin()])


@pytest.mark.parametrize(
    ("given", "args", "value"), [(None, [], "0"), ("1", [], "1"), ("0", ["--enable-symm-mem"], "1")]
)
def test_the_learner_gets_sglangs_setting_of_nccl(monkeypatch, given, args, value):
    monkeypatch.setenv("NCCL_CUMEM_ENABLE", given or "")
    if not given:
        monkeypatch.delenv("NCCL_CUMEM_ENABLE")
    assert SamplerSettings(kind="sglang", transfer="collective", args=args).nccl_variables == {
        "NCCL_CUMEM_ENABLE": value
    }
    assert not SamplerSettings(kind="sglang").nccl_variables


def publish_from(case, receivers):
    """Runs on each rank, whose GPU is named after it."""
    os.environ["STAND_IN_GPU"] = f"GPU-{torch.distributed.get_rank()}"
    transfer.handle_of = handle_of
    learner = case.build()
    learner.step(forest())
    learner.wake()
    return learner.publish(1, receivers)


@pytest.mark.slow
async def test_servers_read_from_the_ranks_whose_gpus_they_share(engines, model, ipc, tmp_path):
    """One replica is on both ranks, and one on the second alone. The probe checks what each has got."""
    places = [("vllm", (0, 1)), ("sglang", (0, 1)), ("sglang", (1,))]
    async with AsyncExitStack() as stack:
        call = stack.enter_context(ranks.start(tmp_path, 2))
        servers, receivers = [], []
        for kind, gpus in places:
            keys = {"kind": kind, "command": engines.command(kind), "shares_gpu": True, "gpus": len(gpus)}
            servers.append(
                await stack.enter_async_context(connect(replace(spec(tmp_path, model, **keys), devices=gpus)))
            )
            await servers[-1].sleep()
            receivers.append(OnRanks(await servers[-1].begin(), gpus))
        weights = await asyncio.to_thread(call, publish_from, ranks.Case(model, device="cpu"), receivers)
        for server in servers:
            await server.commit(weights)
    assert [engine.traffic for engine in engines.made] == [{"ipc": size(model)}] * 3
