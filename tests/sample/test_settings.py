import pytest

from atoll.sample.settings import SamplerSettings

URLS = {"kind": "vllm", "urls": ["http://localhost:8000"], "folder": "/shared"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gpus": 2}, "gpus has no effect"),
        ({"shares_gpu": True}, "shares_gpu has no effect"),
        ({**URLS, "kind": "embedded"}, "urls has no effect"),
        ({**URLS, "replicas": 2}, "replicas has no effect"),
        ({**URLS, "args": ["-x"]}, "args has no effect"),
        ({**URLS, "transfer": "collective"}, "folder has no effect"),
        ({**URLS, "folder": None}, "needs a folder"),
        ({**URLS, "shares_gpu": True}, "not for urls"),
        ({**URLS, "urls": ["localhost:8000"]}, "must be like"),
        ({**URLS, "urls": ["http://localhost:99999"]}, "must be like"),
        ({**URLS, "urls": ["http://me:secret@localhost"]}, "no password"),
        ({**URLS, "urls": ["http://localhost/", "http://localhost/v1"]}, "twice"),
        ({"kind": "sglang", "shares_gpu": True, "transfer": "collective"}, "one GPU"),
    ],
)
def test_keys_that_do_not_go_together(keys, message):
    with pytest.raises(ValueError, match=message):
        SamplerSettings(**keys)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"kind": "embedded", "transfer": "disk"},
        {"replicas": 2},
        URLS,
        {"kind": "sglang", "gpus": 2, "shares_gpu": True},
    ],
)
def test_settings_load_again_with_their_defaults_spelled_out(keys):
    settings = SamplerSettings(**keys)
    assert SamplerSettings(**settings.model_dump(exclude_none=True)) == settings
