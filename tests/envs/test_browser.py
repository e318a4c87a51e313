"""A real Chromium, against folders and loopback servers that these tests set up."""

import asyncio
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import pytest_asyncio

from atoll.config.load import load
from atoll.core.errors import EpisodeFailure
from atoll.core.images import images_of
from atoll.core.records import Task
from atoll.envs.base import Context
from atoll.envs.browser.actions import ASK
from atoll.envs.browser.chromium import PROGRAMS
from atoll.envs.browser.window import OFF_SITE
from atoll.recipes import clicks
from atoll.recipes.shop.browser import BrowserWithShopSettings
from tests.support.parts import require
from tests.support.shoppers import EPISODE, click, in_browser

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browsing():
    require(any(map(shutil.which, PROGRAMS)), "Chromium")
    async with BrowserWithShopSettings(site="shop").start(Context(1)) as started:
        yield started


@pytest.fixture
def visit(browsing, monkeypatch):
    monkeypatch.setattr("atoll.envs.browser.window.QUIET_SECONDS", 60)  # however busy the machine is
    monkeypatch.setattr("atoll.envs.browser.window.PAGE_SECONDS", 200)

    def opened(site, row=None, **keys):
        settings = BrowserWithShopSettings(**{"site": str(site), "viewport": (400, 300)} | keys)
        return settings.environment_in(browsing.chromium).open(Task("t", "Do it.", {"check": "true"} | (row or {})))

    return opened


class Server(ThreadingHTTPServer):
    """Serves `pages`, where one that starts with "http" is a redirect, and notes every connection."""

    def __init__(self):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(handler):
                self.asked.append((handler.path, handler.headers["Cookie"]))
                page = self.pages.get(handler.path, "")
                if page is not None:
                    handler.send_response(302 if page.startswith("http") else 200)
                    handler.send_header(
                        *("Location", page) if page.startswith("http") else ("Content-Type", "text/html")
                    )
                    handler.end_headers()
                    handler.wfile.write(page.encode())

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.pages, self.asked, self.connections = f"http://127.0.0.1:{self.server_port}", {}, [], 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def verify_request(self, *_):
        self.connections += 1
        return True


@pytest.fixture
def servers():
    with Server() as site, Server() as other:
        yield site, other
        site.shutdown(), other.shutdown()


@pytest.mark.parametrize("coordinates", ["pixels", 1000])
async def test_every_action_on_a_folder_of_pages(visit, tmp_path, coordinates):
    (tmp_path / "form").mkdir()
    (tmp_path / "form/index.html").write_text(
        '<form action="sent.html"><input name="q" value="old" style="position: absolute; left: 300px; top: 200px; '
        'width: 20px"><select name="n"><option>1<option id="two">2</select></form>'
    )
    (tmp_path / "form/sent.html").write_text(
        '<body style="margin: 0"><div style="height: 300px"></div><div style="height: 900px; background: #00f" '
        "onclick=\"window.at = [event.clientX, event.clientY]; window.sure = confirm('Sure?')\"></div>"
    )
    check = """answer => new URLSearchParams(location.search).get('q') == 'né [1] <b>'
        && location.search.endsWith('n=2') && scrollY == 225 && at == '100,150' && sure && answer == '42'"""
    async with visit(tmp_path, {"start": "form", "check": check}, coordinates=coordinates) as session:
        (first,) = images_of(session.messages[-1]["content"])
        assert (first.width, first.height) == (400, 300)
        for selector in ("select", "#two", "input"):
            await click(session, selector)
        await session.act("key[ctrl+A]")
        await session.act("type[né [1] <b>]")
        before = (await session.act("key[enter]")).images[0].pixels()
        after = (await session.act("scroll[down]")).images[0].pixels()
        assert (before.getpixel((100, 150)), after.getpixel((100, 150))) == ((255, 255, 255), (0, 0, 255))
        point = {"x": 100, "y": 150} if coordinates == "pixels" else {"x": 250, "y": 500}
        assert (await session.call("click", point)).text == f"A dialog was accepted: Sure?\n{ASK}"
        for reply in ("click[1001, 5]", "key[Control+Nope]", "scroll[in]", "click[here]"):
            assert (await session.act(reply)).text.startswith("error")
        assert (await session.grade("41", EPISODE)).reward == 0
        assert (await session.act("done[42]")).done
        assert (await session.grade("done[42]", EPISODE)).reward == 1


