import pytest
import torch
from safetensors.torch import save_file

from atoll.cli.gate import gate
from atoll.core.errors import RunError
from atoll.report.gate import ADAPTER
from atoll.report.gate_logs import from_runs
from atoll.sample.engine import Engine


def kinds(out):
    return [failure.kind for failure in from_runs([str(out)]).failures]


def test_a_learning_rate_of_zero_changes_nothing(project):
    report = project.train("algorithm.lr=0")
    assert kinds(project.out) == ["unchanged"]
    assert any("since algorithm.lr is 0" in finding.message for finding in report.findings)


def test_a_sampler_that_ignores_an_update(project, monkeypatch):
    begin, begun = Engine.begin, []

    async def deaf(self):
        begun.append(receiver := await begin(self))
        return receiver if len(begun) < 3 else Deaf()

    class Deaf:
        as_saved = False

        def __call__(self, part):
            pass

    monkeypatch.setattr(Engine, "begin", deaf)
    with pytest.raises(RunError, match="the sampler serves"):
        project.train("max_lag=1")
    assert kinds(project.out) == ["not_served"]


def test_any_edit_or_cut_of_a_signed_event_log_fails(project, monkeypatch):
    monkeypatch.setenv("ATOLL_SECRET", "secret")
    project.train("steps=1")
    project.train()
    file = project.out / "events.jsonl"
    lines = file.read_bytes().splitlines(keepends=True)
    assert kinds(project.out) == []
    for n, line in enumerate(lines):
        file.write_bytes(b"".join([*lines[:n], line.replace(b'"time": ', b'"time": 1'), *lines[n + 1 :]]))
        assert kinds(project.out) == ["edited"]
        file.write_bytes(b"".join(lines[:n]))
        assert kinds(project.out) == ["truncated"]
    file.write_bytes(b"".join(lines))
    monkeypatch.delenv("ATOLL_SECRET")
    assert kinds(project.out) == ["unchecked"]
    # An event log that is written afresh without the secret does not pass for a signed one.
    project.train(f"out={project.folder}/plain")
    assert kinds(project.folder / "plain") == []
    monkeypatch.setenv("ATOLL_SECRET", "secret")
    assert kinds(project.folder / "plain") == ["unsigned"]


@pytest.mark.parametrize(
    ("values", "status", "told"), [([1, 1], 0, "served it: not shown"), ([0], 1, "unchanged"), ([1, 2], 1, "diverged")]
)
def test_adapter_files(tmp_path, capsys, values, status, told):
    for n, value in enumerate(values):
        (tmp_path / str(n)).mkdir()
        tensors = {"q.lora_A.weight": torch.ones(2, 4), "q.lora_B.weight": torch.ones(4, 2) * value}
        save_file(tensors, tmp_path / str(n) / ADAPTER)
    with pytest.raises(SystemExit) as stop:
        gate(*(str(tmp_path / str(n)) for n in range(len(values))))
    out = capsys.readouterr().out
    assert stop.value.code == status and "from adapter files" in out and told in out
