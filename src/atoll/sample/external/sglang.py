"""The flags and routes of SGLang 1.0."""

import base64
import pickle
import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, distributed
from torch.multiprocessing import reductions

from atoll.core.sampling import Request
from atoll.model.settings import layer_count
from atoll.model.weight_probe import PROBE
from atoll.sample.external.engine_api import EngineApi, Generated
from atoll.sample.external.timeouts import QUICK_SECONDS, SLOW_SECONDS
from atoll.sample.external.transfer import BroadcastReceiver, Communicator, Handle, IpcReceiver, SharedTensor

# SGLang reserves a few tokens of its context, so it is started with this many more.
MARGIN = 8
EXPERTS = "--enable-return-routed-experts"
DEVICE_ARGUMENT = 6  # where `rebuild_cuda_tensor` takes the index of the GPU


class _Broadcast(BroadcastReceiver):
    """The group has a TCP store of its own, so it does not affect the default process group of a sharded learner."""

    leave_route = "/destroy_weights_update_group"

    def join(self, address: str) -> Communicator:
        size = self.server_ranks + 1
        timeout = timedelta(seconds=QUICK_SECONDS)
        cuda = self.device == "cuda"
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        store: distributed.Store = distributed.TCPStore(
            address, port, size, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        # On the server's side, SGLang and then torch put these prefixes before each key.
        for prefix in (self.group, f"{self.group}/", f"{self.device}/"):
            store = distributed.PrefixStore(prefix, store)
        group_class: Any = distributed.ProcessGroupNCCL if cuda else distributed.ProcessGroupGloo
        body = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": size}
        body |= {"group_name": self.group, "backend": "nccl" if cuda else "gloo"}
        group = self.run_collective("/init_weights_update_group", body, lambda: group_class(store, 0, size, timeout))

        def send(tensors: list[Tensor]) -> None:
            for work in [group.broadcast(tensor, 0) for tensor in tensors]:
                # A thread that waits inside torch aborts the process, if it wakes while Python is exiting.
                while not work.is_completed():
                    time.sleep(0.001)
                work.wait()

        return Communicator(send, group.abort)

    def announcement(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> tuple[str, dict[str, Any]]:
        body = {"names": names, "dtypes": dtypes, "shapes": shapes, "group_name": self.group, "flush_cache": False}
        return "/update_weights_from_distributed", body


class _PickledTensor:
    """SGLang unpickles this as the tensor of a handle. Its version of torch's function takes a GPU's UUID."""

    def __init__(self, handle: Handle) -> None:
        self._arguments = list(handle.arguments)
        self._arguments[DEVICE_ARGUMENT] = handle.gpu

    def __reduce__(self) -> tuple[Any, ...]:
        return reductions.rebuild_cuda_tensor, tuple(self._arguments)


class _Ipc(IpcReceiver):
    def announcement(self, by_gpu: Sequence[list[SharedTensor]]) -> tuple[str, dict[str, Any]]:
        payloads = []  # one for each of SGLang's ranks
        for tensors in by_gpu:
            named = [(tensor.name, _PickledTensor(tensor.handle)) for tensor in tensors]
            payloads.append(base64.b64encode(pickle.dumps(named)).decode())
        return "/update_weights_from_tensor", {"serialized_named_tensors": payloads, "flush_cache": False}


class Sglang(EngineApi):
    title = "SGLang"
    admin_key = "SGLANG_ADMIN_API_KEY"
    # SGLang's /health runs the model, which must not happen while it sleeps or is half updated.
    health_route = "/model_info"
    begin_route = "/begin_weight_update"
    end_route = "/end_weight_update"
    broadcast_class = _Broadcast
    ipc_class = _Ipc
    refusal_advice = "--admin-api-key, and that key as SGLANG_ADMIN_API_KEY here"
    environment: ClassVar = {
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
        "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }

    def key_variable(self, route: str) -> str:
        return "SGLANG_API_KEY" if route in ("/generate", "/model_info", "/server_info") else self.admin_key

    def flags(self) -> list[str]:
        replica = self.replica
        flags = ["--model-path", str(replica.model), "--dtype", self.dtype, "--tp-size", str(replica.settings.gpus)]
        flags += ["--context-length", str(self.context + MARGIN), "--sampling-defaults", "openai"]
        flags += ["--skip-server-warmup", "--log-level-http", "warning"]
        flags += ["--grammar-backend", "llguidance"]  # the learner computes a grammar's masks with it too
        if replica.lora:
            flags += ["--enable-lora", "--max-lora-rank", str(replica.lora.rank), "--lora-target-modules", "all"]
        if self.wants_experts:
            flags.append(EXPERTS)
        if replica.settings.shares_gpu:
            flags += ["--enable-memory-saver", "--enable-weights-cpu-backup"]
        return flags

    async def unmet_requirements(self) -> list[str]:
        info = await self.get("/server_info")
        self.ranks = info["tp_size"]
        longest = info["max_req_input_len"]
        if info["grammar_backend"] != "llguidance" or info["reasoning_parser"]:
            self.grammar_needs = "--grammar-backend llguidance and no --reasoning-parser"
        await self.set_label("unknown")  # this is refused if the key is wrong
        # The log-probabilities must be those after temperature, so a high temperature must lower that of the top token.
        cool = await self._top_logprob(temperature=1)
        warm = await self._top_logprob(temperature=100)
        context = f"--context-length {self.context + MARGIN} and the memory for it, or sampling.context = {longest}"
        is_met = {
            "to run without SGLANG_RETURN_ORIGINAL_LOGPROB": cool - warm > 0.01,
            "to run without --preferred-sampling-params": not info["preferred_sampling_params"],
            f"--dtype {self.dtype}, as model.precision is": info["dtype"] in (self.dtype, "auto"),
            context: longest >= self.context,
            "--dp-size 1 and --pp-size 1": not self.broadcasts or info["dp_size"] == info["pp_size"] == 1,
        }
        if lora := self.replica.lora:
            flags = f"--enable-lora --max-lora-rank {lora.rank} --lora-target-modules all"
            is_met[flags] = info["enable_lora"] and (info["max_lora_rank"] or 0) >= lora.rank
        if self.wants_experts:
            self.gives_experts = await self._reports_experts()
            needs = f"{EXPERTS}, and a --moe-runner-backend that reports them, for sampling.routing_replay"
            is_met[needs] = self.gives_experts or not self.replica.routing_replay
        return [requirement for requirement, met in is_met.items() if not met]

    async def _reports_experts(self) -> bool:
        """Without its flag SGLang sends no experts, and with a kernel that routes by itself it sends zeros."""
        reply = await self.generate("experts", Request(PROBE[:8], 1, 0, experts_from=0), None)
        return reply.experts is not None and bool(reply.experts.any())

    @cached_property
    def _layers(self) -> int:
        return layer_count(self.replica.model) or 0

    async def _top_logprob(self, temperature: int) -> float:
        request = Request(PROBE[:4], 1, 0, temperature=temperature, top_p=1e-6)  # only the likeliest token can come
        reply = await self.generate(f"t{temperature}", request, None)
        return reply.logprobs[0]

    async def generate(self, request_id: str, request: Request, adapter: str | None) -> Generated:
        # `ignore_eos` would ignore our stop ids too. If one of the model's own ends a reply, the client continues it.
        sampling: dict[str, Any] = {
            "max_new_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k or -1,
            "sampling_seed": request.seed,
            "stop_token_ids": list(request.stop_ids),
            "no_stop_trim": True,
        }
        if request.stops:
            sampling |= {"stop": list(request.stops.strings), "skip_special_tokens": False}
        if request.grammar:
            sampling["ebnf"] = request.grammar  # with llguidance, this key also takes a Lark grammar
        ids, images = await self.prompt(request)
        body: dict[str, Any] = {"rid": request_id, "input_ids": ids, "lora_path": adapter, "sampling_params": sampling}
        if images:
            body |= {"image_data": images}
        if request.experts_from is not None:
            body |= {"return_routed_experts": True, "routed_experts_start_len": request.experts_from}
        reply = await self.post_with_timeout("/generate", None, return_logprob=True, **body)
        if images and reply["output_ids"]:
            self.check_length(request, reply["meta_info"]["prompt_tokens"])
        meta = reply["meta_info"]
        experts = None
        if meta.get("routed_experts"):
            numbers = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32)
            experts = numbers.reshape(-1, self._layers, self.experts_per_token)
        return Generated(reply["output_ids"], [token[0] for token in meta.get("output_token_logprobs", ())], experts)

    async def score(self, ids: list[int], adapter: str | None) -> list[float]:
        body = {"input_ids": ids, "lora_path": adapter, "sampling_params": {"max_new_tokens": 1}}
        reply = await self.post("/generate", return_logprob=True, logprob_start_len=0, **body)
        return [token[0] for token in reply["meta_info"]["input_token_logprobs"][1:]]

    async def abort(self, request_id: str | None) -> None:
        await self.post("/abort_request", rid=request_id or "", abort_all=not request_id)

    async def flush_cache(self) -> None:
        await self.post("/flush_cache?timeout=60")

    async def sleep(self) -> None:
        await self.flush_cache()  # this waits until the engine has no work
        await self.post("/release_memory_occupation")

    async def wake(self, has_weights: bool) -> None:
        await self.post("/resume_memory_occupation")  # this resumes whatever is still released

    def ipc_calls(self, asleep: bool) -> list[tuple[str, dict[str, Any]]]:
        return [("/resume_memory_occupation", {"tags": ["weights"]})] if asleep else []

    async def load(self, folder: Path) -> None:
        await self.post_with_timeout(
            "/update_weights_from_disk", SLOW_SECONDS, model_path=str(folder), flush_cache=False
        )

    async def load_adapter(self, name: str, folder: Path, fused: bool) -> None:
        await self.post("/load_lora_adapter", lora_name=name, lora_path=str(folder))

    async def unload_adapter(self, name: str) -> None:
        await self.post("/unload_lora_adapter", lora_name=name)

    async def label(self) -> str:
        return (await self.get("/model_info"))["weight_version"]
