"""Three steps of the quickstart along each GPU path that this machine has the parts for, as a table for the docs.

It downloads the quickstart's model, unlike `benchmarks.gpu`. Arguments are overrides for every run.
"""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.common import ATOLL, ask, conclude

TWO = "cluster.learner_ranks=2"
# Overrides, the GPUs that they take, and the library that they need.
CASES = [
    ("", 1, None),
    ("sampler.kind=auto", 1, None),
    ("lora={}", 1, None),
    ("max_lag=1", 1, None),
    ("algorithm.name=sao algorithm.critic.warmup_steps=0 algorithm.kl=0.01", 1, None),
    ("learner.offload_optimizer=true learner.offload_activations=true", 1, None),
    *((f"model.attention={name}", 1, None) for name in ("flash", "fused", "unfused", "flex_attention")),
    ("model.attention=flash lora={}", 1, None),
    ("model.attention=flash_attention_2", 1, "flash_attn"),
    ("model.attention=flash_attention_3", 1, "flash_attn_interface"),
    ("model.attention=flash_attention_4", 1, "flash_attn.cute"),
    (TWO, 3, "ray"),
    (f"{TWO} lora={{}}", 3, "ray"),
    (f"{TWO} learner.context_parallel=2", 3, "ray"),
    (f"{TWO} learner.pipeline_parallel=2", 3, "ray"),
    (f"{TWO} learner.offload_optimizer=true", 3, "ray"),
    ("cluster.learner_ranks=3 learner.tensor_parallel=3", 4, "ray"),  # the model has three key-value heads
    *(
        (f"sampler.kind={engine} {words}", gpus, engine)
        for engine in ("vllm", "sglang")
        for words, gpus in [
            ("sampler.shares_gpu=true", 1),
            ("sampler.shares_gpu=true sampler.transfer=disk", 1),
            ("sampler.shares_gpu=true lora={}", 1),
            ("max_lag=1", 2),
            ("sampler.transfer=collective", 2),
            (f"sampler.shares_gpu=true sampler.replicas=2 {TWO}", 2),
        ]
    ),
]


def installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def trial(words):
    """Whether it worked, and what to say of it."""
    with tempfile.TemporaryDirectory() as out:
        short = ["steps=3", "eval=", "envs.0.eval_tasks=", "envs.0.hold_out=0", "model.device=cuda", f"out={out}"]
        short += ["algorithm.lr=5e-5", "algorithm.lr_warmup=0"]  # so that three steps move the weights
        short.append("sampler.kind=embedded")  # unless the case names another
        command = [*ATOLL, "train", "quickstart", *short, *words.split(), *sys.argv[1:]]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            return False, done.stderr.strip().splitlines()[-1]
        report, lines = ask("report", out), Path(out, "events.jsonl").read_text().splitlines()
    steps = [event for event in map(json.loads, lines) if event["type"] == "step"]
    gap = max(step["gap"]["0"]["mean"] for step in steps if "0" in step["gap"])
    right = report["policy_changed"] and "sampler_gap" not in {finding["code"] for finding in report["findings"]}
    return right, f"{fmean(step['seconds'] for step in steps[1:]):.2f} s a step, gap {gap:.1e}"


def main():
    if not (gpus := torch.cuda.device_count()):
        sys.exit("this PyTorch finds no CUDA GPU")
    print(f"{gpus} × {torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n\n| Overrides | Result |\n|---|---|")
    results = {}
    for words, needed, library in CASES:
        if needed > gpus or (library and not installed(library)):
            told = f"not run: needs {f'{needed} GPUs' if needed > gpus else library}"
        else:
            results[words or "the default"], told = trial(words)
        print(f"| `{words or 'none'}` | {told} |", flush=True)
    conclude(results)


if __name__ == "__main__":
    main()
