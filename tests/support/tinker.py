"""A stand-in for the Tinker service: the SDK's wire protocol on loopback, over a real model with a peft adapter."""

import copy
import itertools
import json
import tempfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import peft
import torch
from tinker.proto import tinker_public_pb2 as pb
from transformers import AutoModelForCausalLM

KEY = "tml-only-for-this-stand-in"
CONTEXT = 32768


class Refusal(Exception):
    """An HTTP status and its detail."""


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self):
        if self.server.over.is_set():  # the SDK keeps connections for the life of the process
            self.close_connection = True
            return
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        try:
            status, result = 200, self.server.route(self.path, body, self.headers.get("x-api-key"))
        except Refusal as refusal:
            status, result = refusal.args[0], {"detail": refusal.args[1]}
        is_json = isinstance(result, dict)
        data = json.dumps(result).encode() if is_json else result
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("content-type", "application/json" if is_json else "application/x-protobuf")
            self.send_header("content-length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


class Tinker(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), Handler)
        self.name, self.url = str(model), f"http://127.0.0.1:{self.server_port}"
        self.base = AutoModelForCausalLM.from_pretrained(model)
        self.lock, self.ids, self.over = threading.Lock(), itertools.count(), threading.Event()
        self.learners, self.samplers, self.states, self.files, self.results = {}, {}, {}, {}, {}
        self.calls, self.sampled, self.gradients, self.finished = [], [], [], []
        self.faults = {}  # by route: what its next calls give, as a status, "error" or "pending"
        self.stale = False  # new samplers get the first weights
        self.noise = 0.0  # on every log-probability, as from kernels that vary
        self.random = torch.Generator().manual_seed(0)
        self.down = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.over.set()
        self.shutdown()
        self.server_close()

    def route(self, path, body, key):
        if path.startswith("/signed/"):
            assert key is None, "the key went to the file store"
            return self.files[path.removeprefix("/signed/")]
        route, *rest = path.removeprefix("/api/v1/").split("/")
        self.calls.append(route)
        if self.down:
            self.over.wait(0.02)
            raise Refusal(503, "down")
        if route != "healthz" and key != KEY:
            raise Refusal(401, f"{key} is not a valid key")
        request = (
            pb.ForwardBackwardRequest.FromString(body) if route == "forward_backward" else json.loads(body or "{}")
        )
        if route == "retrieve_future":
            if (result := self.results[request["request_id"]]) is None:
                self.over.wait(0.02)
                raise Refusal(408, "not yet")
            return result
        with self.lock:
            fault = self.faults[route].pop(0) if self.faults.get(route) else None
            if isinstance(fault, int):
                raise Refusal(fault, "a fault")
            if fault:
                return self.promise({"error": f"broken for {KEY}", "category": "server"} if fault == "error" else None)
            if not hasattr(self, f"on_{route}"):
                raise Refusal(404, path)
            return getattr(self, f"on_{route}")(request, *rest)

    def promise(self, result):
        self.results[name := f"request-{next(self.ids)}"] = result
        return {"request_id": name, "sample_sequence_ids": [name]}

    def on_healthz(self, _):
        return {"status": "ok"}

    on_session_heartbeat = on_cancel_future = on_healthz

    def on_client(self, _, kind):
        return {"sample_cancel_enabled": True} if kind == "dynamic_config" else {}

    def on_get_server_capabilities(self, _):
        return {"supported_models": [{"model_name": self.name, "max_context_length": CONTEXT}]}

    def on_create_session(self, _):
        return {"session_id": f"session{next(self.ids)}"}

    def on_sessions(self, request, *_):
        self.finished.append(request["reason"]["type"])
        return {}

    def on_get_info(self, request):
        return {"model_id": request["model_id"], "model_data": {"model_name": self.name}}

    def start(self, request, model):
        name = f"{request['session_id']}:train:{request['model_seq_id']}"
        self.learners[name] = model, torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
        return name

    def on_create_model(self, request):
        lora = request["lora_config"]
        assert request["base_model"] == self.name and not lora["train_unembed"]
        torch.manual_seed(lora["seed"])
        config = peft.LoraConfig(r=lora["rank"], lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        return self.promise({"model_id": self.start(request, peft.get_peft_model(copy.deepcopy(self.base), config))})

    def logprobs(self, model, ids, targets):
        values = model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(targets)), targets]
        return values + self.noise * torch.randn(len(values), generator=self.random)

    def on_forward_backward(self, request):
        assert request.loss_fn == "cross_entropy"
        (model, _), rows = self.learners[request.model_id], []
        for datum in request.data:
            ids = np.frombuffer(datum.model_input[0].encoded_text.tokens, np.int32).tolist()
            targets = np.frombuffer(datum.loss_fn_inputs["target_tokens"].dense, np.int64).tolist()
            weights = torch.tensor(np.frombuffer(datum.loss_fn_inputs["weights"].dense, np.float32))
            assert len(ids) == len(targets) == len(weights)
            with torch.set_grad_enabled(not request.forward_only):
                values = self.logprobs(model, ids, targets)
            if not request.forward_only:
                (-weights * values).sum().backward()
            rows.append(values.detach().numpy().tobytes())
        offsets = np.cumsum([0, *map(len, rows)], dtype=np.int64).tobytes()
        batch = pb.BatchedTensor(data=b"".join(rows), offsets=offsets, dtype=pb.DTYPE_FLOAT32)
        record = pb.ArrayRecord(fields={"logprobs": batch}, num_datums=len(rows))
        return self.promise(pb.ForwardBackwardOutput(loss_fn_outputs=[record]).SerializeToString())

    def on_optim_step(self, request):
        (model, adam), given = self.learners[request["model_id"]], request["adam_params"]
        given = {"beta1": 0.9, "beta2": 0.95, "eps": 1e-12, "weight_decay": 0.0, "grad_clip_norm": 0.0} | given
        group = adam.param_groups[0]
        group.update(lr=given["learning_rate"], betas=(given["beta1"], given["beta2"]))
        group.update(eps=given["eps"], weight_decay=given["weight_decay"])
        self.gradients.append({name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad})
        norm = torch.nn.utils.clip_grad_norm_(group["params"], given["grad_clip_norm"] or float("inf"))
        adam.step()
        adam.zero_grad()
        return self.promise({"metrics": {"unclipped_grad_l2:mean": float(norm) if norm.isfinite() else "NaN"}})

    def on_save_weights(self, request):
        model, adam = self.learners[request["model_id"]]
        path = f"tinker://{request['model_id']}/weights/{request['path']}"
        self.states[path] = copy.deepcopy((model, adam.state_dict()))
        return self.promise({"path": path})

    def on_load_weights(self, request):
        if request["path"] not in self.states:
            raise Refusal(404, "no such checkpoint")
        model, moments = copy.deepcopy(self.states[request["path"]])
        name = self.start(request, model)
        if request["optimizer"]:
            self.learners[name][1].load_state_dict(moments)
        return self.promise({"model_id": name})

    def on_save_weights_for_sampler(self, request):
        assert not request.get("path"), "a named snapshot would stay on the service"
        model = next(iter(self.samplers.values())) if self.stale and self.samplers else None
        self.samplers[name := f"sampler{next(self.ids)}"] = model or copy.deepcopy(
            self.learners[request["model_id"]][0]
        )
        return self.promise({"sampling_session_id": name})

    def on_save_weights_external(self, request):
        assert request["ttl_seconds"] >= 3600
        with tempfile.TemporaryDirectory() as folder:
            self.learners[request["model_id"]][0].save_pretrained(folder)
            self.files = {file.name: file.read_bytes() for file in Path(folder).iterdir()} | {"../outside.json": b"{}"}
        return self.promise({"path": f"tinker://{request['model_id']}/external_weights/{request['path']}"})

    def on_training_runs(self, _, run, __, kind, name, wanted=None):
        if wanted == "external_weights_urls":
            urls = {name: f"{self.url}/signed/{name}" for name in self.files}
            return {"urls": urls, "expires": "2100-01-01T00:00:00Z"}
        if not self.states.pop(f"tinker://{run}/{kind}/{name}", None):
            raise Refusal(404, "no such checkpoint")
        return {}

    @torch.no_grad()
    def on_asample(self, request):
        model, settings = self.samplers[request["sampling_session_id"]], request["sampling_params"]
        prompt = [token for chunk in request["prompt"]["chunks"] for token in chunk["tokens"]]
        self.sampled.append(settings)
        random, stops = torch.Generator().manual_seed(settings.get("seed") or 0), settings.get("stop") or []
        ids, logprobs, response = [], [], pb.SampleResponse()
        while len(ids) < settings["max_tokens"] and not (ids and ids[-1] in stops):
            logits, temperature = model(torch.tensor([prompt + ids])).logits[0, -1], settings.get("temperature", 1)
            row = (logits / (temperature or 1)).log_softmax(-1)
            ids.append(int(torch.multinomial(row.exp(), 1, generator=random) if temperature else row.argmax()))
            logprobs.append(float(row[ids[-1]]))
        response.sequences.add(
            stop_reason=pb.STOP_REASON_STOP if ids[-1] in stops else pb.STOP_REASON_LENGTH,
            tokens=np.array(ids, np.int32).tobytes(),
            logprobs=np.array(logprobs, np.float32).tobytes(),
        )
        if request.get("prompt_logprobs"):
            values = [np.nan, *self.logprobs(model, prompt, prompt[1:]).tolist()]
            response.prompt_logprobs = np.array(values, np.float32).tobytes()
        return self.promise(response.SerializeToString())
