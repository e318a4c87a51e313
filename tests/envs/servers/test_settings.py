import pytest

from atoll.config.load import load
from atoll.core.errors import UserError
from atoll.envs.base import Context
from atoll.envs.servers.base import row_arguments
from atoll.envs.servers.settings import McpSettings, OpenEnvSettings
from atoll.placement.files import worker_files
from tests.support.outside import ROOT
from tests.support.servers import task

EXAMPLE = ROOT / "examples/tool-server"
URL = "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "either `command`"),
        ({"url": URL, "command": ["a"]}, "either `command`"),
        ({"command": ["a"]}, "must tell the server its port"),
        ({"url": "localhost:8000"}, "http://"),
        ({"url": "https://example.com?key=hunter2"}, "give credentials in the environment"),
        ({"url": "http://example.com", "key_variable": "K"}, "in the clear"),
        ({"url": URL, "key_variable": "sk-hunter2"}, "not its value"),
        ({"url": URL, "key_variable": "hf_hunter2"}, "not its value"),
        ({"url": URL, "secrets": ["K"]}, "no effect"),
        ({"url": URL, "verifier": "v", "reward": "last"}, "no effect"),
    ],
)
def test_mistakes_in_the_table(table, message):
    with pytest.raises(UserError, match=message) as error:
        load(EXAMPLE / "recipe.toml", {"envs": [{"kind": "openenv", **table}]})
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("keys", "row", "message"),
    [
        ({}, {}, "MCP has no rewards"),
        ({"verifier": "v"}, {"verifier": "w"}, "under `hide`"),
        ({"verifier": "v"}, {"reset": {"a": 1}}, "no effect"),
        ({"verifier": "v"}, {"verify": "[1]"}, "must be an object"),
        ({"verifier": "v"}, {"verify": "{a"}, "not valid JSON"),
    ],
)
def test_mistakes_in_a_row(keys, row, message):
    with pytest.raises(ValueError, match=message):
        McpSettings(url=URL, **keys).check_task(task(**row))


def test_a_cell_holds_arguments_as_json():
    assert [row_arguments(task(reset=cell), "reset") for cell in ('{"a": 1}', " ")] == [{"a": 1}, {}]


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"command": ["no-such-program"]}, "is not a program"), ({"url": URL, "key_variable": "NO_SUCH_KEY"}, "not set")],
)
def test_what_stops_a_run_before_it_starts(keys, message):
    (check,) = McpSettings(**keys).doctor(Context(1), [])
    assert not check.ok and message in check.detail


def test_the_recipe_travels_with_its_server():
    recipe = load(EXAMPLE / "recipe.toml")
    assert EXAMPLE / "server.py" in worker_files(recipe)
    with pytest.raises(UserError, match="repeatable"):
        load(EXAMPLE / "recipe.toml", {"repeatable": True})


def test_a_rows_keys_may_be_in_any_case():
    with pytest.raises(ValueError, match="`verify` has no effect"):
        OpenEnvSettings(url=URL).check_task(task(Verify='{"a": 1}'))
    assert row_arguments(task(RESET='{"seed": 1}'), "reset") == {"seed": 1}


def test_a_placeholder_for_a_key_garbles_nothing(monkeypatch):
    monkeypatch.setenv("K", "x")
    assert OpenEnvSettings(url=URL, key_variable="K").redacted("text") == "text"


@pytest.mark.parametrize(("tables", "keys"), [(2, {}), (1, {"cluster.rollout_workers": 2}), (1, {"islands.count": 2})])
def test_an_mcp_server_is_shared_only_if_it_keeps_sessions_apart(tables, keys):
    table = {"kind": "mcp", "url": URL, "verifier": "score", "tasks": "x.jsonl"}
    with pytest.raises(UserError, match="one MCP server at once"):
        load(EXAMPLE / "recipe.toml", {"envs": [table] * tables, **keys})
    load(EXAMPLE / "recipe.toml", {"envs": [table | {"sessions": 1}] * tables, **keys})


def test_keys_and_secrets_are_passed_on_to_rollout_workers(monkeypatch):
    for name in "KS":
        monkeypatch.setenv(name, "hunter2")
    envs = [{"kind": "mcp", "url": URL, "key_variable": "K"}, {"kind": "mcp", "command": ["a"], "secrets": ["S"]}]
    assert load(EXAMPLE / "recipe.toml", {"envs": envs, "cluster": {}}).forwarded_variables == ["K", "S"]
