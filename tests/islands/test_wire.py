import json
import shutil
import subprocess

import httpx
import numpy as np
import pytest

from atoll.core.errors import UserError
from atoll.islands import wire
from atoll.islands.serve import certificate
from atoll.islands.settings import IslandSettings
from atoll.islands.wire import HEADER, Client, Refused, Unreachable
from tests.support.islands import SECRET, Toy
from tests.support.parts import require


def post(sea, header, body):
    return httpx.post(sea.url, content=body, headers={HEADER: header}, trust_env=False, timeout=120)


def read(response):
    ticket, nonce, *_ = response.headers[HEADER].split()
    return wire.unpack(wire.cipher(SECRET, "reply", ticket, nonce, response.content))[0]


def signed(sea, body):
    (client := Client(sea.url, SECRET)).call({"verb": "status"})
    body = wire.cipher(SECRET, "request", client._ticket, "nonce", body)
    return wire.sign(SECRET, "request", client._ticket, "nonce", body), body


def test_a_request_needs_the_secret(seas):
    sea = seas()
    with pytest.raises(Refused, match="ATOLL_SECRET is not the same"):
        Client(sea.url, b"other").call({"verb": "stop"})
    assert post(sea, "", b'{"verb": "stop"}').status_code == 401
    header, _ = signed(sea, b'{"verb": "beat"}')
    assert read(post(sea, header, b'{"verb": "stop"}')) == {"damaged": True}
    assert not sea.ask("status")["stop"]


def test_a_request_is_good_once_and_not_for_long_or_after_a_restart(seas, monkeypatch):
    sea = seas()
    request = signed(sea, b'{"verb": "status"}')
    assert "rounds" in read(post(sea, *request))
    assert read(post(sea, *request)) == {"expired": True}
    sea.kill()
    sea.start()
    assert read(post(sea, *request)) == {"expired": True}
    request = signed(sea, b'{"verb": "status"}')
    monkeypatch.setattr(wire, "TICKET_SECONDS", 0)
    assert read(post(sea, *request)) == {"expired": True}


def test_nothing_on_the_link_is_readable_and_no_key_is_used_twice(seas):
    sea = seas()
    request = signed(sea, b'{"verb": "status"}')
    first, *replayed = (post(sea, *request).content for _ in range(3))
    assert b"status" not in request[1] and b"rounds" not in first and replayed[0] != replayed[1]


def test_an_answer_must_be_signed_for_its_own_request(seas, monkeypatch):
    sea, sign = seas(), wire.sign
    monkeypatch.setattr(wire, "sign", lambda s, role, t, n, b: sign(s, role, t, "old" if role == "reply" else n, b))
    with pytest.raises(Unreachable, match="not signed by the syncer"):
        sea.ask("status")


@pytest.mark.parametrize(
    ("fields", "values", "told"),
    [
        ({}, np.zeros(512, np.float32), "its tensors are"),
        ({}, np.zeros(256, np.float64), "its tensors are"),
        ({}, np.full(256, np.nan, np.float32), "not finite"),
        ({}, np.zeros(2**20, np.float32), "over the limit"),
        ({"fragment": "../x"}, np.zeros(256, np.float32), "no fragment"),
        ({"weight": -1}, np.zeros(256, np.float32), "malformed"),
        ({"verb": "join", "sizes": {"../x-0": 256}}, np.zeros(256, np.float32), "malformed"),
    ],
)
def test_a_bad_contribution_is_refused(seas, fields, values, told):
    sea = seas()
    sync = sea.join(0, {"actor": Toy(w=[1])}, 1)
    with pytest.raises(Refused, match=told):
        sync.client.call(
            {"verb": "push", **sync._sender, "fragment": "actor-0", "step": 1, **fields}, {"values": values}
        )
    assert sea.syncer.pending == {"actor-0": {}}


def test_a_body_that_is_not_a_message_is_refused(seas):
    sea, body = seas(), json.dumps({"verb": "status"}).encode() + b"\nnot tensors"
    assert "cannot be read" in read(post(sea, *signed(sea, body)))["error"]


def test_tls(seas, tmp_path, monkeypatch):
    require(shutil.which("openssl"), "openssl")
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    words = "req -x509 -newkey ed25519 -nodes -subj /CN=syncer -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *words.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    sea = seas(tls=certificate(cert, key))
    with pytest.raises(Refused, match="certificate"):
        sea.ask("status")
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    assert sea.ask("status")["live"] == []
    with pytest.raises(UserError, match="not a PEM certificate"):
        certificate(key, None)


def test_a_folder_has_one_syncer_and_must_be_whole(seas):
    sea = seas()
    with pytest.raises(UserError, match="in use by another syncer"):
        sea.start()
    sea.kill()
    (sea.folder / "syncer/state.json").write_text("{")
    with pytest.raises(UserError, match="is damaged"):
        sea.start()


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"index": 2, "syncer": "http://a"}, "under count"),
        ({"index": 0}, "needs syncer"),
        ({"quorum": 3}, "over count"),
        ({"interval": 1}, "under interval"),
        ({"grace": 1}, "no effect"),
        ({"syncer": "host 7600"}, "should be a URL"),
        ({"syncer": "mine:Sync", "transport": "int4"}, "no effect"),
    ],
)
def test_settings_that_cannot_work(settings, told):
    with pytest.raises(ValueError, match=told):
        IslandSettings(**settings)
