"""Tiny mixtures of experts, and routing replay written out by hand as the reference."""

import functools
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch

from tests.support.models import ARCHITECTURES, tiny_model

EXPERTS, K, LAYERS = 8, 2, 3
SIZES = {"num_experts_per_tok": K, "moe_intermediate_size": 16, "num_hidden_layers": LAYERS}
GROUPED = {"n_routed_experts": EXPERTS, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 4, "n_shared_experts": 1}


def of_all(logits, chosen):
    return logits.softmax(-1).gather(1, chosen)


def of_chosen(logits, chosen):
    return logits.gather(1, chosen).softmax(-1)


def sigmoid(logits, chosen):
    scores = logits.sigmoid().gather(1, chosen)
    return 2.5 * scores / scores.sum(-1, keepdim=True)


# For each family, its sizes, and the weights that it gives the chosen experts.
FAMILIES = {
    "qwen3_moe": ({"num_experts": EXPERTS, "mlp_only_layers": [1]}, of_all),
    "qwen3_5_moe_text": (
        ARCHITECTURES["qwen3_5"][1] | {"num_experts": EXPERTS, "shared_expert_intermediate_size": 8},
        of_chosen,
    ),
    "gpt_oss": ({"num_local_experts": EXPERTS}, of_chosen),
    "mixtral": ({"num_local_experts": EXPERTS}, of_chosen),
    "granitemoe": ({"num_local_experts": EXPERTS}, of_chosen),
    "olmoe": ({"num_experts": EXPERTS, "num_key_value_heads": 4}, of_all),
    "deepseek_v2": (GROUPED | LATENT | {"topk_method": "group_limited_greedy"}, of_all),
    "deepseek_v3": (GROUPED | LATENT | {"routed_scaling_factor": 2.5}, sigmoid),
    "glm4_moe": (GROUPED | {"routed_scaling_factor": 2.5}, sigmoid),
}


def mixture(folder, family="qwen3_moe", **overrides):
    return tiny_model(folder, family, **SIZES | FAMILIES[family][0] | overrides)


def run_by_hand(model, ids, experts=None):
    """Return a transformers model's logits with these experts, and its routers' own choices, with zeros for none."""
    own = np.zeros((len(ids), LAYERS, K), dtype=np.int64)

    def route(layer, router, inputs, outputs):
        logits, _, chosen = outputs
        own[:, layer] = chosen.sort().values
        if experts is not None:
            chosen = torch.tensor(experts[: len(ids), layer].astype(np.int64))
            return logits, FAMILIES[model.config.model_type][1](logits, chosen), chosen

    with ExitStack() as stack:
        for index, layer in enumerate(model.model.layers):
            for module in layer.modules():
                if type(module).__name__.endswith("Router"):
                    stack.enter_context(module.register_forward_hook(functools.partial(route, index)))
        return model(torch.tensor([ids]), use_cache=False).logits[0], own


@torch.no_grad()
def own_experts(model, ids):
    return run_by_hand(model, ids[:-1])[1]


def routed(samples):
    """Give arbitrary experts to the samples. Every third has none, and equal prefixes have them equal but in a few."""
    given = []
    for index, sample in enumerate(samples):
        rows = []
        for position in range(len(sample.ids) - 1):
            other_version = index % 4 == 1 and position >= 7
            rng = np.random.default_rng([other_version, *sample.ids[: position + 1]])
            rows.append([rng.permutation(EXPERTS)[:K] for _ in range(LAYERS)])
        experts = np.sort(np.array(rows, dtype=np.uint8))
        given.append(sample if index % 3 == 2 else replace(sample, experts=experts))
    return given


def disagreement(case, samples):
    return case.build().step(samples).disagreement
