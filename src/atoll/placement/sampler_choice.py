"""Replace `sampler.kind = "auto"` with the fastest sampler that is installed and can serve the recipe.

A default must not stop a run. So a server is chosen only where nothing is known that could keep it from working.
"""

import re
import shutil
from dataclasses import replace
from typing import Any, NamedTuple

import psutil

from atoll.config.model_rules import check_images, check_model
from atoll.config.plan import Plan
from atoll.core.errors import UserError
from atoll.core.vision import read_json
from atoll.sample.programs import find_program, installed_version
from atoll.sample.settings import SamplerSettings


class Engine(NamedTuple):
    title: str
    oldest: tuple[int, int]  # the first version with the routes that atoll uses


ENGINES = {"vllm": Engine("vLLM", (0, 35)), "sglang": Engine("SGLang", (1, 0))}  # in the order of preference
# Both engines implement these.
ARCHITECTURES = re.compile(
    r"(Llama|Mistral|Mixtral|Granite|Phi3|Glm4Moe|Qwen[23](Moe)?|Qwen3Next)ForCausalLM"
    r"|(Qwen3_5(Moe)?|Qwen2VL|Qwen2_5_VL|Qwen3VL(Moe)?)ForConditionalGeneration"
)
HEAD_SIZES = (64, 96, 128, 256)  # the engines' attention kernels have these
LORA_TARGET = re.compile(r"(self_attn\.|mlp\.)?(q|k|v|o|gate|up|down)_proj")
MAX_LORA_RANK = 512
GPU_SHARE = 0.7  # of a GPU's memory, for the weights and one full context. The rest is for the server's passes.


class Gpus(NamedTuple):
    """This machine's CUDA devices. The sizes are those of the first."""

    number: int
    memory: int  # in bytes
    has_bf16: bool


def choose_sampler(plan: Plan, earlier_kind: str | None = None) -> Plan:
    """Return the plan with its sampler decided. `earlier_kind` is that of the run that this one resumes."""
    recipe = plan.recipe
    if recipe.sampler.kind != "auto":
        return plan
    embedded = _with_sampler(plan, recipe.sampler.model_copy(update={"kind": "embedded"}))
    if recipe.tinker or recipe.repeatable or recipe.model.device in ("cpu", "mps") or not _samples(plan):
        return embedded
    if recipe.cluster and recipe.cluster.address:
        return _noted(embedded, "embedded, since what the cluster's nodes have is not known here: set sampler.kind")
    kinds = [kind for kind in ENGINES if find_program(kind)]
    gpus = find_gpus() if kinds or shutil.which("nvidia-smi") else None  # a machine with neither is spared the import
    if not gpus:
        return embedded
    if earlier_kind == "embedded":
        return _noted(embedded, "embedded, as earlier in this run: set sampler.kind to change it")

    reason = "neither vLLM nor SGLang is installed"
    for kind in sorted(kinds, key=lambda kind: kind != earlier_kind):
        # In a synchronous run the two would only wait for each other on separate GPUs.
        shares_gpu = not recipe.max_lag and recipe.sampler.replicas <= recipe.learner_ranks
        served = _with_sampler(plan, recipe.sampler.model_copy(update={"kind": kind, "shares_gpu": shares_gpu}))
        obstacle = _old_version(kind) or _recipe_obstacle(served) or _model_obstacle(served)
        obstacle = obstacle or _machine_obstacle(served, gpus)
        if not obstacle:
            where = "in turns with the learner on its GPU" if shares_gpu else "on a GPU of its own"
            undo = 'sampler.kind = "embedded" does without it'
            return _noted(served, f"{ENGINES[kind].title}, which is installed, {where}; {undo}")
        reason = obstacle
    return _noted(embedded, f"embedded, since {reason}")


def find_gpus() -> Gpus | None:
    import torch

    if not torch.cuda.is_available():
        return None
    first = torch.cuda.get_device_properties(0)
    return Gpus(torch.cuda.device_count(), first.total_memory, has_bf16=first.major >= 8)


def _with_sampler(plan: Plan, settings: SamplerSettings) -> Plan:
    return replace(plan, recipe=plan.recipe.model_copy(update={"sampler": settings}))


