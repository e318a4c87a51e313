"""Images in the three wire formats, and where their URLs may not lead."""

import json
import socket

import pytest

from atoll.core.images import Image, ImageSpan, parts_of
from atoll.gateway.link import _pack, _unpack
from atoll.store import web
from tests.support.pictures import noise, saved, serving, uri

on_the_worker = pytest.mark.asyncio(loop_scope="session")
FILE = saved(noise())
IMAGE, URI = Image.read(FILE), uri(FILE)
CALL = {"id": "c", "type": "function", "function": {"name": "bash", "arguments": "{}"}}
ANTHROPIC = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URI.split(",")[1]}}


def chat(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


def said(content, role="user"):
    return {"role": role, "content": content}


@on_the_worker
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat/completions", chat(URI)),
        ("responses", {"input": [said([{"type": "input_image", "image_url": URI}])]}),
        ("messages", {"max_tokens": 9, "messages": [said([ANTHROPIC])]}),
        (
            "responses",
            {
                "input": [
                    said("look"),
                    {"type": "function_call", "call_id": "c", **CALL["function"]},
                    {
                        "type": "function_call_output",
                        "call_id": "c",
                        "output": [{"type": "input_image", "image_url": URI}],
                    },
                ]
            },
        ),
        (
            "messages",
            {
                "max_tokens": 9,
                "messages": [
                    said("look"),
                    said([{"type": "tool_use", "id": "c", "name": "bash", "input": {}}], "assistant"),
                    said([{"type": "tool_result", "tool_use_id": "c", "content": [ANTHROPIC]}]),
                ],
            },
        ),
    ],
)
async def test_an_image_reaches_the_episode_from_each_format(served, route, body):
    async with served(["ok"]) as s:
        (await s.http.post(route, json=body)).raise_for_status()
    [image] = parts_of(s.episode.turns[0].messages[-1]["content"])
    assert image == IMAGE and image.pixels() == noise()


@on_the_worker
async def test_a_url_reads_no_file_and_reaches_no_private_address(served, tmp_path):
    (file := tmp_path / "a.png").write_bytes(FILE)
    with serving({"/a.png": FILE}) as (port, asked):
        causes = dict.fromkeys([str(file), file.as_uri()], "not an http or https URL")
        hosts = ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]", "a.example@127.0.0.1"]
        causes |= {f"http://{host}:{port}/a.png": "not public" for host in hosts}
        async with served([]) as s:
            for url, cause in causes.items():
                refused = await s.http.post("chat/completions", json=chat(url))
                assert refused.status_code == 400 and cause in refused.text, url
        async with served([], sandbox=object()) as s:
            assert "as base64" in (await s.http.post("chat/completions", json=chat(url))).text
    assert not asked


def test_a_public_url_is_fetched_from_the_address_that_was_checked(monkeypatch):
    """Our own server stands for a public one."""
    resolve, names = socket.getaddrinfo, []

    def look_up(host, *arguments, **options):
        names.append(host)
        return resolve({"pictures.test": "127.0.0.1"}.get(host, host), *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(web, "is_public", lambda _: names[-1] == "pictures.test")
    routes = {"/a": "/b", "/b": FILE, "/loop": "/loop", "/file": "file:///a.png"}
    with serving(routes) as (port, asked):
        routes["/inside"], site = f"http://127.0.0.1:{port}/b", f"http://pictures.test:{port}"
        assert web.download(f"{site}/a", 2**20, trusted=False) == FILE
        assert asked == [(f"pictures.test:{port}", path) for path in ("/a", "/b")] and names.count("pictures.test") == 2
        for path, cause in {"inside": "not public", "loop": "more than 5", "file": "not an http", "b": "over"}.items():
            with pytest.raises(ValueError, match=cause):
                web.download(f"{site}/{path}", 10, trusted=False)


def test_which_addresses_are_public():
    private = "10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fe80::1 fd00::1 ff02::1"
    assert not any(map(web.is_public, [*private.split(), "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"]))
    assert web.is_public("1.1.1.1") and web.is_public("2606:4700::1111")


def test_images_cross_the_link_and_json_cannot_pass_for_one():
    frame = _pack([ImageSpan(1, 2, IMAGE)])
    forged = json.loads(frame[16:])
    assert _unpack(frame)[0].image.pixels() == noise()
    assert _unpack(_pack([forged, IMAGE])) == [forged, IMAGE]
