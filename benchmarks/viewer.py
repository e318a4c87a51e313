"""How soon `atoll view` shows a run of 100,000 episodes, and how soon its filters and searches answer, in Chromium.

The run is a real one, made longer by storing its steps again. Each opening has a new server and a new browser page, and
on Linux the run's files are first dropped from the page cache.
"""

import argparse
import itertools
import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil
from playwright.sync_api import sync_playwright

from atoll.store.folder import RunFolder
from benchmarks.common import ATOLL, conclude, train
from tests.support.viewing import add_step, chromium

EPISODES = 100_000
FILTERS = {
    "outcome=unsolved": "Filter by outcome",
    "least=1": "Filter by reward",
    "task=copy": "Filter by task",
    "first=500&last=900": "Filter by step",
    "least=0.5&by=group": "Filter by reward, in groups",
    "text=RM": "Search for a command",
    "text=e&words=yes": "Search for a common letter as a whole word",
    "text=n%C3%B6where": "Search for text that no episode has",
}


def lengthen(source, out):
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("checkpoints", "*.safetensors"))
    with RunFolder.claim(out) as folder:
        stored = [*folder.episodes()]
        steps = [[*step] for _, step in itertools.groupby((e for e in stored if e.split == "train"), lambda e: e.step)]
        count, ending = len(stored), [folder.last(kind) for kind in ("publish", "eval", "stop")]

        def again(event, **changes):
            folder.log.append(event["type"], **{k: v for k, v in event.items() if k not in ("type", "seal")} | changes)

        for step in itertools.cycle(steps):
            add_step(folder, [replace(episode, id=f"{count}.{n}") for n, episode in enumerate(step)])
            again(ending[0], step=(last := folder.last("step")["step"]))
            if (count := count + len(step)) >= EPISODES:
                break
        held_out = [episode for episode in stored if (episode.split, episode.step) == ("eval", ending[1]["step"])]
        again(ending[1], step=last, **folder.write_episodes("eval-last", held_out))
        again(ending[2])
    size = sum(file.stat().st_size for file in out.glob("episodes/*"))
    print(f"{count + len(held_out):,} episodes in {last:,} steps, {size / 1e6:.0f} MB")
    return count + len(held_out)


@contextmanager
def cold(browser, out):
    """Yields a blank page, when the command was started, its address and its process."""
    for file in out.rglob("*.json*") if hasattr(os, "posix_fadvise") else ():
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with browser.new_page() as page:
        page.set_default_timeout(300_000)
        started = time.monotonic()
        with subprocess.Popen([*ATOLL, "view", out], stdout=subprocess.PIPE, text=True) as process:
            try:
                yield page, started, re.search(r"http\S+", process.stdout.readline())[0], process
            finally:
                process.kill()


def until(page, condition, started):
    page.evaluate(f"new Promise(function look(done) {{ ({condition}) ? done() : setTimeout(look, 5, done) }})")
    return time.monotonic() - started


def cpu_seconds(process):
    """The server's CPU time so far. Unlike the time on the clock, it depends little on the machine's other work."""
    times = psutil.Process(process.pid).cpu_times()
    return times.user + times.system


def measure(browser, out, count):
    def opening(where, selector):
        with cold(browser, out) as (page, started, url, process):
            page.goto(url + where)
            return until(page, f"document.querySelector('{selector}')", started), cpu_seconds(process)

    times = {}
    for name, place in {"verdict and curves": ("", "figure"), "first transcript": ("#tab=episodes", ".tokens")}.items():
        each, costs = zip(*(opening(*place) for _ in range(3)), strict=True)
        listed = ", ".join(f"{seconds:.2f}" for seconds in each)
        print(f"From the command to the {name}: {listed} s, {median(costs):.2f} CPU s")
        times[name] = median(each)

    tally = "document.querySelector('.tally b')?.textContent"
    everything = f"{tally} === '{count:,} episodes'"
    narrowed = f"{tally} && !({everything}) && !document.querySelector('.tally').textContent.includes('so far')"
    with cold(browser, out) as (page, started, url, process):
        page.goto(f"{url}#tab=episodes&text=RM")
        first = until(page, "document.querySelector('.row mark')", started)
        seconds = until(page, narrowed, started)
        cost = f"{cpu_seconds(process):.1f} CPU s"
        print(f"From the command to a search's first match: {first:.1f} s, and to its last: {seconds:.1f} s, {cost}")
    with cold(browser, out) as (page, started, url, process):
        page.goto(f"{url}#tab=episodes")
        seconds = until(page, everything, started)
        print(f"Every episode has been read after {seconds:.1f} s, {cpu_seconds(process):.1f} CPU s")
        filters = {}
        for query, name in FILTERS.items():
            started, used = time.monotonic(), cpu_seconds(process)
            page.goto(f"{url}#tab=episodes&{query}")
            filters[name] = until(page, narrowed, started)
            print(f"{name}: {filters[name]:.2f} s, {cpu_seconds(process) - used:.2f} CPU s, {page.evaluate(tally)}")
            page.goto(f"{url}#tab=episodes")
            until(page, everything, started)
        print(f"The server then holds {psutil.Process(process.pid).memory_info().rss / 1e6:.0f} MB")
    return {f"the {name} in under 2 s": seconds < 2 for name, seconds in times.items()} | {
        "each filter and search in under 1 s": max(filters.values()) < 1
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", help="a finished quickstart; by default one is trained for two steps")
    source = parser.parse_args().run
    with tempfile.TemporaryDirectory() as scratch:
        if not source:
            train("quickstart", source := Path(scratch, "short"), "steps=2")
        count = lengthen(source, out := Path(scratch, "long"))
        with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium()) as browser:
            targets = measure(browser, out, count)
    conclude(targets)