def _noted(plan: Plan, note: str) -> Plan:
    return replace(plan, sampler_note=note)


def _samples(plan: Plan) -> bool:
    """Return False for a run that learns from files, which a server would only slow down."""
    tasks = plan.tasks["train"] or plan.tasks["eval"]
    return any(not plan.recipe.envs[index].has_episodes for index in {index for index, _ in tasks})


def _old_version(kind: str) -> str | None:
    engine = ENGINES[kind]
    program = find_program(kind)
    version = installed_version(kind, program) if program else None
    if not version:
        return f"the version of the installed {engine.title} cannot be read"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < engine.oldest:
        return f"{engine.title} {version} is older than {'.'.join(map(str, engine.oldest))}"
    return None


def _recipe_obstacle(plan: Plan) -> str | None:
    recipe, lora = plan.recipe, plan.recipe.lora
    targets = lora.targets if lora else None
    has_usual_targets = all(LORA_TARGET.fullmatch(target) for target in targets or ())
    obstacles = {
        "sampling.cache_mb is for that sampler": recipe.sampling.cache_mb,
        "a server may be unable to give the experts for sampling.routing_replay": recipe.sampling.routing_replay,
        "[eval.sampler] is set: set sampler.kind too": recipe.eval.sampler,
        "the servers' kernels are made for bf16": recipe.model.precision == "fp32",
        "a server may be unable to load an adapter with these lora.targets": not has_usual_targets,
        f"a server takes no lora.rank over {MAX_LORA_RANK}": lora and lora.rank > MAX_LORA_RANK,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def _model_obstacle(plan: Plan) -> str | None:
    try:
        check_model(plan.recipe, plan.model)
        check_images(plan.recipe, plan.renderer, plan.teacher, [])
    except UserError as error:
        return str(error).partition(": use")[0]
    architecture = (read_json(plan.model / "config.json").get("architectures") or ["this model"])[0]
    if not ARCHITECTURES.fullmatch(architecture) or _head_size(plan) not in HEAD_SIZES:
        return f"atoll does not know that a server can run {architecture} at this size: set sampler.kind to try one"
    return None


def _machine_obstacle(plan: Plan, gpus: Gpus) -> str | None:
    from atoll.model.size import count

    recipe = plan.recipe
    islands_here = recipe.island_count if recipe.islands and recipe.islands.index is None else 1
    needed = recipe.gpus_needed * islands_here
    if not gpus.has_bf16:
        return "the servers' kernels are made for bf16, which this GPU lacks"
    if needed > gpus.number:
        return f"with a server the run would need {needed} GPUs, and this machine has {gpus.number}"
    parameters, trained = count(plan.model, recipe.lora, recipe.vision, recipe.model.frozen_share)
    if 2 * (parameters + _cache_values_per_token(plan) * plan.context) > GPU_SHARE * gpus.memory:
        return f"a server needs memory for a context of {plan.context} tokens at its start: lower sampling.context"
    if recipe.sampler.shares_gpu:
        # The host then keeps each model's optimizer in fp32, and the weights of whichever side is off the GPU.
        trained_models = 2 if recipe.critic_method else 1
        optimizers = 16 * trained * trained_models if plan.tasks["train"] else 0
        copies = trained_models + recipe.algorithm.needs_reference + recipe.sampler.replicas
        host_bytes = (optimizers + 2 * parameters * copies) * islands_here
        if host_bytes > psutil.virtual_memory().available:
            return f"sharing the GPU with a server would take {host_bytes / 1e9:.0f} GB of the host's memory"
    return None


def _text_config(plan: Plan) -> dict[str, Any]:
    config = read_json(plan.model / "config.json")
    return config.get("text_config") or config


def _head_size(plan: Plan) -> int:
    config = _text_config(plan)
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _cache_values_per_token(plan: Plan) -> int:
    config = _text_config(plan)
    layers = config["num_hidden_layers"] - (config.get("layer_types") or []).count("linear_attention")
    return 2 * layers * (config.get("num_key_value_heads") or config["num_attention_heads"]) * _head_size(plan)
