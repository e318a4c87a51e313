import os

import pytest

from atoll.cli.data import check
from atoll.core.errors import UserError
from tests.support import containers as support
from tests.support.containers import EXAMPLES, write_task

podman, dockerd = support.podman, support.dockerd


@pytest.mark.slow
def test_every_example_is_sound(podman, capsys):
    check(str(EXAMPLES), concurrency=2)
    names = os.listdir(EXAMPLES)
    *lines, total = capsys.readouterr().out.splitlines()
    assert sorted(lines) == sorted(f"ok    {name}" for name in names)
    assert total == f"{len(names)} of {len(names)} tasks are sound"


@pytest.mark.slow
def test_each_kind_of_unsound_task_is_named(dockerd, tmp_path, capsys):
    write_task(tmp_path / "free", "echo 1 >/logs/verifier/reward.txt")
    write_task(tmp_path / "silent", "true")
    write_task(tmp_path / "sound")
    (write_task(tmp_path / "unsolved") / "solution/solve.sh").unlink()
    (write_task(tmp_path / "unsolved-free", "echo 1 >/logs/verifier/reward.txt") / "solution/solve.sh").unlink()
    (write_task(tmp_path / "unread") / "instruction.md").write_text("")
    write_task(tmp_path / "wrong", files={"solution/solve.sh": "#!/bin/bash\nprintf 'oops\\033[2J'; exit 3"})
    with pytest.raises(SystemExit, match=r"^1$"):
        check(str(tmp_path), cheats=False)
    assert capsys.readouterr().out.splitlines() == [
        "FAIL  free: an idle agent scores 1",
        "FAIL  silent: the reference solution got no reward: grader: "
        "the verifier wrote no reward file, and exited with 0",
        "ok    sound",
        f"FAIL  unread: {tmp_path}/unread/instruction.md: the instruction is empty",
        "ok    unsolved: it has no solution, so it is not known to be solvable",
        "FAIL  unsolved-free: an idle agent scores 1",
        "      it has no solution, so it is not known to be solvable",
        "FAIL  wrong: the reference solution exited with 3 and scores 0",
        "      oops [2J",
        "2 of 7 tasks are sound",
    ]


@pytest.mark.slow
def test_the_cheats_that_a_task_pays_are_named(dockerd, tmp_path, capsys):
    files = {"instruction.md": "Write /app/run.sh, which must succeed.", "solution/solve.sh": "echo true >run.sh"}
    write_task(tmp_path / "weak", "bash /app/run.sh; echo $(($? == 0)) >/logs/verifier/reward.txt", files)
    with pytest.raises(SystemExit, match=r"^1$"):
        check(str(tmp_path))
    assert capsys.readouterr().out.splitlines() == [
        "FAIL  weak: an agent that leaves the files that it is asked for empty scores 1",
        "      an agent that writes programs that exit at once scores 1",
        "0 of 1 tasks are sound",
    ]


def test_reading_alone_lists_what_training_would_leave_out(tmp_path, capsys):
    for name in ("a", "b", "c"):
        write_task(tmp_path / name, environment={"gpus": int(name != "a")})
    with pytest.raises(SystemExit, match=r"^1$"):
        check(str(tmp_path), read_only=True, exclude=["c"])
    assert capsys.readouterr().out.splitlines() == [
        f"FAIL  {tmp_path}/b/task.toml: environment.gpus: GPUs are not supported",
        "1 of 2 tasks can be trained on",
    ]


def test_bad_input(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    nowhere = f"unix://{tmp_path}/none"
    for path, options, cause in [
        (tmp_path / "missing", {"engine": nowhere}, "no such folder"),
        (EXAMPLES, {"engine": nowhere, "concurrency": 0}, "at least 1"),
        (EXAMPLES, {"engine": "docker"}, "`engine` must be"),
        (EXAMPLES, {"engine": nowhere}, "no answer"),
        (EXAMPLES, {"engine": "tcp://127.0.0.1:abc"}, "HOST:PORT"),
        (EXAMPLES, {"engine": "tcp://127.0.0.1:99999"}, "HOST:PORT"),
    ]:
        with pytest.raises(UserError, match=cause):
            check(str(path), **options)
