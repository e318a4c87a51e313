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
    write_task(tmp_path / "wrong", files={"solution/solve.sh": "#!/bin/bash\nprintf 'oops\\033[2J'; exit 3"})
    with pytest.raises(SystemExit, match=r"^1$"):
        check(str(tmp_path))
    assert capsys.readouterr().out.splitlines() == [
        "FAIL  free: an idle agent scores 1",
        "FAIL  silent: the reference solution got no reward: grader: "
        "the verifier wrote no reward file, and exited with 0",
        "ok    sound",
        "FAIL  unsolved: it has no solution/solve.sh",
        "FAIL  wrong: the reference solution exited with 3 and scores 0",
        "      oops [2J",
        "1 of 5 tasks are sound",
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
