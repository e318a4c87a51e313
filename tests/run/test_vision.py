"""Whole runs of tiny models that see."""

import pickle
import subprocess
import sys

import httpx
import pytest

from atoll.algorithms.samples import to_samples
from atoll.core.errors import UserError
from atoll.core.images import Image, content, for_openai
from atoll.core.vision import VisionSettings
from tests.support import lookers
from tests.support.runs import Project
from tests.support.seeing import Reference, noise, prompt, seeing
from tests.support.servers import MCP, serving

pytestmark = pytest.mark.slow

SCREEN = noise(9, 16, 30)


@pytest.fixture
def project(tmp_path, seers):
    project = Project(tmp_path, seers())
    project.tasks([{"image": noise(n).uri, "screens": [SCREEN.uri]} for n in range(4)])
    return project


def on_policy(project):
    steps = project.events("step")
    assert {(episode.status, episode.detail) for episode in project.episodes()} == {("ok", None)}
    return steps and all(step["gap"]["0"]["max"] < 1e-4 and step["grad_norm"] > 0 for step in steps)


def test_a_run_trains_on_images_resumes_and_leaves_a_model_that_transformers_opens(project, seers):
    project.hold_out(2, image=noise(7).uri, screens=[SCREEN.uri])
    words = "vision.frozen=false", "vision.max_size=32", "algorithm.kl=0.1", "eval.samples=1", "sampling.max_tokens=2"
    project.train(*words, "steps=1")
    project.train(*words)
    assert on_policy(project)
    last = project.episodes()[-1]
    assert last.split == "eval" and [shown.image for shown in last.prompt_images(1)] == [noise(7), SCREEN]
    (sample,) = pickle.loads(pickle.dumps(to_samples(last, 1.0)))  # as it would go to another machine
    expected = Reference(project.out / "model").logprobs(sample.ids, sample.images, sample.positions)
    assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_so_do_a_critic_and_an_adapter_with_one_image_in_context(project, seers):
    del project.values["algorithm"]["group_size"]
    project.tasks([{"image": noise(n).uri, "screens": [SCREEN.uri]} for n in range(4)])
    words = "algorithm.name=ppo", "algorithm.critic.warmup_steps=0", "lora.rank=2", "vision.max_images=1"
    project.train(f"model.name={seers('qwen2_5_vl')}", "steps=1", *words)
    assert on_policy(project)
    assert all([shown.image for shown in each.prompt_images(1)] == [SCREEN] for each in project.episodes())