async def test_an_episode_reaches_only_its_site(visit, servers, tmp_path):
    site, other = servers
    (tmp_path / "secret.txt").write_text("secret")
    ways = {"link": other.url, "redirect": "/away", "file": (tmp_path / "secret.txt").as_uri()}
    site.pages = {
        "/": "".join(
            f'<a id="{name}" href="{url}">go</a> <a id="new-{name}" href="{url}" target="_blank">go</a> '
            for name, url in ways.items()
        )
        + f'<link rel="preconnect" href="{other.url}"><img src="{other.url}/img"><iframe src="/away"></iframe>',
        "/away": f"{other.url}/redirected",
    }
    tries = """async ([other, stun]) => {
        const socket = url => new Promise(done => { new WebSocket(url.replace('http', 'ws') + '/ws').onclose = done })
        const worker = new Worker(URL.createObjectURL(new Blob([`(${socket})('${other}').then(() => postMessage(1))`])))
        const peer = new RTCPeerConnection({iceServers: [{urls: stun}]})
        peer.createDataChannel('x')
        await Promise.allSettled([
            new Promise(done => { worker.onmessage = done }), socket(other), socket(location.origin),
            fetch(other, {mode: 'no-cors'}), fetch('/away', {mode: 'no-cors'}), peer.setLocalDescription(),
            new Promise(done => { peer.onicecandidate = event => event.candidate || done(); setTimeout(done, 3000) }),
        ])
    }"""
    with socket.socket(type=socket.SOCK_DGRAM) as stun:
        stun.bind(("127.0.0.1", 0))
        async with visit(site.url) as session:
            await session.window.page.evaluate(tries, [other.url, f"stun:127.0.0.1:{stun.getsockname()[1]}"])
            for name in (*ways, *(f"new-{name}" for name in ways)):
                seen = await click(session, f"#{name}")
                assert [page.url for page in session.window.context.pages] == [f"{site.url}/"]
                assert seen.text == (ASK if "file" in name else f"{OFF_SITE}\n{ASK}"), name
        with pytest.raises(BlockingIOError):
            stun.recv(1, socket.MSG_DONTWAIT)
    assert other.connections == 0 and "/ws" in dict(site.asked)
    # The same page does reach the other server once that is allowed.
    async with visit(site.url, allow=[other.url]):
        assert {"/img", "/redirected"} <= dict(other.asked).keys()
    with pytest.raises(EpisodeFailure, match="not in `allow`"):
        async with visit(site.url, {"start": "away"}):
            pass


async def test_popups_history_and_each_episodes_own_state(visit, servers):
    site, _ = servers
    site.pages = {
        "/": '<a href="/popup" target="_blank">go</a> <a id="down" href="/down">go</a>',
        "/popup": '<a href="/next">go</a> <button onclick="window.close()">x</button>'
        '<script>document.cookie = "a=1"</script>',
        "/down": None,
    }
    async with visit(site.url) as session:
        steps = [("a", "/popup"), ("a", "/next"), (None, "/popup"), (None, "/"), ("a", "/popup"), ("button", "/")]
        for selector, path in steps:
            await (click(session, selector) if selector else session.act("key[Alt+Left]"))
            assert session.window.page.url == site.url + path
        async with visit(site.url, {"start": "/second"}) as second:
            assert await second.window.page.evaluate("document.cookie") == ""
        assert dict(site.asked)["/next"] == "a=1"
        with pytest.raises(EpisodeFailure, match="the site did not answer"):
            await click(session, "#down")
        with pytest.raises(EpisodeFailure, match="the site did not answer"):
            await session.grade("", EPISODE)


async def test_a_broken_check_is_not_a_zero(visit, tmp_path):
    (tmp_path / "index.html").write_text("<title>Home</title><script>var state = {total: () => 0.5}</script>")
    (tmp_path / "verify.py").write_text("async def verify(task, answer, page):\n return await page.title() == answer")
    async with visit(tmp_path) as session:

        async def reward(check):
            session.task.data["check"] = check
            return (await session.grade("", EPISODE)).reward

        assert await reward("state.total()") == 0.5
        assert await reward("document.querySelector('#thanks').hidden") == 0
        for check, cause in [("stat.total()", "ReferenceError"), ("document.title", "true, false or a number")]:
            with pytest.raises(EpisodeFailure, match=f"grader: .*{cause}"):
                await reward(check)
        await session.window.page.evaluate("state.total = 0")
        assert await reward("state.total()") == 0  # it works on the untouched page
        session.environment = replace(session.environment, verifier=f"{tmp_path}/verify.py:verify")
        assert [await session.grade(answer, EPISODE) for answer in ("Home", "Away")] == [True, False]


