"""`python -m benchmarks.gpu`, as far as it can be tried without a GPU."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig

from atoll.model.size import count
from benchmarks.gpu import __main__ as command
from benchmarks.gpu import models, runs, sections
from benchmarks.gpu.bench import FULL, Bench
from tests.support.parts import require

ROOT = Path(__file__).parents[1]


def table(out, *words):
    """Run Python with no network. Return its status, and each row as (model, what, result, target, verdict)."""
    require(shutil.which("unshare"), "unshare")
    done = subprocess.run(["unshare", "--net", "--map-root-user", sys.executable, *words], cwd=ROOT)
    lines = (out / "table.md").read_text().splitlines()[2:-2]
    return done.returncode, [tuple(cell.strip() for cell in line.split("|")[2:-1]) for line in lines]


@pytest.mark.slow
def test_the_rehearsal_passes_offline(tmp_path):
    status, rows = table(tmp_path, "-m", "benchmarks.gpu", "--rehearse", "--out", tmp_path)
    assert status == 0, (rows, (tmp_path / "log.txt").read_text())
    assert [row[-1] for row in rows if row[-1]] == ["passed"] * (4 * 5 + len(command.LEARNS))
    assert [row[3] for row in rows if row[3]] == ["25,000 tokens/s", "50%", "3 times", "3 times"]
    profiles = (tmp_path / "profile.txt").read_text().split("passes of decoding")
    assert len(profiles) == 2 and all("aten::" in profile for profile in profiles)


@pytest.mark.slow
def test_each_planted_fault_fails_its_own_check_and_the_rest_go_on(tmp_path):
    status, rows = table(tmp_path, "-m", "tests.support.gpu_faults", tmp_path)
    failed = [f"{model}: {what}: {result}" for model, what, result, _, verdict in rows if verdict == "FAILED"]
    expected = [
        "dense: dies: its process died with status 3",
        "dense: hangs: stopped after 1 s",
        "ValueError: planted",
        "in `self_attn.k_norm.weight`",
        "mixture: the sampler against the learner",
        "mixture: the same after an update",
        "it learns",
    ]
    assert status == 1 and len(failed) == len(expected), failed
    assert all(words in line for words, line in zip(expected, failed, strict=True)), failed


def test_no_section_starts_once_the_time_is_up(tmp_path):
    bench = Bench(FULL, "dense", tmp_path, tmp_path, 0, print)
    rows = [row for _, row in sections.run(command.SECTIONS, bench, total_seconds=0)]
    assert [(row.result, row.passed) for row in rows] == [("not run: the time was up", False)] * len(command.SECTIONS)


@pytest.mark.parametrize(("met", "verdict"), [(True, "met"), (False, "MISSED")])
def test_a_target_is_judged_on_a_gpu(met, verdict, tmp_path):
    rows = []
    for model in ("dense", "hybrid"):
        Bench(FULL, model, tmp_path, tmp_path, 0, rows.append).measured("what", "result", "target", met)
    assert [command.verdict(row) for row in rows] == [verdict, ""]


@pytest.mark.parametrize(
    ("name", "billions"), [("dense", 0.596), ("hybrid", 0.752), ("mixture", 1.67), ("large", 8.19)]
)
def test_the_real_shapes_have_their_sizes(name, billions, tmp_path):
    shape = models.REAL[name]
    AutoConfig.for_model(shape.kind, **shape.sizes).save_pretrained(tmp_path)
    assert count(tmp_path, None)[0] / 1e9 == pytest.approx(billions, rel=0.005)


def test_the_steps_beside_trl_have_prompts_of_the_stated_length_and_leave_out_the_warm_up():
    messages = [{"role": "user", "content": runs._step_prompts(FULL.step)[0]}]
    ids = models.make_tokenizer(1000).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert len(ids) == FULL.step.prompt_length
    assert runs._typical_step([100, 150, 151, 153, 156]) == 2
