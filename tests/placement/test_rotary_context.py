import pytest

from atoll.config.load import load
from atoll.model.hardware import Hardware
from atoll.placement.models import make_actor, make_sampling_network
from tests.model.test_rotary import LONG_FACTORS, ORIGINAL, SHORT_FACTORS, longrope


@pytest.mark.parametrize(("context", "factors"), [(ORIGINAL, SHORT_FACTORS), (ORIGINAL + 1, LONG_FACTORS)])
def test_the_recipes_context_chooses_the_factors_of_the_learner_and_the_sampler(tmp_path, context, factors):
    folder, hardware = longrope(tmp_path, "phi3"), Hardware("cpu", "fp32")
    recipe = load("quickstart", {"sampling.context": context, "sampling.max_tokens": 4})
    for network in (make_actor(recipe, folder, hardware).network, make_sampling_network(recipe, folder, hardware)):
        assert network.body.rotary_emb.inv_freq[0] == 1 / factors[0]
