"""SGLang 1.0."""

import socket
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, distributed

from atoll.core.sampling import Request
from atoll.model.weights import PROBE
from atoll.sample.external.dialect import QUICK_SECONDS, SLOW_SECONDS, EngineApi
from atoll.sample.external.transfer import Broadcast, Link

# SGLang keeps back a few tokens of its context.
MARGIN = 8


class Sglang(EngineApi):
    # Its /health runs the model, which must not happen while it sleeps or is half updated.
    title, admin_key, health = "SGLang", "SGLANG_ADMIN_API_KEY", "/model_info"
    needs = "--admin-api-key, and that key as SGLANG_ADMIN_API_KEY here"
    environment: ClassVar = {
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
        "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }

    def key_for(self, route: str) -> str:
        return "SGLANG_API_KEY" if route in ("/generate", "/model_info", "/server_info") else self.admin_key

    def flags(self) -> list[str]:
        replica = self.replica
        flags = ["--model-path", str(replica.model), "--dtype", self.dtype, "--tp-size", str(replica.settings.gpus)]
        flags += ["--context-length", str(self.context + MARGIN), "--sampling-defaults", "openai"]
        flags += ["--skip-server-warmup", "--log-level-http", "warning"]
        flags += ["--grammar-backend", "llguidance"]  # with which the learner works out its masks too
        if replica.lora:
            flags += ["--enable-lora", "--max-lora-rank", str(replica.lora.rank), "--lora-target-modules", "all"]
        if replica.settings.shares_gpu:
            flags += ["--enable-memory-saver", "--enable-weights-cpu-backup"]
        return flags

    async def faults(self) -> list[str]:
        info, lora = await self.get("/server_info"), self.replica.lora
        self.ranks, longest = info["tp_size"], info["max_req_input_len"]
        if info["grammar_backend"] != "llguidance" or info["reasoning_parser"]:
            self.grammar_needs = "--grammar-backend llguidance and no --reasoning-parser"
        await self.set_label("unknown")  # tries the key
        # Only the likeliest token can come, and its log-probability must depend on the temperature.
        request = Request(PROBE[:4], 1, 0, top_p=1e-6)
        cool, warm = [(await self.generate(f"t{t}", replace(request, temperature=t), None))[1][0] for t in (1, 100)]
        room = f"--context-length {self.context + MARGIN} and the memory for it, or sampling.context = {longest}"
        met = {
            "to run without SGLANG_RETURN_ORIGINAL_LOGPROB": cool - warm > 0.01,
            "to run without --preferred-sampling-params": not info["preferred_sampling_params"],
            f"--dtype {self.dtype}, as model.precision is": info["dtype"] in (self.dtype, "auto"),
            room: longest >= self.context,
            "--dp-size 1 and --pp-size 1": not self.broadcasts or info["dp_size"] == info["pp_size"] == 1,
        }
        if lora:
            need = f"--enable-lora --max-lora-rank {lora.rank} --lora-target-modules all"
            met[need] = info["enable_lora"] and (info["max_lora_rank"] or 0) >= lora.rank
        return [need for need, holds in met.items() if not holds]

    async def generate(self, name: str, request: Request, adapter: str | None) -> tuple[list[int], list[float]]:
        # Not ignore_eos, which ignores our stop ids too. If the model's own end a reply, the client goes on.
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
            sampling["ebnf"] = request.grammar  # llguidance takes its Lark there too
        ids, images = await self.prompt(request)
        body: dict[str, Any] = {"rid": name, "input_ids": ids, "lora_path": adapter, "sampling_params": sampling}
        body |= {"image_data": images} if images else {}
        reply = await self.post("/generate", None, return_logprob=True, **body)
        if images and reply["output_ids"]:
            self.check_length(request, reply["meta_info"]["prompt_tokens"])
        return reply["output_ids"], [token[0] for token in reply["meta_info"].get("output_token_logprobs", ())]

    async def score(self, ids: list[int], adapter: str | None) -> list[float]:
        body = {"input_ids": ids, "lora_path": adapter, "sampling_params": {"max_new_tokens": 1}}
        reply = await self.post("/generate", return_logprob=True, logprob_start_len=0, **body)
        return [token[0] for token in reply["meta_info"]["input_token_logprobs"][1:]]

    async def abort(self, name: str | None) -> None:
        await self.post("/abort_request", rid=name or "", abort_all=not name)

    async def flush(self) -> None:
        await self.post("/flush_cache?timeout=60")

    async def sleep(self) -> None:
        await self.flush()  # which waits until it is idle
        await self.post("/release_memory_occupation")

    async def wake(self) -> None:
        await self.post("/resume_memory_occupation")

    async def load(self, folder: Path) -> None:
        await self.post("/update_weights_from_disk", SLOW_SECONDS, model_path=str(folder), flush_cache=False)

    async def load_adapter(self, name: str, folder: Path, fused: bool) -> None:
        await self.post("/load_lora_adapter", lora_name=name, lora_path=str(folder))

    async def unload_adapter(self, name: str) -> None:
        await self.post("/unload_lora_adapter", lora_name=name)

    def broadcast(self, group: str) -> Broadcast:
        return _Broadcast(self, group)

    async def label(self) -> str:
        return (await self.get("/model_info"))["weight_version"]


class _Broadcast(Broadcast):
    """The group is made from a store of its own, so the learner's default group, if any, is not touched."""

    opens, closes, leaves = "/begin_weight_update", "/end_weight_update", "/destroy_weights_update_group"

    def join(self, address: str) -> Link:
        size, limit, cuda = self.ranks + 1, timedelta(seconds=QUICK_SECONDS), self.device == "cuda"
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port = listener.getsockname()[1]
        store: distributed.Store = distributed.TCPStore(
            address, port, size, True, limit, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        # What SGLang, and then torch, put before each key.
        for prefix in (self.group, f"{self.group}/", f"{self.device}/"):
            store = distributed.PrefixStore(prefix, store)
        kind: Any = distributed.ProcessGroupNCCL if cuda else distributed.ProcessGroupGloo
        body = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": size}
        body |= {"group_name": self.group, "backend": "nccl" if cuda else "gloo"}
        group = self.together("/init_weights_update_group", body, lambda: kind(store, 0, size, limit))

        def send(tensors: list[Tensor]) -> None:
            for work in [group.broadcast(tensor, 0) for tensor in tensors]:
                # A thread that waits inside torch aborts the process, if it wakes while Python is exiting.
                while not work.is_completed():
                    time.sleep(0.001)
                work.wait()

        return Link(send, group.abort)

    def announce(self, names: list[str], dtypes: list[str], shapes: list[list[int]]) -> tuple[str, dict[str, Any]]:
        body = {"names": names, "dtypes": dtypes, "shapes": shapes, "group_name": self.group, "flush_cache": False}
        return "/update_weights_from_distributed", body