async def test_a_page_that_hangs_fails_its_episode(visit, tmp_path):
    (tmp_path / "index.html").write_text('<body onkeydown="while (true);">')
    async with visit(tmp_path) as session:
        session.window.timeout = 0.3
        with pytest.raises(EpisodeFailure, match=r"timeout: the page took over"):
            await session.act("key[a]")


async def test_a_scripted_agent_scores_1_in_the_shop(browsing):
    """`benchmarks/computer_use.py` plays all of the held-out tasks."""
    (settings,) = load("computer-use").envs
    tasks = [*settings.read(settings.eval_tasks, "eval")[:2], settings.read("atoll.recipes.shop:held_out", "eval")[1]]
    for task in tasks:
        async with settings.environment_in(browsing.chromium).open(task) as session:
            assert await in_browser(session, task) == 1


async def test_the_warm_starts_replies_click_the_real_pages_buttons(browsing):
    (settings,) = load("computer-use").envs
    task = settings.read(settings.tasks, "train")[0]
    async with settings.environment_in(browsing.chromium).open(task) as session:
        page = session.window.page
        labels = (await page.locator("main button").all_inner_texts())[:5]
        options = dict(zip(labels, clicks.COLOUR_PLACES + clicks.SIZE_PLACES, strict=True))
        for label in labels:
            await session.act(clicks._reply(options, label))
            assert label in await page.locator("[aria-pressed]").all_inner_texts()
        assert (await session.act(clicks.OTHER_BUTTONS["Buy"].click)).done


@pytest.mark.parametrize("victim", ["browser", "driver"])
async def test_a_browser_that_dies_is_started_again(browsing, visit, tmp_path, victim):
    (tmp_path / "index.html").write_text("Hello")
    old = browsing.chromium.process
    async with visit(tmp_path) as acting, visit(tmp_path) as graded:
        (old if victim == "browser" else next(each for each in old.parents() if "run-driver" in each.cmdline())).kill()
        await asyncio.to_thread(ended, [old])
        with pytest.raises(EpisodeFailure, match=r"^environment"):
            await acting.act("click[1, 1]")
        with pytest.raises(EpisodeFailure, match=r"^environment"):
            await graded.grade("", EPISODE)
        async with visit(tmp_path) as session:
            assert (await session.grade("", EPISODE)).reward == 1


def ended(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    for _ in range(2400):
        if not any(map(alive, processes)):
            return
        threading.Event().wait(0.05)
    pytest.fail(f"still running: {[*filter(alive, processes)]}")


HOLD = """
import asyncio, sys
from atoll.envs.base import Context
from atoll.recipes.shop.browser import BrowserWithShopSettings
async def main():
    async with BrowserWithShopSettings(site="shop").start(Context(1)):
        print(flush=True), sys.stdin.readline()
    print(flush=True), sys.stdin.readline()
asyncio.run(main())
"""


@pytest.mark.parametrize("killed", [False, True])
async def test_nothing_is_left_running(browsing, killed):
    with subprocess.Popen([sys.executable, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        started = psutil.Process(process.pid).children(recursive=True)
        assert len(started) > 2
        if killed:
            process.kill()
        else:
            process.stdin.write(b"\n"), process.stdin.flush()
            assert process.stdout.readline()
        ended(started)


async def test_doctor_opens_the_site_and_compiles_the_checks(browsing, tmp_path):
    (tmp_path / "index.html").write_text("Hello")
    checks = {"a": "function (answer) { return 1 }", "b": "const a = 1; a", "c": "answer => answer ==", "d": "1"}
    tasks = [Task(name, "Do it.", {"check": check}) for name, check in checks.items()]
    browser, site = BrowserWithShopSettings(site=str(tmp_path)).doctor(Context(1), tasks)
    assert browser.ok and not site.ok and "task 'c' is not valid JavaScript: SyntaxError" in site.detail


async def test_a_run_trains_on_real_screenshots(browsing, project, seers):
    (project.folder / "pages").mkdir()
    (project.folder / "pages/index.html").write_text('<body style="background: #f00">')
    project.values["model"]["name"] = str(seers())
    project.values["envs"] = [{"kind": "browser", "site": "pages", "viewport": [128, 128], "system": ""}]
    project.tasks([{"check": "answer => [...answer].reduce((sum, each) => sum + each.codePointAt(0), 0) % 97 / 97"}])
    report = await asyncio.to_thread(project.train, "steps=1", "algorithm.tasks_per_step=1", "algorithm.group_size=2")
    assert report.policy_changed
    shown = [episode.prompt_images(0)[0].image for episode in project.episodes()]
    assert len(shown) == 2 and {image.pixels().getpixel((64, 64)) for image in shown} == {(255, 0, 0)}
