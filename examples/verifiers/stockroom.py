"""A small verifiers taskset with one tool. It knows nothing of atoll."""

import re
import zlib

import verifiers.v1 as vf

__all__ = ["Stockroom"]

COLOURS = ("red", "green", "blue", "black", "white", "grey")
THINGS = ("bolts", "hinges", "washers", "brackets", "screws", "hooks", "springs", "clamps")


def in_stock(item):
    return 10 + zlib.crc32(item.strip().lower().encode()) % 90


class Shelves(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def count(self, item: str) -> str:
        """Count how many of an item, such as "yellow nails", are in stock."""
        return f"{in_stock(item)} {item} are in stock."


class Question(vf.TaskData):
    counts: list[int]


class Count(vf.Task[Question]):
    @classmethod
    def toolsets(cls, config):
        return [Shelves(vf.ToolsetConfig())]

    @vf.reward
    async def correct(self, trace) -> float:
        return float(re.findall(r"\d+", trace.last_reply) == [str(count) for count in self.data.counts])


class Stockroom(vf.Taskset[Count]):
    def load(self):
        items = [f"{colour} {thing}" for colour in COLOURS for thing in THINGS]
        for first, second in zip(items, items[9:] + items[:9], strict=True):
            prompt = f"How many {first} and how many {second} are in stock? Give both numbers."
            question = Question(prompt=prompt, counts=[in_stock(first), in_stock(second)])
            yield Count(question, self.config.task)


if __name__ == "__main__":
    Shelves.run()
