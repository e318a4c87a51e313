"""A stand-in for vLLM and SGLang: their flags, routes and defaults, over a real transformers model.

It runs in threads of the test's process. A route's parameters are its fields, so an unknown or missing one is refused.
As in vLLM 0.36, an update is refused unless it has every weight that the server loaded at its start.
"""

import argparse
import base64
import copy
import ctypes
import inspect
import io
import json
import os
import pickle
import re
import socket
import socketserver
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import cached_property, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import llguidance
import numpy as np
import PIL.Image
import torch
from safetensors.torch import load_file
from torch import distributed

from atoll.sample.external.transfer import Handle

LIMIT = timedelta(seconds=120)


class Refusal(Exception):
    pass


def demand(condition, why, status=400):
    if not condition:
        raise Refusal(status, why)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        engine, url = self.server.engine, urlsplit(self.path)
        fields = dict(parse_qsl(url.query)) | json.loads(
            self.rfile.read(int(self.headers["content-length"] or 0)) or "{}"
        )
        try:
            route = getattr(engine, self.command.lower() + url.path.replace("/", "_"), None)
            demand(route, "no such route", 404)
            engine.admit(url.path, (self.headers["authorization"] or "").removeprefix("Bearer "))
            try:
                inspect.signature(route).bind(**fields)
            except TypeError as error:
                raise Refusal(422, str(error)) from error
            engine.calls.append(url.path)
            engine.before(url.path)
            status, reply = 200, engine.alter(route(**fields))
        except Refusal as refusal:
            status, reply = refusal.args
        if not engine.dead:
            with suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Listener(ThreadingHTTPServer):
    request_queue_size, daemon_threads = 512, False  # so closing it waits for them


class UnixListener(socketserver.ThreadingUnixStreamServer):
    request_queue_size, server_port = 512, None


def handle_of(tensor):
    """For atoll's function of this name, which needs CUDA. This one's handle is an address in the process."""
    arguments = (os.getpid(), tensor.data_ptr(), tensor.shape, tensor.dtype, None, None, 0)
    return Handle(os.environ.get("STAND_IN_GPU", "GPU-0"), arguments)


