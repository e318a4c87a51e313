"""The flags and routes of vLLM 0.35."""

import asyncio
import base64
import importlib
import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from atoll.core.errors import RunError
from atoll.core.processes import free_port
from atoll.core.sampling import Request
from atoll.sample.external.engine_api import EngineApi, Generated, Refused
from atoll.sample.external.timeouts import SLOW_SECONDS
from atoll.sample.external.transfer import BroadcastReceiver, Communicator, IpcReceiver, SharedTensor

GENERATE = "/inference/v1/generate"
FLUSH_TRIES = 100
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank accepts
TRANSFER = ("--weight-transfer-config", '{"backend": "nccl"}')
IPC_TRANSFER = (TRANSFER[0], '{"backend": "ipc"}')
# The learner computes a grammar's masks with llguidance, so the server must too.
GUIDANCE = ("--structured-outputs-config", '{"backend": "guidance"}')
EXPERTS = "--enable-return-routed-experts"


class _Broadcast(BroadcastReceiver):
    """vLLM's communicator is not a torch process group, so the learner joins it with vLLM's own code."""

    leave_route = "/shutdown_weight_transfer_engine"

    def join(self, address: str) -> Communicator:
        try:
            nccl = importlib.import_module("vllm.distributed.weight_transfer.nccl_common")
        except ImportError as error:
            raise RunError(f"a collective transfer needs vllm in the learner's environment too: {error}") from error
        world_size = self.server_ranks + 1
        init_info = {"master_address": address, "master_port": free_port(address), "world_size": world_size}
        body = {"init_info": init_info | {"rank_offset": 1}}
        group = self.run_collective("/init_weight_transfer_engine", body, lambda: nccl.trainer_init(init_info))

        def send(tensors: list[torch.Tensor]) -> None:
            for tensor in tensors:
                group.broadcast(tensor, 0, torch.cuda.current_stream() if tensor.is_cuda else None)

        return Communicator(send, group.destroy)

    def announcement(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> tuple[str, dict[str, Any]]:
        return "/update_weights", {"update_info": {"names": names, "dtype_names": dtypes, "shapes": shapes}}


class _Ipc(IpcReceiver):
    def announcement(self, by_gpu: Sequence[list[SharedTensor]]) -> tuple[str, dict[str, Any]]:
        # Each of vLLM's workers picks the handle that has its GPU's UUID.
        handles = [dict(copy.handle for copy in copies) for copies in zip(*by_gpu, strict=True)]
        info = {
            "names": [tensor.name for tensor in by_gpu[0]],
            "dtype_names": [tensor.dtype for tensor in by_gpu[0]],
            "shapes": [tensor.shape for tensor in by_gpu[0]],
            "ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode(),
        }
        return "/update_weights", {"update_info": info}


class Vllm(EngineApi):
    title = "vLLM"
    admin_key = "VLLM_API_KEY"
    health_route = "/health"
    begin_route = "/start_weight_update"
    end_route = "/finish_weight_update"
    broadcast_class = _Broadcast
    ipc_class = _Ipc
    unpickling_variable = "VLLM_ALLOW_INSECURE_SERIALIZATION"
    refusal_advice = "VLLM_SERVER_DEV_MODE=1 in its environment and --enable-scale-out"
    environment: ClassVar = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }

    def flags(self) -> list[str]:
        replica = self.replica
        flags = [str(replica.model), "--dtype", self.dtype, "--max-model-len", str(self.context)]
        flags += ["--tensor-parallel-size", str(replica.settings.gpus), "--enable-scale-out", *GUIDANCE]
        flags += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
        flags += ["--disable-uvicorn-access-log"]
        if lora := replica.lora:
            max_rank = next((rank for rank in LORA_RANKS if rank >= lora.rank), lora.rank)
            flags += ["--enable-lora", "--max-lora-rank", str(max_rank)]
        if self.wants_experts:
            flags += [EXPERTS, "--enable-prefix-caching"]
        if replica.settings.shares_gpu:
            flags += ["--enable-sleep-mode", "--gpu-memory-utilization", "0.8"]
        elif replica.hardware.device == "cuda":  # by default its cache leaves no memory for incoming weights
            flags += ["--gpu-memory-utilization", "0.85"]
        if replica.transfer == "ipc":
            flags += IPC_TRANSFER
        return [*flags, *TRANSFER] if self.broadcasts else flags

    async def unmet_requirements(self) -> list[str]:
        info = await self.get("/server_info?config_format=json")
        config = info["vllm_config"]
        model = config["model_config"]
        transfer = config["weight_transfer_config"] or {}
        longest = model["max_model_len"]
        is_met = {
            "--logprobs-mode processed_logprobs": model["logprobs_mode"] == "processed_logprobs",
            "--generation-config vllm": model["generation_config"] == "vllm",
            f"--dtype {self.dtype}, as model.precision is": model["dtype"].removeprefix("torch.") == self.dtype,
            f"--max-model-len {self.context}, or sampling.context = {longest}": longest >= self.context,
            f"{TRANSFER[0]} '{TRANSFER[1]}'": not self.broadcasts or transfer.get("backend") == "nccl",
        }
        if lora := self.replica.lora:
            rank = (config["lora_config"] or {}).get("max_lora_rank", 0)
            is_met[f"--enable-lora and a --max-lora-rank of {lora.rank} or more"] = rank >= lora.rank
            is_met["VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"] = info["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"]
        if self.wants_experts:
            self.gives_experts = config["aux_output_config"]["enable_return_routed_experts"]
            needs = f"{EXPERTS}, with prefix caching and no pipeline or context ranks, for sampling.routing_replay"
            is_met[needs] = self.gives_experts or not self.replica.routing_replay
        structured = config["structured_outputs_config"]
        if structured["backend"] != "guidance" or structured["reasoning_parser"]:
            self.grammar_needs = f"{GUIDANCE[0]} '{GUIDANCE[1]}' and no --reasoning-parser"
        self.ranks = (await self.get("/get_world_size"))["world_size"]
        # This call is refused if the key is wrong, or if the server lacks --enable-scale-out.
        await self.post("/inference/v1/abort_requests", request_ids=[])
        return [requirement for requirement, met in is_met.items() if not met]

    async def generate(self, request_id: str, request: Request, adapter: str | None) -> Generated:
        sampling: dict[str, Any] = {
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k,
            "seed": request.seed,
            "stop_token_ids": list(request.stop_ids),
            "ignore_eos": True,
            "logprobs": 0,
            "detokenize": False,
        }
        if request.stops:  # vLLM finds stop strings only in text that it has decoded
            sampling |= {"stop": list(request.stops.strings), "detokenize": True, "skip_special_tokens": False}
        if request.grammar:
            sampling["structured_outputs"] = {"grammar": request.grammar}
        if self.gives_experts:  # it then always sends them, so a request that wants none asks for few
            last = len(request.prompt_ids) - 1
            sampling["routed_experts_prompt_start"] = last if request.experts_from is None else request.experts_from
        ids, images = await self.prompt(request)
        body: dict[str, Any] = {
            "request_id": request_id,
            "token_ids": ids,
            "model": adapter,
            "sampling_params": sampling,
        }
        if images:
            body |= {"content_parts": [{"type": "image_url", "url": uri} for uri in images]}
        reply = await self.post_with_timeout(GENERATE, None, **body)
        (choice,) = reply["choices"]
        if images and choice["token_ids"]:
            self.check_length(request, reply["usage"]["prompt_tokens"])
        experts = None
        if request.experts_from is not None and choice.get("routed_experts"):
            experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
        return Generated(choice["token_ids"], [token["logprob"] for token in choice["logprobs"]["content"]], experts)

    async def score(self, ids: list[int], adapter: str | None) -> list[float]:
        sampling = {"max_tokens": 1, "prompt_logprobs": 0, "detokenize": False}
        reply = await self.post(GENERATE, token_ids=ids, model=adapter, sampling_params=sampling)
        rows = reply["prompt_logprobs"]
        return [row[str(token)]["logprob"] for token, row in zip(ids[1:], rows[1:], strict=True)]

    async def abort(self, request_id: str | None) -> None:
        await self.post("/abort_requests", request_ids=[f"generate-tokens-{request_id}"] if request_id else [])

    async def flush_cache(self) -> None:
        # The reset fails for as long as an aborted request still has blocks of the cache.
        for _ in range(FLUSH_TRIES):
            if (await self.post("/reset_prefix_cache"))["success"]:
                return
            await asyncio.sleep(0.1)
        raise Refused(f"{self} would not drop its prefix cache: is another client using it?")

    async def sleep(self) -> None:
        await self.post("/sleep?level=1")

    async def wake(self, has_weights: bool) -> None:
        await self.post("/wake_up?tags=kv_cache" if has_weights else "/wake_up")

    def ipc_calls(self, asleep: bool) -> list[tuple[str, dict[str, Any]]]:
        handshake = ("/init_weight_transfer_engine", {"init_info": {"packed": False}})
        return [("/wake_up?tags=weights", {}), handshake] if asleep else [handshake]

    async def load(self, folder: Path) -> None:
        await self.post_with_timeout(
            "/collective_rpc", SLOW_SECONDS, method="reload_weights", kwargs={"weights_path": str(folder)}
        )

    async def load_adapter(self, name: str, folder: Path, fused: bool) -> None:
        await self.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(folder), is_3d_lora_weight=fused)

    async def unload_adapter(self, name: str) -> None:
        await self.post("/v1/unload_lora_adapter", lora_name=name)

    async def label(self) -> str:
        return (await self.get("/weight_info"))["weight_version"]
