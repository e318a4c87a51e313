"""What the viewer's tests and its benchmark share."""

import shutil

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
