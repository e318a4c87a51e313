import pytest

from atoll.core import credentials
from atoll.core.blame import blame
from atoll.core.errors import UserError


@pytest.mark.parametrize(
    "options",
    [
        {"db": "postgresql://me:hunter22@db.test/x"},
        {"db": "redis://:hunter22@db.test"},
        {"db": "host=db.test user=me password=hunter22"},
        {"url": "https://api.test/v1?user=me&api_key=hunter22"},
        {"db": "postgresql://me:a/hunter22@x@db.test/x"},
        {"db": "me:hunter22@tcp(db.test:3306)/x"},
        {"db": "postgresql://me:$hunter22@db.test/x"},
        {"password": "hunter22"},
        {"password": "$hunter22"},
        {"pass": "hunter22"},
        {"secret": "!hunter22"},
        {"api_keys": ["hunter22"]},
        {"auth": ["me", "hunter22"]},
        {"password": 22222222},
        {"db": {"dbPassword": "hunter22"}},
        {"judge_key": "hunter22"},
        {"headers": {"Authorization": "Bearer hunter22"}},
        {"judge": "sk-proj-hunter22hunter22hunter22"},
        {"run": ["tool", "--token", "hunter22"]},
        {"run": ["tool", "--password=hunter22"]},
    ],
)
def test_a_stored_recipe_has_no_credential_and_loads_again_with_its_variables(options, monkeypatch):
    values = {"agent": {"options": options}}
    stored, variables = credentials.hide(values)
    assert "22" not in repr(stored) and credentials.hide(stored) == (stored, {})
    with pytest.raises(UserError, match="set ATOLL_HIDDEN_AGENT_OPTIONS_"):
        credentials.restore(stored)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert credentials.restore(stored) == values


def test_ordinary_settings_are_stored_as_they_are():
    options = {
        "answer_key": "answer",
        "eos_token": "</s>",
        "max_tokens": "512",
        "url": "http://a.test:80/@me",
        "key_file": "/a/key1.pem",
    }
    options |= {"pass": 1, "stop_tokens": ["<|im_end|>"], "keys": ["question", "answer"]}
    values = {"agent": {"options": options}, "envs": [{"key_variable": "MY_KEY_123", "system": "password: guess"}]}
    assert credentials.hide(values) == (values, {})


@pytest.mark.parametrize(
    "error",
    [
        "Incorrect API key provided: hunter22x",
        "401 for {'Authorization': 'Bearer hunter22x'}",
        "bad key sk-ant-hunter22xhunter22x",
        "cannot reach mysql://me:hunter22x@db.test",
        "login failed with password=hunter22x;",
    ],
)
def test_an_error_loses_what_looks_like_a_credential(error):
    assert "hunter22x" not in credentials.redact_error(error)


@pytest.mark.parametrize("error", ["KeyError: 'answer'", "unexpected token: SELECT", "no file task-list-of-many-words"])
def test_other_errors_stay(error):
    assert credentials.redact_error(error) == error


def test_an_error_loses_the_credentials_that_its_code_held():
    class Client:
        def __init__(self):
            self.api_key = "plainwords"

        def ask(self):
            raise RuntimeError(f"refused {self.api_key}")

    with pytest.raises(RuntimeError) as raised:
        Client().ask()
    failure = blame("grader", raised.value)
    assert failure.detail == "RuntimeError: refused <hidden>" and "plainwords" not in failure.traceback


def test_an_observation_loses_a_variable_that_the_recipe_lists(monkeypatch):
    monkeypatch.setattr(credentials, "_learned", {})
    monkeypatch.setenv("MY_FRUIT", "pear-and-plum")
    credentials.learn(["the-recipes-own"])
    credentials.learn_variables(["MY_FRUIT"])
    assert credentials.redact_observation("V=pear-and-plum the-recipes-own") == "V=$MY_FRUIT the-recipes-own"
