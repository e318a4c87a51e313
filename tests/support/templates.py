"""Every chat template that trl ships, over a small tokenizer that has a token for each tag in the template."""
# ruff: noqa: RUF001

import json
import re
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer

from atoll.gateway.render import ChatSettings, Renderer
from tests.support.chats import _ROOT, _TAGS, TEMPLATES, _vocabulary

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
_CONTROL = re.compile(
    r"""<[|｜][\w▁"]+[|｜]?>|<\w+\|>|｜DSML｜|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</s>|</?function_calls>"""
)
# These are the end tokens that a model's generation_config.json names, where a template does not show that they are.
_END_TOKENS = {"olmo3": "<|im_end|>", "laguna": "</assistant>", "glm": "<|observation|>"}


@cache
def load(name):
    source = (TEMPLATES / f"{name}.jinja").read_text()
    ends = ["<eos>", *(token for family, token in _END_TOKENS.items() if name.startswith(family))]
    tokenizer = Tokenizer.from_str(_vocabulary())
    tokenizer.add_special_tokens(["<bos>", "<eos>"])
    # As in DeepSeek's tokenizer, the tokens with wide bars are not flagged as special.
    control = sorted(set(_CONTROL.findall(source)))
    tokenizer.add_special_tokens([token for token in control if "｜" not in token])
    tokenizer.add_tokens([*control, *_TAGS, *ends])
    folder = Path(_ROOT.name) / f"trl-{name}"
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(source)
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>", "eos_token": "<eos>"}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [*map(tokenizer.token_to_id, ends)]}))
    switches = {"enable_thinking": True} if "enable_thinking" in source else {}
    return Renderer.load(folder, ChatSettings(options=switches))
