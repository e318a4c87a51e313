"""Add a release of Terminal-Bench to the tasks that atoll knows: python scripts/canary.py FOLDER_OF_ITS_TASKS

It stores each task's name and a few hashes of its instruction, and none of the text.
"""

import json
import sys
from pathlib import Path

import yaml

from atoll.envs.harbor.canary import FINGERPRINT_SIZE, KNOWN, phrases


def instruction(task: Path) -> str:
    if (task / "instruction.md").is_file():
        return (task / "instruction.md").read_text()
    return yaml.safe_load((task / "task.yaml").read_text())["instruction"]  # the format of its first release


known = json.loads(KNOWN.read_text())
for task in filter(Path.is_dir, Path(sys.argv[1]).iterdir()):
    # The smallest hashes are a random sample of the phrases, and an edit to the text leaves most of them in it.
    known[task.name] = sorted(phrases(instruction(task)))[:FINGERPRINT_SIZE]
lines = [f"{json.dumps(name)}: {json.dumps(known[name])}" for name in sorted(known)]
KNOWN.write_text("{\n" + ",\n".join(lines) + "\n}\n")
