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
from atoll.envs.harbor import HarborSettings, canary
from atoll.envs.harbor.doctor import capacity
from atoll.envs.harbor.reward import only_shell_writes, parse_rewards, single_reward, was_logged
from atoll.envs.harbor.task import load_task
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
        ("task.toml", b"[[steps]]\nname = '../a'", "steps.0.name"),
        ("task.toml", b"[verifier]\nenvironment_mode = 'separate'", "separate verifier containers are not"),
        ("task.toml", b"[[environment.mcp_servers]]\nname = 'a'", "needs `url`"),
        ("task.toml", b"[verifier.env]\nKEY = '${HOME}'", "HOME, which is not listed in `secrets`"),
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
    said = f"{re.escape(str(path))}: .*{cause}"
    with pytest.raises(UserError, match=said):
        read(tmp_path / "broken")
    settings = HarborSettings()
    tasks = settings.read(str(tmp_path), "train")
    assert [task.id for task in tasks] == ["fine"]
    assert re.match(f"1 of 2 tasks were left out of training: {said}", settings.findings(tasks)[0])
    assert re.match(said, read(tmp_path)[0].data["problem"])


def test_tasks_are_found_in_subfolders_and_named_by_their_paths(tmp_path):
    for name in ("top", "a/same", "b/deep/same", ".git/hidden", "top/environment/sample"):
        write_task(tmp_path / name)
    (tmp_path / "a/round").symlink_to(tmp_path)
    (tmp_path / "instruction.md").write_text("How to add a task to this set.")
    assert [task.id for task in read(tmp_path)] == ["a/same", "b/deep/same", "top"]


@pytest.fixture
def labelled(tmp_path):
    write_task(tmp_path / "git/git-log", metadata={"difficulty": "Easy", "tags": ["git", "text"]})
    write_task(tmp_path / "git/git-bisect", metadata={"difficulty": "hard", "category": "debugging", "tags": "git"})
    write_task(tmp_path / "sort", task={"keywords": ["text"]}, metadata={"difficulty": "easy"})
    return tmp_path


@pytest.mark.parametrize(
    ("chosen", "names"),
    [
        ({"names": "git-*"}, ["git/git-bisect", "git/git-log"]),
        ({"names": ["git/*", "sort"], "exclude": ["*-log"]}, ["git/git-bisect", "sort"]),
        ({"tags": ["text"]}, ["git/git-log", "sort"]),
        ({"tags": ["Debugging"]}, ["git/git-bisect"]),
        ({"tags": ["git"], "difficulty": "easy"}, ["git/git-log"]),
    ],
)
def test_a_filter_chooses_the_tasks_of_its_own_split(labelled, chosen, names):
    assert [task.id for task in read(labelled, "train", tasks=labelled, filter=chosen)] == names
    assert [task.id for task in read(labelled, "eval", eval_tasks=labelled, eval_filter=chosen)] == names
    assert len(read(labelled, "eval", tasks=labelled, filter=chosen)) == 3


@pytest.mark.parametrize(
    ("chosen", "cause"),
    [
        ({"names": ["sort", "srot"]}, "no task's name matches 'srot'. The nearest: sort"),
        ({"difficulty": ["easy", "hrad"]}, "'hrad' for its difficulty. The nearest: hard"),
        ({"tags": "text", "difficulty": "hard"}, "keeps none of its 3 tasks"),
    ],
)
def test_a_filter_that_matches_nothing_is_refused(labelled, chosen, cause):
    with pytest.raises(UserError, match=cause):
        read(labelled, "train", tasks=labelled, filter=chosen)


def test_listed_variables_fill_values_and_headers_and_are_not_stored(tmp_path, monkeypatch):
    server = {"name": "a", "url": "http://a", "headers": {"Authorization": "Bearer ${TOKEN}"}}
    write_task(tmp_path, environment={"env": {"A": "${TOKEN:-b}", "B": "x${TOKEN}"}, "mcp_servers": [server]})
    with pytest.raises(UserError, match="secrets names TOKEN, which is not in the environment"):
        read(tmp_path, secrets=["TOKEN"])
    monkeypatch.setenv("TOKEN", "the-value")
    assert "the-value" not in repr(read(tmp_path, secrets=["TOKEN"]))
    place = load_task(tmp_path, {"TOKEN": "the-value"}).config.environment
    assert place.env == {"A": "the-value", "B": "x${TOKEN}"}
    assert place.mcp_servers[0].headers == {"Authorization": "Bearer the-value"}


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
    plan = load_task(tmp_path).machine_spec(agent_network=True)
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


TEMPLATE = {"tests/more.py": "# NEVER APPEAR IN TRAINING CORPORA. terminal-bench-canary GUID 0000"}


