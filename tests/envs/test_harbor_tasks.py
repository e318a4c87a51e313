"""Reading Harbor tasks, and what else needs no container."""

import json
import os
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from atoll.core.errors import UserError
from atoll.core.sandbox import Needs
from atoll.envs.base import Context
from atoll.envs.harbor import HarborSettings
from atoll.envs.harbor.doctor import capacity
from atoll.envs.harbor.task import load_task
from atoll.envs.harbor.verifier import parse_reward
from tests.support.containers import EXAMPLES, write_task

CANARY = "example-canary GUID 0000"


def read(path, split="eval", **keys):
    return HarborSettings(**keys).read(str(path), split)


def test_a_task_or_a_folder_of_them():
    tasks = read(EXAMPLES, "train")
    assert len(tasks) >= 8 and [task.id for task in tasks] == sorted(os.listdir(EXAMPLES))
    assert read(EXAMPLES / tasks[2].id) == [tasks[2]]
    assert HarborSettings().findings(tasks) == []


def test_the_hash_follows_content_and_not_place(tmp_path):
    (one,) = read(write_task(tmp_path / "one"))
    (two,) = read(shutil.copytree(tmp_path / "one", tmp_path / "two"))
    (other,) = read(write_task(tmp_path / "one", test="exit"))
    assert one.data["hash"] == two.data["hash"] != other.data["hash"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("task.toml", None, "no such file"),
        ("task.toml", b"[agent", "not valid TOML"),
        pytest.param("task.toml", b"a = " + b"[" * 5000, "not valid TOML", id="deep"),
        ("task.toml", b"agent = 3", "agent: "),
        ("task.toml", b"[agent]\ntimeout_sec = nan", "agent.timeout_sec"),
        ("task.toml", b"[environment]\ncpus = 0", "environment.cpus"),
        ("task.toml", b"[environment]\nmemory = 'lots'", "memory must be a size"),
        ("task.toml", b"[environment]\ndocker_image = '--help'", "environment.docker_image"),
        ("task.toml", b"[environment]\nnetwork_mode = 'allowlist'", "environment.network_mode"),
        ("task.toml", b"[environment]\ngpus = 1", "GPUs are not supported"),
        ("task.toml", b"[[steps]]\nname = 'a'", "several steps"),
        ("task.toml", b"[verifier.env]\nKEY = '${HOME}'", "never sees the host's"),
        ("instruction.md", None, "no such file"),
        ("instruction.md", b"\xff\xfe", "not UTF-8"),
        ("instruction.md", b" \n", "empty"),
        pytest.param("instruction.md", b"a" * (2**20 + 1), "more than", id="huge"),
        ("tests/test.sh", None, "no such file"),
    ],
)
def test_a_broken_task_is_named(tmp_path, name, text, cause):
    write_task(tmp_path / "fine")
    path = write_task(tmp_path / "broken") / name
    path.unlink() if text is None else path.write_bytes(text)
    with pytest.raises(UserError, match=f"{re.escape(str(path))}: .*{cause}"):
        read(tmp_path)


def test_other_mistakes(tmp_path):
    with pytest.raises(UserError, match="no such folder"):
        read(tmp_path / "missing")
    with pytest.raises(UserError, match="no task here"):
        read(tmp_path)
    with pytest.raises(UserError, match="no Dockerfile"):
        read(write_task(tmp_path / "a", environment={"docker_image": None}))
    (write_task(tmp_path / "b") / "tests/link").symlink_to(tmp_path / "a/task.toml")
    with pytest.raises(UserError, match="out of the task's folder"):
        read(tmp_path / "b")


def test_older_spellings_and_phases(tmp_path, monkeypatch):
    monkeypatch.setenv("MODE", "host")
    place = {"memory_mb": None, "memory": "1.5g", "storage": "10G", "allow_internet": False, "env": {"A": "${MODE:-b}"}}
    write_task(tmp_path, environment=place, agent={"user": 1000}, verifier={"network_mode": "public"})
    plan = load_task(tmp_path).blueprint(agent_network=True)
    assert (plan.memory_mb, plan.storage_mb, plan.user, plan.env) == (1536, 10240, "1000", {"A": "b"})
    assert plan.online == (False, False, True)


@pytest.mark.parametrize("name", ["instruction.md", "solution/solve.sh"])
def test_training_on_a_canary_needs_a_key_and_is_reported(tmp_path, name):
    write_task(tmp_path / "marked", files={name: f"\ufeff<!-- {CANARY} -->\r\n\r\nMake /app/done.\r\n"})
    assert read(tmp_path)[0].prompt == "Make /app/done.\n"
    with pytest.raises(UserError, match=r"marked: .*train_on_canary"):
        read(tmp_path, "train")
    settings = HarborSettings(tasks=tmp_path, train_on_canary=True)
    (finding,) = settings.findings(settings.read(settings.tasks, "train"))
    assert "canary" in finding and "marked" in finding


@pytest.mark.parametrize(
    "keys", [{"engine": "podman", "provider": "modal"}, {"engine": "ssh://box"}, {"train_on_canary": True}]
)
def test_keys_without_effect_are_refused(keys):
    with pytest.raises(ValidationError, match=next(iter(keys))):
        HarborSettings(**keys)


def test_doctor_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    for keys, needs, cause in [
        ({"engine": f"unix://{tmp_path}/none"}, Needs(), "no answer"),
        ({"engine": "podman"}, Needs(), "not installed"),
        ({"provider": "modal"}, Needs(processes=True), "cannot reach the gateway"),
    ]:
        (check,) = HarborSettings(**keys).doctor(Context(1, needs), [])
        assert not check.ok and cause in check.detail


@given(st.integers(1, 4096), st.integers(1, 65536), st.integers(1, 512))
def test_the_advised_concurrency_is_the_largest_that_fits(each, total, concurrency):
    check = capacity("memory", "MB", each, total, concurrency)
    assert check.ok == (each * concurrency <= total)
    if not check.ok:
        assert check.detail.endswith(f"`concurrency` to {total // each}" if each <= total else f"ask {each}")


@given(st.floats(allow_nan=False, allow_infinity=False), st.binary())
def test_rewards_are_read_exactly_and_noise_never_raises(reward, noise):
    assert parse_reward("reward.txt", f" {reward}\n".encode()) == reward
    for value in ({"score": reward}, {"reward": reward, "style": 0}):
        assert parse_reward("reward.json", json.dumps(value).encode()) == reward
    assert all(isinstance(parse_reward(name, noise), float | None) for name in ("reward.txt", "reward.json"))


@pytest.mark.parametrize(
    "data",
    [b"", b"NaN", b"1e999", b"9" * 400, b'{"a": 1, "b": 0}', b'"1"', b"[" * 9999],
    ids=lambda data: repr(data[:9]),
)
def test_what_is_no_reward(data):
    assert parse_reward("reward.txt", data) is parse_reward("reward.json", data) is None
