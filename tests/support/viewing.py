"""What the viewer's tests and its benchmark share."""

import shutil
import time
from pathlib import Path

import httpx

from atoll.report.rollout_metrics import summarise

MARKUP = '</script><img src=x onerror="document.title=1"><!--<script>&amp;'
PATIENCE_MS = 120_000


def expect(what):
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE_MS)
    return expect(what)


def show(page, url, place):
    """Once every event log has been read, so that no list is drawn again under a click."""
    while not all("stamp" in run for run in httpx.get(f"{url}runs", timeout=None).json()):
        pass
    page.goto(f"{url}#{place}")


def chromium():
    from atoll.envs.browser.chromium import PROGRAMS

    return next(filter(None, map(shutil.which, PROGRAMS)), None)


def add_step(folder, episodes):
    """One more step, with these episodes, and otherwise as the last."""
    last = folder.last("step")
    step, facts = last["step"] + 1, {k: v for k, v in last.items() if k not in ("type", "time", "prev", "images")}
    for episode in episodes:
        episode.step = step
    stored = folder.write_episodes(f"train-{step:08d}", episodes)
    folder.log.append("step", **facts | summarise(episodes) | stored | {"step": step})


def settled(page):
    """Wait until the page has drawn the place in its address, and has scrolled there."""
    # The page's policy forbids the eval that `wait_for_function` needs.
    is_drawn = "() => arrival === null && address === link({ run: view.name, tab: view.tab, ...state() })"
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while not page.evaluate(is_drawn):
        assert time.monotonic() < deadline
        page.wait_for_timeout(20)


def illegible(page):
    """What is hard to read on the page as it is now, in either theme, on a desk or on a phone."""
    script, size, faults = Path(__file__).with_name("legibility.js").read_text(), page.viewport_size, []
    for scheme, width in [("light", 1280), ("dark", 360)]:
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 720})
        found = page.evaluate(script)
        assert found["texts"] > 5
        faults += [f"{scheme}, {width} wide: {fault}" for fault in found["faults"]]
    page.set_viewport_size(size)
    return faults