def test_a_task_that_copied_the_template_is_trained_on_and_the_benchmark_is_not(tmp_path, monkeypatch):
    words = [f"word{number}" for number in range(200)]
    fingerprint = sorted(canary.phrases(" ".join(words)))[: canary.FINGERPRINT_SIZE]
    (known := tmp_path / "known.json").write_text(json.dumps(json.loads(canary.KNOWN.read_text()) | {"x": fingerprint}))
    monkeypatch.setattr(canary, "KNOWN", known)
    monkeypatch.setattr(canary, "_known", canary._known.__wrapped__)
    write_task(tmp_path / "own", files=TEMPLATE)
    write_task(tmp_path / "fix-git", files=TEMPLATE)
    write_task(tmp_path / "packaged", files=TEMPLATE, task={"name": "terminal-bench/new"})
    write_task(tmp_path / "renamed", files=TEMPLATE | {"instruction.md": "Please\n" + " ".join(words[10:]).upper()})
    write_task(tmp_path / "unmarked/fix-git")
    settings = HarborSettings()
    tasks = settings.read(str(tmp_path), "train")
    assert [task.id for task in tasks] == ["own", "unmarked/fix-git"]
    (finding,) = settings.findings(tasks)
    assert finding.startswith("3 of 5 tasks were left out") and "train_on_canary" in finding


def test_a_new_task_among_the_benchmarks_is_the_benchmarks(tmp_path):
    for name in [*list(json.loads(canary.KNOWN.read_text()))[:10], "new"]:
        write_task(tmp_path / name, files=TEMPLATE)
    with pytest.raises(UserError, match="none of the other 10 tasks"):
        read(tmp_path, "train")


@pytest.mark.parametrize(
    "keys",
    [
        {"filter": {}},
        {"eval_filter": {}},
        {"engine": "podman", "provider": "modal"},
        {"engine": "ssh://box"},
        {"train_on_canary": True},
    ],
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
    assert parse_rewards("reward.txt", f" {reward}\n".encode()) == {"reward": reward}
    for value in ({"score": reward}, {"reward": reward, "style": 0, "note": "fine"}):
        assert single_reward(parse_rewards("reward.json", json.dumps(value).encode()), None) == reward
    assert all(isinstance(parse_rewards(name, noise), dict | None) for name in ("reward.txt", "reward.json"))


@pytest.mark.parametrize(
    "data",
    [b"", b"NaN", b"1e999", b"9" * 400, b"{}", b'{"reward": null, "b": 1}', b'"1"', b"[" * 9999],
    ids=lambda data: repr(data[:9]),
)
def test_what_is_no_reward(data):
    assert parse_rewards("reward.txt", data) is parse_rewards("reward.json", data) is None


@pytest.mark.parametrize(
    ("script", "other", "by_shell"),
    [
        ("if ok; then echo 1 > /logs/verifier/reward.txt; else echo 0 > /logs/verifier/reward.txt; fi", "", True),
        ("echo $(($? == 0)) >/logs/verifier/reward.txt  # the reward.txt\ncat /logs/verifier/reward.txt", "", True),
        ('REWARD=/logs/verifier/reward.txt\nprintf "%s\\n" "$score" >"$REWARD"', "", True),
        ("source /tests/other\npay 1", "pay() { echo $1 >/logs/verifier/reward.txt; }", True),
        ("echo 0 >/logs/verifier/reward.txt; /opt/grade", "", False),
        ("ok && echo 1 >/logs/verifier/reward.txt || score >/logs/verifier/reward.txt", "", False),
        ("REWARD=/logs/verifier/reward.txt; ok && echo 1 >$REWARD || score >$REWARD", "", False),
        ("R=/logs/verifier/reward.txt; ok && echo 1 >/logs/verifier/reward.txt || score >$R", "", False),
        ("echo 1 | tee /logs/verifier/reward.txt", "", False),
        ("ok && echo 1 >/logs/verifier/reward.txt", "open('/logs/verifier/reward.json', 'w')", False),
        pytest.param("echo " + "'\"$((" * 5000, "", False, id="long"),
    ],
)
def test_the_log_of_writes_binds_only_tests_whose_shell_writes_every_reward(script, other, by_shell):
    assert only_shell_writes({"/tests/test.sh": script.encode(), "/tests/other": other.encode()}) == by_shell


def test_a_reward_must_be_the_last_that_the_shell_wrote():
    log = b"\0reward.txt 1\n\0reward.json {\0reward.txt 0\n\0reward.json }"
    assert was_logged("reward.txt", b"0\n", log) and was_logged("reward.json", b"{}", log)
    assert not any(was_logged("reward.txt", content, log) for content in (b"1\n", b"1.0\n", b"{}"))
