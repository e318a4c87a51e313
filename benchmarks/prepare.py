"""`atoll data prepare` on a million rows in verl's layout: under a minute and 2 GB."""

import json
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import conclude

ROWS, CHUNK = 1_000_000, 20_000


def row(rng, number):
    a, b = rng.randrange(10**5), rng.randrange(10**3)
    asked = f"A shop sells {a} apples on Monday and {b} on Tuesday. How many does it sell in all? Think step by step."
    return {
        "data_source": f"set{number % 5}",
        "prompt": [{"role": "user", "content": asked}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": str(a + b)},
        "extra_info": {"split": "train", "index": number},
    }


def measure(command):
    """Seconds, and the most GB that it and its children held together, sampled five times a second."""
    started, peak, process = time.monotonic(), 0, psutil.Popen(command)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
        time.sleep(0.2)
    assert process.wait() == 0
    return time.monotonic() - started, peak / 2**30


def main():
    rng, targets = random.Random(0), {}
    with tempfile.TemporaryDirectory() as folder:
        lines, table = Path(folder, "rows.jsonl"), Path(folder, "rows.parquet")
        schema = pa.Table.from_pylist([row(rng, 0)]).schema
        with lines.open("w") as file, pq.ParquetWriter(table, schema) as writer:
            for start in range(0, ROWS, CHUNK):
                rows = [row(rng, number) for number in range(start, start + CHUNK)]
                file.writelines(json.dumps(each) + "\n" for each in rows)
                writer.write_table(pa.Table.from_pylist(rows))
        for source in (table, lines):
            seconds, peak = measure(
                [sys.executable, "-m", "atoll", "data", "prepare", source, "--out", f"{source}.out"]
            )
            print(f"{source.suffix}, {source.stat().st_size >> 20} MB: {seconds:.0f} s, {peak:.2f} GB")
            targets |= {f"{source.suffix} within 60 s": seconds < 60, f"{source.suffix} under 2 GB": peak < 2}
    conclude(targets)


if __name__ == "__main__":
    main()
