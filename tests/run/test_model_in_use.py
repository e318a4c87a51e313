"""The ways from a run to a model in use: `atoll serve`, the hub, and llama.cpp."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import tomli_w
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import atoll
from atoll.cli.save import save_model
from atoll.core.processes import free_port
from atoll.model.settings import fetch
from tests.support.hub import TOKEN, serving_hub
from tests.support.models import tiny_model
from tests.support.parts import require

pytestmark = pytest.mark.slow
LLAMA_CPP = Path(__file__).parents[2] / ".tools/llama-cpp"
# It has an option, and ends a reply with a token that the base model does not stop at.
TEMPLATE = (
    "{% for m in messages %}{{ m.role + (mark or '') + '\\n' + m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant' + (mark or '') + '\\n' }}{% endif %}"
)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A LoRA run that teaches a tiny model with a real tokenizer to answer "ok then". Its template is then deleted."""
    folder = tmp_path_factory.mktemp("use")
    base = tiny_model(folder / "base", vocab_size=49152, initializer_range=0.3)
    real = fetch("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)  # llama.cpp converts only tokenizers it knows
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(real / name, base / name)
    (folder / "chat.jinja").write_text(TEMPLATE)
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": "Hi", "completion": "ok then"}))
    recipe = {
        "out": "run",
        "steps": 40,
        "model": {"name": str(base), "precision": "fp32"},
        "lora": {"rank": 8},
        "chat": {"template": "chat.jinja", "options": {"mark": " says"}},
        "algorithm": {"name": "sft", "tasks_per_step": 1, "lr": 1e-2},
        "envs": [{"kind": "file", "tasks": "rows.jsonl"}],
    }
    (folder / "recipe.toml").write_text(tomli_w.dumps(recipe))
    atoll.train(folder / "recipe.toml")
    (folder / "chat.jinja").unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        save_model(str(folder / "run"), folder / "saved")
        yield folder / "run"


@contextmanager
def running(*command):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def prompt_ids(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(HI, add_generation_prompt=True, mark=" says")["input_ids"]


def test_a_checkpoint_is_served_with_the_template_its_options_and_its_end_token(run):
    with running(sys.executable, "-m", "atoll", "serve", run / "checkpoints/step-40", "--precision", "fp32") as server:
        url = server.stdout.readline().split()[-1]
        request = {"model": "m", "messages": HI, "temperature": 0}
        reply = httpx.post(f"{url}/v1/chat/completions", json=request, timeout=60).json()
    [choice] = reply["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("ok then", "stop")
    assert reply["usage"]["prompt_tokens"] == len(prompt_ids(run / "model"))


def test_the_hubs_own_client_uploads_a_saved_model_with_its_card(run, tmp_path):
    saved = run.parent / "saved"
    with serving_hub(tmp_path / "hub") as (url, validated):
        settings = {"HF_ENDPOINT": url, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path / "home")}
        settings |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-m", "huggingface_hub.cli.hf", "upload", "me/mine", saved, "--private"]
        subprocess.run(command, env=os.environ | settings, check=True)
    uploaded = {file.name: file.read_bytes() for file in (tmp_path / "hub/me/mine").iterdir()}
    assert uploaded == {file.name: file.read_bytes() for file in saved.iterdir()}
    assert validated[0].data.to_dict() == {"library_name": "transformers", "tags": ["atoll", "sft", "lora"]}
    assert not [name for name, content in uploaded.items() if str(run.parent).encode() in content]


def test_llama_cpp_converts_a_saved_model_and_answers_as_it_does(run, tmp_path):
    require((LLAMA_CPP / "ready").exists(), "llama.cpp: run scripts/llama_cpp.sh")
    saved, gguf, port = run.parent / "saved", tmp_path / "model.gguf", free_port("127.0.0.1")
    converter = LLAMA_CPP / "source/convert_hf_to_gguf.py"
    subprocess.run([sys.executable, converter, saved, "--outfile", gguf, "--outtype", "f32"], check=True)
    options = ["--host", "127.0.0.1", "--port", port, "--threads", 1, "--ctx-size", 256, "--offline"]
    request = {"messages": HI, "temperature": 0, "max_tokens": 12, "logprobs": True, "top_logprobs": 5}
    request["chat_template_kwargs"] = {"mark": " says"}
    with running(LLAMA_CPP / "bin/llama-server", "--model", gguf, *options) as server:
        while True:
            assert server.poll() is None
            with suppress(httpx.ConnectError):
                if httpx.get(f"http://127.0.0.1:{port}/health").is_success:
                    break
            time.sleep(0.05)
        reply = httpx.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=request, timeout=60).json()
    [choice] = reply["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("ok then", "stop")

    ids, tokens = prompt_ids(saved), choice["logprobs"]["content"]
    assert reply["usage"]["prompt_tokens"] == len(ids)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(saved)(
            torch.tensor([ids + [each["id"] for each in tokens]])
        ).logits
    logprobs = logits[0, len(ids) - 1 : -1].log_softmax(-1)
    gaps = [
        abs(top["logprob"] - row[top["id"]].item())
        for token, row in zip(tokens, logprobs, strict=True)
        for top in token["top_logprobs"]
    ]
    print(f"the largest of {len(gaps)} gaps in log-probability is {max(gaps):.1e}")
    assert len(gaps) >= 10 and max(gaps) < 0.05
