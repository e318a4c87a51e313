"""Write small tasks in Harbor's format, easy enough that a 135M model solves some: python tasks.py FOLDER"""

import sys
from pathlib import Path

# What to do, how to do it, and how to tell.
JOBS = {
    "file": ("create an empty file named {name}.txt", "touch {name}.txt", "[ -f {name}.txt ] && [ ! -s {name}.txt ]"),
    "folder": ("create a directory named {name}", "mkdir {name}", "[ -d {name} ]"),
    "word": ('write "{name}" to word.txt', "echo {name} >word.txt", '[ "$(cat word.txt)" = {name} ]'),
    "copy": ("copy /etc/passwd to {name}.txt", "cp /etc/passwd {name}.txt", "cmp -s /etc/passwd {name}.txt"),
}
NAMES = {
    "train": "apple river stone cloud tiger lemon piano maple",
    "held-out": "candle forest window castle dragon engine",
}
CONFIG = """[environment]
docker_image = "debian:bookworm-slim"
workdir = "/srv"
cpus = 0.25
memory_mb = 128
network_mode = "no-network"
"""

for split, names in NAMES.items():
    for name in names.split():
        for job, texts in JOBS.items():
            ask, solution, check = (text.format(name=name) for text in texts)
            files = {
                "instruction.md": f"Write a Linux command to {ask}.\n",
                "task.toml": CONFIG,
                "solution/solve.sh": f"#!/bin/bash\ncd /srv && {solution}\n",
                "tests/test.sh": f"#!/bin/bash\ncd /srv && {check}\necho $(($? == 0)) >/logs/verifier/reward.txt\n",
            }
            task = Path(sys.argv[1], split, f"{job}-{name}")
            for folder in ("environment", "solution", "tests"):
                (task / folder).mkdir(parents=True, exist_ok=True)
            for file, text in files.items():
                (task / file).write_text(text)
