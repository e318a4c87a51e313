"""Write tests/fixtures/format-N: a small project and its finished run, which every later version must open and resume.

Run it once for each new format, as `python -m scripts.fixture`. A fixture is never made again.
"""

import json
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from transformers import AutoConfig, AutoModelForImageTextToText

import atoll
from atoll.store.episodes import export_episode
from atoll.store.events import EVENT_LOG, EventLog
from atoll.store.folder import FORMAT, LOCK, RunFolder
from tests.support.seeing import noise, tiny_seer

RECIPE = """out = "run"
steps = 2

[model]
name = "base"
precision = "fp32"

[sampling]
max_tokens = 4

[agent]
max_turns = 1

[algorithm]
tasks_per_step = 2
group_size = 3
lr = 1e-2

[checkpoint]
keep = 1

[eval]
samples = 2

[[envs]]
kind = "answer"
grader = "grader.py:score"
tasks = "train.jsonl"
eval_tasks = "test.jsonl"
"""
GRADER = "def score(task, reply):\n    return sum(reply.encode()) % 5 / 4\n"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
)
REPORTED = ("verdict", "policy_changed", "steps", "before", "after", "gain")
OF_TURNS = ("prompt_ids", "completion_ids", "logprobs", "policy_version", "text")
OF_EPISODES = ("id", "task_id", "group", "split", "step", "status", "failure", "reward", "advantage", "parent", "depth")


def write_project(folder: Path) -> None:
    config = AutoConfig.from_pretrained(tiny_seer(folder / "base"))
    narrow = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
    config.text_config.update(narrow)
    config.vision_config.update(narrow)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder / "base")
    (folder / "base/chat_template.jinja").write_text(TEMPLATE)
    (folder / "recipe.toml").write_text(RECIPE)
    (folder / "grader.py").write_text(GRADER)
    (folder / "picture.png").write_bytes(noise(0, 8, 8).png)
    for name, count in (("train", 6), ("test", 2)):
        rows = [{"prompt": f"{name} {n}"} | ({"image": "picture.png"} if n % 2 else {}) for n in range(count)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def move(folder: Path) -> None:
    """As if it had run in /project."""
    event_log, recipe = folder / "run" / EVENT_LOG, folder / "run/recipe.toml"
    recipe.write_text(recipe.read_text().replace(str(folder), "/project"))
    lines = event_log.read_text().replace(str(folder), "/project").splitlines()
    event_log.unlink()
    again = EventLog(event_log)
    for event in map(json.loads, lines):
        again.append(event["type"], **{key: event[key] for key in event if key not in ("prev", "keyed", "seal")})


def main() -> None:
    if (target := Path(__file__).parents[1] / f"tests/fixtures/format-{FORMAT}").exists():
        sys.exit(f"{target} exists. It stands for what users have on their disks, so it must stay as it is")
    with tempfile.TemporaryDirectory() as scratch:
        write_project(folder := Path(scratch).resolve())
        report = asdict(atoll.train(folder / "recipe.toml"))
        episodes = [
            {key: row[key] for key in OF_EPISODES} | {"turns": [{k: t[k] for k in OF_TURNS} for t in row["turns"]]}
            for row in map(export_episode, RunFolder.open(folder / "run").episodes())
        ]
        expected = {"report": {key: report[key] for key in REPORTED}, "episodes": episodes}
        (folder / "expected.json").write_text(json.dumps(expected) + "\n")
        move(folder)
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns(LOCK, "__pycache__"))


if __name__ == "__main__":
    main()
