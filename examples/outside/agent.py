"""An agent that knows nothing of training. It uses the openai SDK, and runs its commands in the episode's sandbox."""

import json
import os
from pathlib import Path

import openai

task = json.loads(Path(os.environ["ATOLL_TASK"]).read_text())
client = openai.OpenAI()  # reads OPENAI_BASE_URL and OPENAI_API_KEY
messages = task["messages"]

for _ in range(2):
    reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message.content or ""
    if reply.strip() in ("", "exit"):
        break
    result = client.post("/episode/run", body={"command": reply}, cast_to=object)
    messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": result["output"] or "(done)"}]
