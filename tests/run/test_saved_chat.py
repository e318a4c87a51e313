"""A saved model chats in transformers as it was trained to."""

import json
import shutil

import pytest
import tomli_w
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from atoll.model.chat_files import write_stop_ids, write_template
from tests.support.models import tiny_model

# It ends a reply with a token that the base model does not stop at.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def chat(folder, **options):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder, **options)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.eos_token == "<|endoftext|>"
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=12)[0])


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_it_has_the_template_and_stops_at_its_end_token(project, lora):
    (project.folder / "chat.jinja").write_text(TEMPLATE)
    (project.folder / "rows.jsonl").write_text(json.dumps({"prompt": "Hi", "completion": "ok"}))
    recipe = {
        "out": "run",
        "steps": 30,
        "model": {"name": str(tiny_model(project.folder / "base")), "precision": "fp32"},
        "chat": {"template": "chat.jinja"},
        "algorithm": {"name": "sft", "tasks_per_step": 1, "lr": 1e-2},
        "envs": [{"kind": "file", "tasks": "rows.jsonl"}],
    }
    project.path.write_text(tomli_w.dumps(recipe | ({"lora": {"rank": 8, "merge": True}} if lora else {})))
    project.train()

    expected = "user: Hi<|endoftext|>assistant: ok<|endoftext|>"
    assert chat(project.out / ("merged" if lora else "model")) == expected
    if lora:  # transformers takes an adapter's generation settings from the base model, unless it is given them
        adapter = project.out / "model"
        assert chat(adapter, generation_config=GenerationConfig.from_pretrained(adapter)) == expected


def test_no_copy_of_the_old_template_is_left_and_an_eos_token_that_the_new_one_writes_stays(models, tmp_path):
    folder = shutil.copytree(models(), tmp_path / "model")
    for name in ("tokenizer_config.json", "chat_template.json"):
        settings = json.loads((models() / "tokenizer_config.json").read_text())
        (folder / name).write_text(json.dumps(settings | {"chat_template": "the old one"}))
    write_template(folder, TEMPLATE + "{{ eos_token }}", "<|endoftext|>")
    assert not any("the old one" in file.read_text() for file in folder.glob("*.json"))
    assert AutoTokenizer.from_pretrained(folder).eos_token == "<|im_end|>"


def test_stop_ids_are_added_to_those_of_a_model_with_no_generation_config(models, tmp_path):
    write_stop_ids(tmp_path, [2], models())
    assert not list(tmp_path.iterdir())
    write_stop_ids(tmp_path, [0], models())
    settings = GenerationConfig.from_pretrained(tmp_path)
    assert (settings.eos_token_id, settings.bos_token_id) == ([0, 2], 1)
