import socket

import pytest

from atoll.config import tinker as rules
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.core.errors import UserError

ON = ("tinker.url=http://127.0.0.1:1", "lora.rank=8", "model.precision=auto")


def recipe(project, *words):
    return load(project.path, parse_overrides(words))


@pytest.mark.parametrize(
    "word",
    [
        "algorithm.name=ppo",
        "sampling.temperature=0.7",
        "sampling.cache_mb=8",
        "sampler.kind=vllm",
        "eval.sampler.replicas=1",
        "learner.micro_batch_tokens=8",
        "lora.alpha=8",
        'lora.targets=["q_proj"]',
        "lora.merge=true",
        "repeatable=true",
        "cluster.rollout_workers=2",
        "islands.count=3",
        "model.device=cpu",
        "model.precision=bf16",
        "tinker.url=ftp://127.0.0.1",
        "tinker.url=http://me:key@127.0.0.1",
    ],
)
def test_what_the_service_cannot_do_is_refused_by_name(project, word):
    project.hold_out()
    key = ".".join(word.split("=")[0].split(".")[:2])
    with pytest.raises(UserError, match=rf"{key}.*(tinker|TINKER)"):
        recipe(project, *ON, word)


def test_it_needs_lora(project):
    with pytest.raises(UserError, match=r"needs \[lora\]"):
        recipe(project, ON[0], ON[2])


def test_the_resolved_recipe_loads_again(project):
    project.hold_out()
    first = recipe(project, *ON, "eval.temperature=0.5", "max_lag=1")
    project.path.write_text(first.toml())
    assert recipe(project).resolved() == first.resolved()


def test_doctor(stand_in, monkeypatch):
    assert rules.doctor(stand_in.url)[0].ok
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        (check,) = rules.doctor(f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert not check.ok and "does not answer" in check.detail
    for key in ("", "tml-key\n"):
        monkeypatch.setenv("TINKER_API_KEY", key)
        (check,) = rules.doctor(stand_in.url)
        assert not check.ok and "set TINKER_API_KEY" in check.detail
