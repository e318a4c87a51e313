"""Tiny random models that see, with their families' real chat templates, and transformers itself as the reference."""

import json
import random
from pathlib import Path

import PIL.Image

from atoll.core.images import Image, content
from atoll.core.records import Sample
from atoll.core.vision import OPTIONAL_VISION, TILED, VisionSettings
from atoll.gateway.render import ChatSettings, Renderer
from tests.support.chats import TEMPLATES

TILES = ["<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
TILES += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
GRID = ["<|im_end|>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 16, "patch_size": 4}
_QWEN = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32, "patch_size": 4}
_QWEN3 = _QWEN | {"num_position_embeddings": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
_HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
# The template, and what the vision and text configurations need.
SEERS = {
    "idefics3": ("smolvlm", _SIGLIP, {"model_type": "llama"}),
    "smolvlm": ("smolvlm_v2", _SIGLIP, {"model_type": "llama"}),
    "qwen2_vl": ("qwen2_5_vl", {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}, {}),
    "qwen2_5_vl": ("qwen2_5_vl", _QWEN | {"window_size": 16, "fullatt_block_indexes": [1]}, {}),
    "qwen3_vl": ("qwen3_vl", _QWEN3 | {"deepstack_visual_indexes": [0]}, {}),
    "qwen3_vl_moe": ("qwen3_vl", _QWEN3 | {"deepstack_visual_indexes": [0]}, _EXPERTS),
    "qwen3_5": ("qwen3_5_think", _QWEN3, _HYBRID),
    "qwen3_5_moe": ("qwen3_5_think", _QWEN3, _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16}),
}


def tiny_seer(folder, arch="idefics3") -> Path:
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

    (template, vision, text), tiled = SEERS[arch], arch in TILED
    backend = Tokenizer(models.BPE({each: n for n, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*(special := TILES if tiled else GRID), "<|im_start|>"])
    source = (TEMPLATES / f"{template}.jinja").read_text()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special[0], chat_template=source).save_pretrained(
        folder
    )

    text = text | {"vocab_size": backend.get_vocab_size(), "hidden_size": 32, "intermediate_size": 64, "head_dim": 16}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
    text.setdefault("num_hidden_layers", 2)
    text |= {"max_position_embeddings": 4096, "bos_token_id": 0, "eos_token_id": 256, "pad_token_id": 0}
    if tiled:
        own = {"scale_factor": 2, "pad_token_id": 0, "initializer_range": 0.1}
        name = "Idefics3" if arch == "idefics3" else "SmolVLM"
        processor = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
        whole = {"image_seq_len": 4, "processor_class": f"{name}Processor"}
        Path(folder, "processor_config.json").write_text(json.dumps(whole))
    else:
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
        text |= {"rope_parameters": rope}
        own, name = {"video_token_id": 258, "vision_start_token_id": 259, "vision_end_token_id": 260}, "Qwen2VL"
        processor = {"min_pixels": 16 * 16, "max_pixels": 48 * 48, "patch_size": 4, "merge_size": 2}
    processor["image_processor_type"] = f"{name}ImageProcessor"
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    vision = vision | {"initializer_range": 0.1}
    config = AutoConfig.for_model(arch, vision_config=vision, text_config=text, image_token_id=257, **own)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return Path(folder)


def table(arch, **keys):
    return VisionSettings(**keys) if keys or arch in OPTIONAL_VISION else None


def seeing(folder, vision=None, **chat):
    return Renderer.load(folder, ChatSettings(**chat), vision)


def noise(seed, width=40, height=16):
    return Image.of(PIL.Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(3 * width * height)))


def says(*parts, role="user"):
    return {"role": role, "content": content(parts)}


def prompt(renderer, *parts):
    """The ids and images of one message."""
    ids = renderer.encode(renderer.render([says(*parts)]))
    return ids, tuple(renderer.locate_images(ids, [says(*parts)]))


def gallery(renderer):
    """Groups whose ids are equal and whose images are not, one with two images, and one with none."""
    rng, samples = random.Random(0), []
    for parts in ([noise(0), "a"], [noise(1), "a"], [noise(0), "a", noise(2, 16, 30)], ["a"]):
        ids, images = prompt(renderer, *parts)
        for reply in ([5, 6, 7], [5, 8]):
            places, each = list(range(len(ids), len(ids) + len(reply))), len(reply)
            targets = [rng.uniform(-1, 1)] * each
            samples.append(Sample(ids + reply, places, [-5.5] * each, targets, [0] * each, images=images))
    return samples


class Reference:
    """transformers' own image processor and forward pass, on one whole sequence."""

    def __init__(self, folder):
        import torch
        from transformers import AutoModelForImageTextToText
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
        self.processor = AutoImageProcessor.from_pretrained(folder, backend="pil")

    def logprobs(self, ids, images, positions):
        import torch

        given, inputs = torch.tensor([ids[:-1]]), {}
        if images:
            inputs = dict(self.processor(images=[[shown.image.pixels() for shown in images]], return_tensors="pt"))
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (given == self.model.config.image_token_id).int()
        self.model.base_model.rope_deltas = None
        logprobs = self.model(input_ids=given, use_cache=False, **inputs).logits[0].log_softmax(-1)
        return logprobs[[p - 1 for p in positions], [ids[p] for p in positions]]