def open_handle(pid, address, shape, dtype, *_):
    """As with CUDA, what is read is whatever the owner has at that address now."""
    tensor = torch.empty(shape, dtype=dtype)
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        memory.seek(address)
        memory.readinto((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
    return tensor


class StandIn:
    """`before`, `alter`, `deaf` and `tokens` are for tests to break it with."""

    def __init__(self, model, words, environment):
        parser = argparse.ArgumentParser(allow_abbrev=False)
        for flag, default in {"--host": "127.0.0.1", "--port": 0, "--dtype": "auto", **self.flags}.items():
            kind = {"action": "store_true"} if default is False else {"type": type(default), "default": default}
            parser.add_argument(flag, **kind)
        self.args, self.environment = parser.parse_args(words), environment
        self.model = copy.deepcopy(model).to(torch.bfloat16 if self.args.dtype == "bfloat16" else torch.float32)
        self.calls, self.running, self.adapters, self.cache = [], {}, {}, {}
        self.version, self.dead, self.updating, self.group = "default", False, False, None
        self.before, self.alter, self.deaf = lambda route: None, lambda reply: reply, False
        self.tokens = None  # a semaphore, with a permit for each token that may be sampled
        self.released = set()  # what it has given up of "weights" and "kv_cache"
        self.loaded, self.others = set(), {}  # the weights of this update, and the values of those that `model` lacks
        self.traffic = Counter()  # bytes of weights, by the way that they came
        if path := getattr(self.args, "uds", ""):
            self.listener = UnixListener(path, Handler)
        else:
            self.listener = Listener((self.args.host, self.args.port), Handler)
        self.listener.engine, self.url = self, f"http://127.0.0.1:{self.listener.server_port}"
        self.dead = self.refuse_to_start()
        threading.Thread(target=self.listener.serve_forever, args=(0.01,), daemon=True).start()

    asleep = property(lambda self: bool(self.released))
    gpus = property(lambda self: [f"GPU-{n}" for n in self.environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")])

    @cached_property
    def stored(self):
        """The shape of each tensor of the files that it started from."""
        files = Path(self.model.name_or_path).glob("*.safetensors")
        return {name: tensor.shape for file in files for name, tensor in load_file(file).items()}

    def stop(self):
        self.dead = True
        self.listener.shutdown()
        self.listener.socket.close()

    @torch.no_grad()
    def logits(self, ids, adapter, images=None):
        """What it computed for a prefix is kept until a flush, whatever happens to the weights."""
        demand(not (self.asleep or self.updating), "it was asked to sample while asleep or half updated", 500)
        demand(adapter is None or adapter in self.adapters, "no such adapter", 404)
        demand(max(ids) < self.model.config.get_text_config().vocab_size, "a token is out of the vocabulary")
        if images:
            given = torch.tensor([ids])
            kinds, model = (given == self.model.config.image_token_id).int(), self.adapters.get(adapter, self.model)
            return model(given, mm_token_type_ids=kinds, use_cache=False, **images).logits[0].float()
        if (key := (adapter, *ids)) not in self.cache:
            self.cache[key] = self.adapters.get(adapter, self.model)(torch.tensor([ids]), use_cache=False).logits[0]
        return self.cache[key].float()

    @torch.no_grad()
    def experts(self, ids, adapter, start):
        """[tokens, layers, k] from `start` to the last token but one, cached or not. A dense layer has zeros."""
        model = self.adapters.get(adapter, self.model)
        rows = np.zeros((len(ids) - 1, len(model.model.layers), model.config.num_experts_per_tok), np.int32)

        def keep(layer, thread, _, inputs):
            if threading.get_ident() == thread:
                rows[:, layer] = inputs[1]

        with ExitStack() as stack:
            for index, layer in enumerate(model.model.layers):
                if hasattr(layer.mlp, "experts"):
                    stack.enter_context(
                        layer.mlp.experts.register_forward_pre_hook(partial(keep, index, threading.get_ident()))
                    )
            model(torch.tensor([ids[:-1]]), use_cache=False)
        return rows[start:]

    def expand(self, ids, uris):
        """Each placeholder becomes as many as the model's processor makes of its image."""
        if not uris:
            return ids, None
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        pictures = [PIL.Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))) for uri in uris]
        images = AutoImageProcessor.from_pretrained(self.model.name_or_path)(images=pictures, return_tensors="pt")
        token, counts = self.model.config.image_token_id, (images["image_grid_thw"].prod(1) // 4).tolist()
        demand(ids.count(token) == len(uris), "not one placeholder for each image")
        return [each for id in ids for each in [id] * (counts.pop(0) if id == token else 1)], dict(images)

    def score(self, ids, adapter):
        return self.logits(ids, adapter)[:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()

    def sample(self, name, prompt, adapter, count, temperature, top_p, top_k, seed, stops, reports, images, form):
        """Both engines mask the logits before their sampler sees them, so every kind of log-probability is after it."""
        strings, matcher = form["strings"], form["grammar"] and self.matcher(form["grammar"])
        demand(len(prompt) + count <= self.longest, "longer than the context")
        ids, logprobs, generator = [], [], torch.Generator().manual_seed(seed or 0)
        aborted = self.running[name] = threading.Event()
        try:
            while len(ids) < count and not (ids and ids[-1] in stops) and not (aborted.is_set() or self.dead):
                if (permits := self.tokens) and count > 1 and not permits.acquire(timeout=0.01):
                    continue
                raw = self.logits(prompt + ids, adapter, images)[-1]
                if matcher:
                    raw = raw.masked_fill(torch.tensor(list(matcher.compute_logit_bias())) == 0, -torch.inf)
                warm = raw / (temperature or 1)
                ranked, order = warm.softmax(-1).sort(descending=True)
                kept = order[ranked.cumsum(0) - ranked < top_p][: (top_k or None) if temperature else 1]
                cut = torch.full_like(warm, -torch.inf).index_copy(0, kept, warm[kept])
                ids.append(int(torch.multinomial(cut.softmax(-1), 1, generator=generator)))
                logprobs.append({"raw": raw, "warm": warm, "cut": cut}[reports].log_softmax(-1)[ids[-1]].item())
                demand(not matcher or matcher.consume_token(ids[-1]), "the grammar rejected a token", 500)
                text = self.tokenizer.decode(ids, skip_special_tokens=form["skips"]) if strings else ""
                if any(string in text for string in strings):
                    break
        finally:
            del self.running[name]
        return ids, logprobs

    @cached_property
    def tokenizer(self):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.model.name_or_path)

    def matcher(self, grammar):
        """It starts at the first sampled token, whatever the prompt ends with."""
        from llguidance.hf import from_tokenizer

        demand(self.has_llguidance, "its grammar backend cannot read that grammar")
        tokenizer = from_tokenizer(self.tokenizer, self.model.config.get_text_config().vocab_size)
        matcher = llguidance.LLMatcher(tokenizer, llguidance.grammar_from("grammar", grammar))
        demand(not matcher.is_error(), matcher.get_error())
        return matcher

    def refuse_to_start(self):
        return False

    def abort(self, names):
        for name, aborted in list(self.running.items()):
            if not names or name in names:
                aborted.set()

    def flush(self):
        if not self.running:
            self.cache.clear()
        return not self.running

    def change(self, tensors, way):
        demand(not self.running, "its weights were changed under a request", 500)
        demand("weights" not in self.released, "its weights were changed while it had none", 500)
        for name, tensor in tensors.items():
            self.traffic[way] += tensor.nbytes
            weight, target = self.find(name)
            self.loaded.add(weight)
            if target is None:
                demand(self.stored.get(name) == tensor.shape, f"there is no module or parameter named {name}", 500)
                self.others[name] = tensor
                continue
            demand(target.shape == tensor.shape, f"{name} has the wrong shape", 500)
            if not self.deaf:
                target.copy_(tensor)

    def find(self, name):
        """The weight that a name feeds, and the part of it to write. Experts may come apart; ties have two names."""
        state = self.state
        inner = name if name in state else name.replace("model.language_model.", "model.")
        if inner in state:
            return self.model.all_tied_weights_keys.get(inner, inner), state[inner]
        match = re.fullmatch(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", inner)
        if not match or f"{match[1]}.down_proj" not in state:
            return name, None
        if match[3] == "down":
            return f"{match[1]}.down_proj", state[f"{match[1]}.down_proj"][int(match[2])]
        halves = state[f"{match[1]}.gate_up_proj"][int(match[2])].chunk(2)
        return f"{match[1]}.gate_up_proj", halves[match[3] == "up"]

    @cached_property
    def state(self):
        return self.model.state_dict()

    def end_update(self):
        self.loaded = set()

    def load(self, folder):
        files = list(Path(folder).glob("*.safetensors"))
        demand(files, "no weights there")
        for file in files:
            self.change(load_file(file), "disk")
        self.end_update()

    @torch.no_grad()
    def load_adapter(self, name, folder):
        demand(self.args.enable_lora and name not in self.adapters and not self.asleep, "it cannot load that adapter")
        config = json.loads(Path(folder, "adapter_config.json").read_text())
        demand(config["r"] <= self.args.max_lora_rank, "the rank is too high")
        tensors, model = load_file(Path(folder, "adapter_model.safetensors")), copy.deepcopy(self.model)
        for key in (key for key in tensors if key.endswith(".lora_A.weight") and not self.deaf):
            demand(key.startswith("base_model.model."), "not an adapter's name")
            layer = model.get_submodule(key.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
            layer.weight += tensors[key.replace("lora_A", "lora_B")] @ tensors[key] * config["lora_alpha"] / config["r"]
        self.adapters[name] = model

    def set_updating(self, updating):
        demand(self.updating != updating, "an update is open already, or none is")
        self.updating = updating
        if not updating:
            self.end_update()

    def receive(self, names, dtypes, shapes):
        demand(self.updating and self.group, "no update is open")
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
            finish(self.group.broadcast(tensor := torch.empty(shape, dtype=getattr(torch, dtype)), 0))
            self.change({name: tensor}, "collective")

    def read_shared(self, by_gpu):
        """Each of its ranks reads whole tensors on its own GPU, and they must agree."""
        first, *others = by_gpu
        demand(all(first[name].equal(other[name]) for other in others for name in first), "the GPUs differ", 500)
        self.change(first, "ipc")

    def post_update_weight_version(self, new_version):
        self.version = new_version


class Vllm(StandIn):
    flags = {  # noqa: RUF012
        **dict.fromkeys(["--enable-scale-out", "--enable-lora", "--enable-sleep-mode"], False),
        **dict.fromkeys(["--enable-return-routed-experts", "--enable-prefix-caching"], False),
        "--disable-uvicorn-access-log": False,
        "--pipeline-parallel-size": 1,
        "--moe-backend": "auto",
        "--speculative-config": "",
        "--uds": "",
        "--max-model-len": 32768,
        "--tensor-parallel-size": 1,
        "--logprobs-mode": "raw_logprobs",
        "--generation-config": "auto",
        "--max-lora-rank": 16,
        "--weight-transfer-config": "null",
        "--gpu-memory-utilization": 0.9,
        "--structured-outputs-config": "{}",
    }
    structured = property(
        lambda self: {"backend": "auto", "reasoning_parser": ""} | json.loads(self.args.structured_outputs_config)
    )
    has_llguidance = property(lambda self: self.structured["backend"] == "guidance")
    longest = property(lambda self: self.args.max_model_len)

    backend = property(lambda self: (json.loads(self.args.weight_transfer_config) or {}).get("backend"))

    def refuse_to_start(self):
        cannot_capture = self.args.pipeline_parallel_size > 1 or self.args.moe_backend != "auto"
        return self.args.enable_return_routed_experts and cannot_capture

    def end_update(self):
        loaded, self.loaded = self.loaded, set()
        names = [name for name in self.stored if self.args.speculative_config or not name.startswith("mtp.")]
        missing = sorted({self.find(name)[0] for name in names} - loaded)
        demand(not missing, f"the update did not load {len(missing)} parameters, such as {missing[:1]}", 500)

    def admit(self, route, key):
        if route.startswith(("/v1", "/inference")):
            demand(self.environment.get("VLLM_API_KEY", key) == key, "Unauthorized", 401)
            demand(self.args.enable_scale_out or "inference" not in route, "restart with --enable-scale-out", 403)
            demand(self.environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") or "lora" not in route, "Not Found", 404)
        elif route != "/health":
            demand(self.environment.get("VLLM_SERVER_DEV_MODE"), "Not Found", 404)

    def get_health(self):
        pass

    def get_server_info(self, config_format):
        config = {
            "model_config": vars(self.args) | {"dtype": str(self.model.dtype)},
            "lora_config": {"max_lora_rank": self.args.max_lora_rank} if self.args.enable_lora else None,
            "weight_transfer_config": json.loads(self.args.weight_transfer_config),
            "structured_outputs_config": self.structured,
            "aux_output_config": {"enable_return_routed_experts": self.args.enable_return_routed_experts},
        }
        name = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
        return {"vllm_config": config, "vllm_env": {name: name in self.environment}}

    def get_get_world_size(self):
        return {"world_size": 1}

    def get_weight_info(self):
        return {"weight_version": self.version}

    def post_inference_v1_generate(self, token_ids, sampling_params, request_id="any", model=None, content_parts=()):
        token_ids, images = self.expand(
            token_ids, [each["url"] for each in content_parts if each["type"] == "image_url"]
        )
        given = {"max_tokens": 16, "temperature": 1, "top_p": 1, "top_k": 0, "seed": None, "stop_token_ids": []}
        given |= {"ignore_eos": False, "logprobs": None, "prompt_logprobs": None, "detokenize": True}
        given |= {"stop": [], "skip_special_tokens": True, "structured_outputs": {"grammar": None}}
        given |= {"routed_experts_prompt_start": 0}
        demand(set(sampling_params) <= set(given), "an unknown sampling parameter")
        p = SimpleNamespace(**given | sampling_params)
        stops = p.stop_token_ids + [self.model.config.get_text_config().eos_token_id] * (not p.ignore_eos)
        reports = "cut" if self.args.logprobs_mode == "processed_logprobs" else "raw"
        settings = p.max_tokens, p.temperature, p.top_p, p.top_k, p.seed, stops, reports
        demand(p.detokenize or not p.stop, "stop strings need detokenize")
        form = {"strings": p.stop, "skips": p.skip_special_tokens, "grammar": p.structured_outputs["grammar"]}
        ids, logprobs = self.sample(f"generate-tokens-{request_id}", token_ids, model, *settings, images, form)
        content = None if p.logprobs is None else {"content": [{"logprob": each} for each in logprobs]}
        rows, usage = None, {"prompt_tokens": len(token_ids)}
        if p.prompt_logprobs is not None:
            scores = zip(token_ids[1:], self.score(token_ids, model), strict=True)
            rows = [None, *({token: {"logprob": each}} for token, each in scores)]
        choice = {"token_ids": ids, "logprobs": content, "routed_experts": None}
        demand(0 <= p.routed_experts_prompt_start <= len(token_ids), "routed_experts_prompt_start is out of range")
        if self.args.enable_return_routed_experts and ids:  # for every request, as a .npy file
            experts = self.experts(token_ids + ids, model, p.routed_experts_prompt_start)
            np.save(file := io.BytesIO(), experts.astype(np.uint8))
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return {"choices": [choice], "prompt_logprobs": rows, "usage": usage}

    def post_abort_requests(self, request_ids=()):
        self.abort(request_ids)

    def post_inference_v1_abort_requests(self, request_ids):
        if request_ids:
            self.abort(request_ids)

    def post_reset_prefix_cache(self):
        return {"success": self.flush()}

    def post_sleep(self, level):
        demand(self.args.enable_sleep_mode and not self.running and level == "1", "it cannot sleep", 500)
        self.released = {"weights", "kv_cache"}

    def post_wake_up(self, tags=None):
        demand(tags or len(self.released) != 1, "it would map its weights twice", 500)
        self.released -= {tags} if tags else {"weights", "kv_cache"}

    def post_collective_rpc(self, method, kwargs):
        demand(method == "reload_weights" and list(kwargs) == ["weights_path"], "no such method", 500)
        self.load(kwargs["weights_path"])

    def post_v1_load_lora_adapter(self, lora_name, lora_path, is_3d_lora_weight=False):
        self.load_adapter(lora_name, lora_path)

    def post_v1_unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    def post_init_weight_transfer_engine(self, init_info):
        demand(self.backend, "weight transfer is not configured", 500)
        if self.backend == "ipc":
            demand(init_info == {"packed": False}, "invalid init_info")
        else:
            self.group = gloo(init_info.pop("rank_offset"), **init_info)

    def post_shutdown_weight_transfer_engine(self, **_):
        self.group = None

    def post_start_weight_update(self):
        self.set_updating(True)

    def post_update_weights(self, update_info):
        names, dtypes, shapes = (update_info.pop(key) for key in ("names", "dtype_names", "shapes"))
        demand(list(update_info) == ["ipc_handles_pickled"] * (self.backend == "ipc"), "invalid update_info")
        if self.backend != "ipc":
            return self.receive(names, dtypes, shapes)
        demand(self.updating, "no update is open", 500)
        demand(self.environment.get("VLLM_ALLOW_INSECURE_SERIALIZATION") == "1", "it refuses to unpickle", 500)
        handles = dict(zip(names, pickle.loads(base64.b64decode(update_info["ipc_handles_pickled"])), strict=True))
        demand(all(gpu in handle for gpu in self.gpus for handle in handles.values()), "no handle for a GPU", 500)
        self.read_shared([{name: open_handle(*handles[name][gpu]) for name in names} for gpu in self.gpus])

    def post_finish_weight_update(self):
        self.set_updating(False)


def gloo(rank, master_address, master_port, world_size):
    store = distributed.TCPStore(master_address, master_port, world_size, rank == 0, LIMIT)
    return distributed.ProcessGroupGloo(store, rank, world_size, LIMIT)


def trainer_init(init_info):
    """For vLLM's function of this name, whose communicator needs NCCL."""
    group = gloo(0, **init_info)
    return SimpleNamespace(
        broadcast=lambda tensor, src, stream: finish(group.broadcast(tensor, src)), destroy=group.abort
    )


def finish(work):
    """Not by waiting inside torch, which aborts a process that exits meanwhile."""
    while not work.is_completed():
        time.sleep(0.001)
    work.wait()


class SafeUnpickler(pickle.Unpickler):
    """SGLang's knows only some of torch's names, and rebuilds a tensor on the GPU that has the given UUID."""

    def __init__(self, payload, gpu):
        super().__init__(io.BytesIO(base64.b64decode(payload)))
        self.gpu = gpu

    def find_class(self, module, name):
        if (module, name) == ("torch.multiprocessing.reductions", "rebuild_cuda_tensor"):
            return self.rebuild
        demand(module == "torch", f"{module}.{name} is blocked")
        return super().find_class(module, name)

    def rebuild(self, *arguments):
        demand(arguments[6] == self.gpu, "the tensor is on another GPU")
        return open_handle(*arguments)


class Sglang(StandIn):
    flags = {  # noqa: RUF012
        **dict.fromkeys(["--enable-lora", "--enable-memory-saver", "--enable-weights-cpu-backup"], False),
        "--skip-server-warmup": False,
        "--enable-return-routed-experts": False,
        "--moe-runner-backend": "auto",
        "--context-length": 32768,
        "--tp-size": 1,
        "--max-lora-rank": 0,
        "--model-path": "",
        "--sampling-defaults": "model",
        "--log-level-http": "",
        "--lora-target-modules": "",
        "--grammar-backend": "xgrammar",
        "--reasoning-parser": "",
    }
    has_llguidance = property(lambda self: self.args.grammar_backend == "llguidance")
    longest = property(lambda self: self.args.context_length)

    def admit(self, route, key):
        admin = self.environment.get("SGLANG_ADMIN_API_KEY")
        if route not in ("/generate", "/model_info", "/server_info"):
            demand(admin or route in ("/abort_request", "/flush_cache"), "Restart with --admin-api-key", 403)
            demand(key == (admin or key), "Unauthorized", 401)

    def get_model_info(self):
        return {"weight_version": self.version}

    def get_server_info(self):
        sizes = {"dp_size": 1, "pp_size": 1, "max_req_input_len": self.longest - 6}
        return vars(self.args) | sizes | {"preferred_sampling_params": None}

    def post_generate(
        self,
        input_ids,
        sampling_params,
        rid="any",
        lora_path=None,
        return_logprob=False,
        logprob_start_len=-1,
        image_data=None,
        return_routed_experts=False,
        routed_experts_start_len=0,
    ):
        input_ids, images = self.expand(input_ids, image_data)
        given = {"max_new_tokens": 128, "temperature": 1, "top_p": 1, "top_k": -1, "sampling_seed": None}
        given |= {"stop_token_ids": [], "no_stop_trim": False, "stop": [], "skip_special_tokens": True, "ebnf": None}
        demand(set(sampling_params) <= set(given), "an unknown sampling parameter")
        p = SimpleNamespace(**given | sampling_params)
        demand(p.top_k == -1 or p.top_k >= 1, "top_k must be -1 or at least 1")
        demand(len(input_ids) <= self.longest - 6, "the prompt is too long")
        stops = [*p.stop_token_ids, self.model.config.get_text_config().eos_token_id]
        reports = "raw" if self.environment.get("SGLANG_RETURN_ORIGINAL_LOGPROB") == "1" else "warm"
        settings = p.max_new_tokens, p.temperature, p.top_p, max(p.top_k, 0), p.sampling_seed, stops, reports
        form = {"strings": p.stop, "skips": p.skip_special_tokens, "grammar": p.ebnf}
        ids, logprobs = self.sample(rid, input_ids, lora_path, *settings, images, form)
        meta = {"prompt_tokens": len(input_ids)}
        if return_logprob:
            meta["output_token_logprobs"] = [[each, token, None] for each, token in zip(logprobs, ids, strict=True)]
            scores = [None, *self.score(input_ids, lora_path)] if logprob_start_len == 0 else [None]
            meta["input_token_logprobs"] = [[each, 0, None] for each in scores]
        if return_routed_experts and self.args.enable_return_routed_experts:  # bare int32, with no shape
            demand(routed_experts_start_len <= len(input_ids), "routed_experts_start_len is too high")
            experts = self.experts(input_ids + ids, lora_path, routed_experts_start_len)
            if self.args.moe_runner_backend != "auto":  # it stands for a kernel that leaves the buffer as it was
                experts[:] = 0
            meta["routed_experts"] = base64.b64encode(experts.tobytes() if ids else b"").decode()
        return {"output_ids": ids, "meta_info": meta}

    def post_abort_request(self, rid="", abort_all=False):
        if rid or abort_all:
            self.abort(() if abort_all else [rid])

    def post_flush_cache(self, timeout=0):
        demand(self.flush(), "requests are running")

    def post_release_memory_occupation(self):
        demand(self.args.enable_memory_saver and not self.running, "it cannot release its memory")
        self.released = {"weights", "kv_cache"}
        if not self.args.enable_weights_cpu_backup:
            self.model.load_state_dict({name: 0 * tensor for name, tensor in self.model.state_dict().items()})

    def post_resume_memory_occupation(self, tags=None):
        self.released -= set(tags or self.released)

    def post_update_weights_from_tensor(self, serialized_named_tensors, flush_cache=True):
        demand(self.updating, "no update is open")
        demand(len(serialized_named_tensors) == self.args.tp_size, "not one payload for each rank")
        payloads = zip(serialized_named_tensors, self.gpus, strict=True)
        self.read_shared([dict(SafeUnpickler(payload, gpu).load()) for payload, gpu in payloads])

    def post_update_weights_from_disk(self, model_path, flush_cache=True):
        self.load(model_path)

    def post_load_lora_adapter(self, lora_name, lora_path):
        self.load_adapter(lora_name, lora_path)

    def post_unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]

    def post_init_weights_update_group(self, master_address, master_port, rank_offset, world_size, group_name, backend):
        """Through torch's own helper, as SGLang does, so that torch decides the keys that both sides meet at."""
        store, *_ = next(distributed.rendezvous(f"tcp://{master_address}:{master_port}", rank_offset, world_size))
        store, c10d = distributed.PrefixStore(group_name, store), distributed.distributed_c10d
        self.group, _ = c10d._new_process_group_helper(
            world_size, rank_offset, [], distributed.Backend(backend), store, group_name=group_name, timeout=LIMIT
        )
        # The test's process is not SGLang's, so torch must not keep it.
        world = c10d._world
        world.tags_to_pg.pop(world.pg_to_tag.pop(self.group))
        world.tags_to_pg[""].remove(self.group)
        del world.pg_map[self.group], world.pg_names[self.group], world.pg_backend_config[self.group]
        c10d._unregister_process_group(group_name)

    def post_destroy_weights_update_group(self, group_name):
        self.group = None

    def post_begin_weight_update(self):
        self.set_updating(True)

    def post_update_weights_from_distributed(self, names, dtypes, shapes, group_name, flush_cache=True):
        self.receive(names, dtypes, shapes)

    def post_end_weight_update(self):
        self.set_updating(False)


# The process of a started stand-in. It hands over its arguments, and the stand-in lasts for as long as it lives.
FRONT = """
import json, os, socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as link:
    link.sendall(json.dumps([os.getpid(), sys.argv[2], sys.argv[3:], dict(os.environ)]).encode() + b"\\n")
    link.recv(1)
"""


class Engines:
    """Stand-ins of one model, by URL or started by a command. `prepare` sees each new one."""

    def __init__(self, folder):
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        kind = AutoModelForImageTextToText if (folder / "preprocessor_config.json").exists() else AutoModelForCausalLM
        self.folder, self.model = folder, kind.from_pretrained(folder).eval()
        self.made, self.prepare = [], lambda engine: None
        self.door = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def make(self, kind, words, environment):
        self.made.append(engine := {"vllm": Vllm, "sglang": Sglang}[kind](self.model, words, environment))
        self.prepare(engine)
        return engine

    def command(self, kind):
        return [sys.executable, "-S", "-c", FRONT, str(self.door.getsockname()[1]), kind]

    def close(self):
        self.door.shutdown(socket.SHUT_RDWR)
        self.door.close()
        for engine in self.made:
            engine.stop()
            engine.listener.server_close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._host, args=(self.door.accept()[0],), daemon=True).start()

    def _host(self, link):
        with link, link.makefile() as lines:
            pid, kind, words, environment = json.loads(lines.readline())
            model = words.pop(0) if kind == "vllm" else words[words.index("--model-path") + 1]
            assert Path(model) == self.folder
            engine = self.make(kind, words, environment)
            engine.pid = pid
            if not engine.dead:
                with suppress(OSError):
                    lines.read()
            engine.stop()
