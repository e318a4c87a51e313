"""A recursive agent on the openai SDK: children find the largest number of each half, and the root decides."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

QUESTION = "Reply with the largest of these numbers: "


def numbers(text):
    return [int(number) for number in re.findall(r"[0-9]{1,9}", text)]


def ask(client, some):
    messages = [{"role": "user", "content": QUESTION + ", ".join(map(str, some))}]
    return client.chat.completions.create(model="policy", messages=messages).choices[0].message.content or ""


def post(client, route, **body):
    return client.post(f"/episode/{route}", body=body, cast_to=object)


def delegate(half):
    opened = post(root, "delegate", prompt=f"The largest of {half}")
    child = root.with_options(api_key=opened["api_key"])  # calls with this key are the child's turns
    found = numbers(ask(child, half))[-1:]
    post(child, "annotate", success=found == [max(half)], metadata={"half": half})
    post(child, "finish")
    return found


root = openai.OpenAI()  # reads OPENAI_BASE_URL and OPENAI_API_KEY
given = numbers(json.loads(Path(os.environ["ATOLL_TASK"]).read_text())["prompt"])
with ThreadPoolExecutor() as pool:
    first, second = pool.map(delegate, [given[: len(given) // 2], given[len(given) // 2 :]])
ask(root, first + second)