def test_an_outside_agent_trains_on_a_photograph_and_a_servers_screenshots_in_each_api(project, seers):
    noise(5).pixels().save(photograph := project.folder / "photograph.jpg")
    screens = [noise(n, 6, 4) for n in range(2)]
    asked = " ".join(each.png.hex() for each in screens)
    project.values["agent"] = {"kind": "function", "function": f"{lookers.__file__}:agent", "max_turns": 3}
    project.values["algorithm"] |= {"tasks_per_step": 3, "group_size": 2, "kl": 0.1}
    with serving(MCP) as url:
        project.values["envs"] = [{"kind": "mcp", "url": f"{url}/mcp", "verifier": "score", "sessions": 1}]
        row = {"image": photograph.name, "verify": {"wanted": ["a"]}}
        project.tasks([row | {"prompt": f"{api} {asked}"} for api in lookers.APIS])
        project.train("steps=1", f"model.name={seers('qwen2_5_vl')}")
    episodes, shown = project.episodes(), [Image.read(photograph.read_bytes()), *screens]
    assert [episode.status for episode in episodes] == ["ok"] * 6 and project.events("step")[0]["gap"]["0"][
        "max"
    ] < 1e-4
    assert {file.stem for file in (project.out / "images").iterdir()} == {image.hash for image in shown}
    reference = Reference(seers("qwen2_5_vl"))
    for episode in episodes:
        (sample,) = to_samples(episode, 1.0)  # each turn extends the last
        assert len(episode.turns) == 3 and [each.image for each in sample.images] == shown
        if 257 not in [sample.ids[place] for place in sample.positions]:  # transformers would take it for an image's
            expected = reference.logprobs(sample.ids, sample.images, sample.positions)
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_serve_shows_images_to_a_model_that_a_recipe_would_have_to_ask(seers):
    command = [sys.executable, "-m", "atoll", "serve", seers("qwen3_5"), "--temperature", "0", "--precision", "fp32"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url, asked = (
                process.stdout.readline().split()[-1],
                {"role": "user", "content": for_openai(content([SCREEN]))},
            )
            reply = httpx.post(f"{url}/v1/chat/completions", json={"messages": [asked], "max_tokens": 1}, timeout=300)
        finally:
            process.kill()
    ids, images = prompt(seeing(seers("qwen3_5"), VisionSettings()), SCREEN)
    assert images and reply.json()["usage"]["prompt_tokens"] == len(ids)


def test_a_model_that_cannot_see_is_refused_a_tasks_image_and_trains_past_an_observations(project, models):
    with pytest.raises(UserError, match=r"task train0 has an image, but .* takes text only"):
        project.train(f"model.name={models()}")
    project.tasks([{"screens": [SCREEN.uri]}] * 2)
    project.train(f"model.name={models()}", "steps=1")
    assert on_policy(project) and not any(episode.prompt_images(1) for episode in project.episodes())


def test_what_cannot_work_is_refused_before_a_model_loads(project, seers):
    project.tasks([{"images": [noise(0).uri, noise(1, 201, 1).uri]}])
    for words, cause in {
        "vision.max_images=1": "task train0 has 2 images, over vision.max_images = 1",
        "steps=1": "task train0: an image of 201 by 1 pixels",
        "sampler.kind=vllm": "to vllm only for Qwen with a frozen tower",
        f"sampler.kind=sglang model.name={seers('qwen3_vl')} vision.frozen=false": "to sglang only for Qwen",
    }.items():
        with pytest.raises(UserError, match=cause):
            project.train(*words.split())
    for row, cause in [
        ({"image_path": "a.png"}, 'set columns = { image = "image_path" }'),
        ({"prompt": "What is <image>?", "image": None}, "its prompt has <image>, but its row has no `image`"),
    ]:
        project.tasks([row])
        with pytest.raises(UserError, match=cause):
            project.train()
    assert not project.out.exists()


ASKED = {"role": "user", "content": [{"type": "text", "text": "Is "}, {"type": "image"}, {"type": "text", "text": "?"}]}
LATER = [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Sure?"}]


def from_rows(project, name, rows):
    project.values = {key: project.values[key] for key in ("out", "model")} | {"steps": 1, "envs": [{"kind": "file"}]}
    project.values["algorithm"] = {"name": name, "tasks_per_step": len(rows)}
    project.tasks(rows)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Is <image>?", "completion": "Yes."},
        {"prompt": None, "messages": [ASKED, *LATER, {"role": "assistant", "content": "Yes."}]},
    ],
    ids=["prompt", "messages"],
)
def test_sft_has_transformers_loss_on_rows_with_images(project, seers, row):
    from_rows(project, "sft", [row | {"images": [noise(n).uri]} for n in range(2)])
    project.train()
    samples, reference = [s for episode in project.episodes() for s in to_samples(episode, 1.0)], Reference(seers())
    assert sorted(shown.image.hash for s in samples for shown in s.images) == sorted(noise(n).hash for n in range(2))
    assert "User: Is <fake_token_around_image>" in seeing(seers()).decode(samples[0].ids)
    logprobs = [each for s in samples for each in reference.logprobs(s.ids, s.images, s.positions).tolist()]
    assert project.events("step")[0]["loss"] == pytest.approx(-sum(logprobs) / len(logprobs), abs=1e-4)


def test_dpo_takes_an_image_and_a_row_that_would_lose_one_is_refused(project):
    image = {"image": SCREEN.uri}
    for row, cause in [
        ({"prompt": None, "text": "Words."}, "needs `prompt` or `messages`"),
        ({"prompt": None, "messages": [LATER[1], LATER[0], ASKED, LATER[0]]}, "before the assistant's first"),
        ({"completion": "Yes."}, "over the context of 60"),
    ]:
        from_rows(project, "sft", [row | image])
        with pytest.raises(UserError, match=cause):
            project.train("sampling.context=60")
    from_rows(project, "dpo", [{"chosen": "Yes.", "rejected": "No."} | image])
    project.train()
    assert [[shown.image for shown in each.prompt_images(0)] for each in project.episodes()] == [[SCREEN]] * 2
    assert project.events("step")[0]["grad_norm"] > 0
