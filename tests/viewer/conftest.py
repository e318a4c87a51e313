"""One real run of a tiny model, a copy of it with a scripted step, and the real command over both."""

import asyncio
import json
import math
import re
import shutil
import subprocess
import sys

import PIL.Image
import pytest
import tomli_w

import atoll
from atoll.cli.commands import report
from atoll.core import evidence
from atoll.gateway.render import ChatSettings, Renderer
from atoll.store.folder import RunFolder
from tests.support.chats import BASH, JSON_CALL, recorded, result, user
from tests.support.parts import require
from tests.support.runs import Project
from tests.support.viewing import MARKUP, PATIENCE_MS, add_step, chromium, show


@pytest.fixture(scope="session")
def root(tmp_path_factory, models):
    project, root = Project(tmp_path_factory.mktemp("project"), models()), tmp_path_factory.mktemp("runs")
    project.tasks([{}] * 4)
    project.hold_out(3)
    (project.folder / "fragile.jsonl").write_text(json.dumps({"id": "brittle", "prompt": "A Vase", "outage": True}))
    [env] = project.values["envs"]
    project.values["envs"] = [env | {"name": "letters"}, env | {"name": "fragile", "tasks": "fragile.jsonl"}]
    project.path.write_text(tomli_w.dumps(project.values))
    project.train(f"out={root}/real", "steps=3", "algorithm.name=sao", "algorithm.critic.warmup_steps=0")

    shutil.copytree(root / "real", root / "more" / "scripted", ignore=shutil.ignore_patterns("checkpoints"))
    with RunFolder.claim(root / "more" / "scripted") as folder:
        start = {key: value for key, value in folder.last("start").items() if key not in ("type", "prev", "keyed")}
        folder.log.append("start", **start | {"signed_envs": ["signed"], "notes": [MARKUP]})
        folder.make_key()
        add_step(folder, [asyncio.run(eventful(Renderer.load(models(), ChatSettings()), folder.key()))])
    return root


async def eventful(renderer, key):
    """A tool call, a screenshot, a compaction, a child and a grandchild. All the text in it is markup."""
    call = JSON_CALL % "cat <b>notes</b>"
    policy, root, _ = recorded(renderer, [call, "delegating", f"so far {MARKUP}", f"naïve 海 {MARKUP}"])
    history = [{"role": "system", "content": "Be brief."}, user(MARKUP)]
    reply = await policy.chat(history, [BASH])
    history += [reply.message, result(reply.tool_calls[0], f"seen {MARKUP}")]
    history += [(await policy.chat(history, [BASH])).message, user("Summarise.")]
    await policy.chat(history, [BASH], kind="summary")
    await policy.chat([user("Go on.")])
    shot = atoll.Image.of(PIL.Image.radial_gradient("L").resize((96, 64)))
    root.turns[1].messages[0]["content"] = [
        {"type": "text", "text": f"seen {MARKUP}"},
        {"type": "image", "image": shot},
    ]
    for turn, advantage in zip(root.turns, (2, -1, 0, 1), strict=True):
        turn.advantages = [advantage] * len(turn.completion_ids)
    vars(root).update(id="root", task_id=MARKUP, prompt=MARKUP, env="signed", reward=1.0, success=True, advantage=0.5)
    for depth, (name, parent) in enumerate({"child": "root", "grandchild": "child"}.items(), 1):
        policy, child, _ = recorded(renderer, [f"the {name} answers"])
        await policy.chat([user(f"task of the {name}")])
        vars(child).update(id=name, prompt=f"task of the {name}", parent=parent, parent_turn=2 - depth, depth=depth)
        root.descendants.append(child)
    root.info = {"evidence": evidence.sign(root, key, reward=1, exit_code=0, output=f"passed {MARKUP}", task_hash="")}
    root.metadata = {MARKUP: {"click": MARKUP, "style": math.nan}, "half": "\ud83d"}
    return root


@pytest.fixture(scope="session")
def url(root):
    with subprocess.Popen([sys.executable, "-m", "atoll", "view", root], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())[0]
        finally:
            process.kill()


@pytest.fixture
def copy(root):
    """`copy(name)` is a run to change, in the served folder."""
    place = root / "copies"

    def copy(name, of="real"):
        return shutil.copytree(root / of, place / name, ignore=shutil.ignore_patterns("checkpoints", "islands"))

    yield copy
    shutil.rmtree(place, ignore_errors=True)


@pytest.fixture(scope="module")
def browser(root):  # after the runs are made, since Playwright keeps an event loop running
    from playwright.sync_api import sync_playwright

    require(chromium(), "Chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium()) as browser:
        yield browser


@pytest.fixture
def page(browser, url):
    """It must raise no error, break none of its own policy, and ask nobody else for anything."""
    with browser.new_page() as page:
        faults = []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on(
            "console", lambda said: "status of 404" in said.text or said.type != "error" or faults.append(said.text)
        )
        page.on("request", lambda asked: asked.url.startswith((url, "file:", "data:")) or faults.append(asked.url))
        yield page
        assert not faults


@pytest.fixture(params=["served", "shared"])
def visit(request, page, url, root, tmp_path):
    def visit(run, tab):
        if request.param == "served":
            show(page, url, f"run={run}")
        else:
            report(str(root / run), html=True, out=tmp_path / "shared.html")
            page.route(f"{url}**", lambda route: route.abort())
            page.goto((tmp_path / "shared.html").as_uri())
        page.get_by_role("link", name=tab, exact=True).click()

    return visit
