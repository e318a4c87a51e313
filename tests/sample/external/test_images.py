from dataclasses import replace

import pytest

from atoll.core.errors import EpisodeFailure
from atoll.core.sampling import Request
from atoll.model.hardware import Hardware
from atoll.sample.external import connect
from atoll.sample.server import ReplicaSpec
from atoll.sample.settings import SamplerSettings
from tests.sample.external.test_client import Policy
from tests.sample.external.test_runs import assert_on_policy, table
from tests.support.seeing import noise, prompt, seeing

pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def model(seers):
    return seers("qwen3_vl")


@pytest.mark.parametrize(("kind", "words"), [("vllm", "vision.max_size=32"), ("sglang", "lora.rank=4")])
def test_a_server_sees_what_the_learner_sees(project, kind, engines, words):
    project.tasks([{"images": [noise(n, 70, 50).uri, noise(9, 16, 30).uri]} for n in range(4)])
    project.train(*table(kind=kind, command=engines.command(kind)), "agent.max_turns=1", "sampling.max_tokens=3", words)
    assert_on_policy(project)
    assert all(len(episode.turns[0].images) == 2 for episode in project.episodes())


async def test_a_prompt_that_the_server_would_change_fails(kind, model, by_url, engines, tmp_path):
    renderer, engine = seeing(model), by_url(kind)
    ids, images = prompt(renderer, noise(0), "a")
    settings, request = (
        SamplerSettings(kind=kind, urls=[engine.url], folder=tmp_path),
        Request(ids, 1, 0, images=images),
    )
    replica = ReplicaSpec(settings, model, Hardware("cpu", "fp32"), None, 512, tmp_path / "log", engine.url)
    async with connect(replace(replica, layout=replace(renderer.layout, longest_edge=256))) as server:
        await Policy(engines).publish(server)
        with pytest.raises(EpisodeFailure, match=f"tokens of a prompt with images, and not {len(ids)}"):
            await server.generate(request)
        with pytest.raises(EpisodeFailure, match="sampled an image's placeholder"):
            await server.generate(replace(request, prompt_ids=[*ids, renderer.layout.placeholder]))
