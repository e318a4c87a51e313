"""Models of real shapes with random weights, and their tokenizer, made with no network."""

import shutil
from dataclasses import dataclass, field

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BYTES_VOCABULARY = len(SPECIAL) + 256
COMMON = {"max_position_embeddings": 32768, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@dataclass(frozen=True)
class Shape:
    title: str
    kind: str  # transformers' name for the architecture
    sizes: dict
    overrides: dict = field(default_factory=dict)  # of the recipe


def _sizes(vocabulary, layers, hidden, intermediate, heads, key_heads, head_size, tied=True):
    return {
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_size,
        "tie_word_embeddings": tied,
    }


def _linear(key_heads, value_heads, head_size):
    counts = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return counts | {"linear_key_head_dim": head_size, "linear_value_head_dim": head_size}


def _experts(count, active, intermediate):
    return {"num_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": intermediate}


LORA = {"lora.rank": 16, "learner.gradient_checkpointing": True}
# This one is the same in a rehearsal. It is small enough to learn from nothing in a few steps.
TINY = Shape("a tiny Qwen3", "qwen3", _sizes(BYTES_VOCABULARY, 2, 64, 128, 2, 1, 32) | {"initializer_range": 0.05})
REAL = {
    "dense": Shape("Qwen3-0.6B", "qwen3", _sizes(151936, 28, 1024, 3072, 16, 8, 128)),
    "hybrid": Shape("Qwen3.5-0.8B", "qwen3_5_text", _sizes(248320, 24, 1024, 3584, 8, 2, 256) | _linear(16, 16, 128)),
    "mixture": Shape(
        "a mixture of 1.7B", "qwen3_moe", _sizes(151936, 8, 2048, 6144, 32, 4, 128) | _experts(32, 8, 768)
    ),
    "large": Shape("Qwen3-8B with LoRA", "qwen3", _sizes(151936, 36, 4096, 12288, 32, 8, 128, tied=False), LORA),
    "tiny": TINY,
}
# The vocabulary is no multiple of 32, so the CPU kernels stay out, and PyTorch's layers run as they do on a GPU.
_SMALL = _sizes(1001, 2, 64, 128, 2, 1, 32) | {"initializer_range": 0.1}
REHEARSED = {
    "dense": Shape("dense", "qwen3", _SMALL),
    "hybrid": Shape("hybrid", "qwen3_5_text", _SMALL | _linear(2, 4, 16) | {"num_hidden_layers": 4}),
    "mixture": Shape("mixture", "qwen3_moe", _SMALL | _experts(4, 2, 32)),
    "large": Shape("with LoRA", "qwen3", _SMALL | {"tie_word_embeddings": False}, LORA),
    "tiny": TINY,
}


def make_tokenizer(size):
    """Each byte of a text is one token. The other ids are made-up words, so that whatever is sampled can be decoded."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"w{number}" for number in range(len(tokens), size)]
    backend = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=SPECIAL[2], pad_token=SPECIAL[0], chat_template=TEMPLATE
    )


def write_model(shape, folder, device, seed):
    """Write the model to `folder` in bf16, unless an earlier section has."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if folder.exists():
        return
    draft = folder.with_suffix(".draft")  # a section may be stopped while it writes
    shutil.rmtree(draft, ignore_errors=True)
    torch.manual_seed(seed)
    config = AutoConfig.for_model(shape.kind, **COMMON | shape.sizes)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(draft, max_shard_size="4GB")
    make_tokenizer(config.vocab_size).save_pretrained(draft)
    draft.rename(folder)
