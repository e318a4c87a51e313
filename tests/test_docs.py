"""The manual: its links lead somewhere, its recipes load, and its commands run."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest

from atoll import UserError, recipes
from atoll.algorithms.presets import PRESETS
from atoll.cli.commands import app
from atoll.config import kinds
from atoll.config import load as loading
from atoll.config.load import load
from atoll.config.overrides import parse_overrides
from atoll.config.tables import all_keys
from atoll.core import plugins
from atoll.envs.base import EnvSettings
from atoll.envs.shell import ShellSession

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# These need a server, a service, a second machine or a value of the reader's. Their own parts' tests run their like.
ELSEWHERE = re.compile(
    r"RECIPE|HOST|MODEL|RUN\d|://|path/to|terminal-bench|islands|gsm8k --|atoll (serve|view|gate|data check)"
    r"|report trained"  # the pipeline's run
    r"|tinker|hosted|taskgen|pointing|computer-use"  # services; a model that can write a task, or see
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith(("atoll ", "echo ", "seq "))]


def anchors(file):
    titles = re.findall(r"^#+ (.*)", file.read_text(), re.M)
    return [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_pages_that_the_code_names_exist():
    files = [file for folder in ("src", "examples") for file in (ROOT / folder).rglob("*")]
    texts = [file.read_text() for file in files if file.suffix in (".py", ".toml")]
    named = {found for text in texts for found in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", text)}
    assert named
    for page, anchor in named:
        assert (ROOT / page).exists() and (not anchor or anchor in anchors(ROOT / page)), f"{page}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", PAGES[page].read_text()):
        file = PAGES[page].parent / target if target else PAGES[page]
        assert file.exists(), target
        assert not anchor or anchor in anchors(file), f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_every_command_parses_and_every_override_fits_its_recipe(page):
    for program, *words in commands(page):
        words = [word for word in words[: words.index(">") if ">" in words else None] if word != "HELD_OUT"]
        if program == "atoll":
            app.parse_args(words, exit_on_error=False, print_error=False)
            if words[0] in ("train", "eval", "doctor") and words[1] in recipes.names():
                load(words[1], parse_overrides(word for word in words[2:] if "=" in word))


@pytest.mark.parametrize("page", PAGES)
def test_recipes_have_only_real_keys(page, tmp_path):
    def keys(value, prefix):
        for key, item in value.items():
            yield (name := prefix + key)
            for each in item if isinstance(item, list) else [item]:
                if isinstance(each, dict) and any(other.startswith(f"{name}.") for other in known):
                    yield from keys(each, f"{name}.")

    known = {re.sub(r"\.(N|0)\.", ".", key) for key, _ in all_keys()} | {"agent.options", "envs.options"}
    known |= {key.rsplit(".", count)[0] for key in known for count in (1, 2, 3)}
    for block in blocks(page, "toml"):
        (file := tmp_path / "recipe.toml").write_text(block)
        values = loading.read_toml(file)
        assert set(keys(values, "")) <= known
        if values.keys() >= {"model", "envs"}:
            load(file)


@pytest.mark.slow
def test_the_commands_run_with_a_tiny_model(models, tmp_path, monkeypatch):
    """Each page in a folder of its own, after the quickstart. Runs are cut short, and half of the shell jobs pass."""

    def shrink(path, read=loading.read_toml):
        values = read(path)
        values["model"] = {"name": str(models()), "precision": "fp32"}
        values.setdefault("sampling", {})["max_tokens"] = 3
        values.get("eval", {}).pop("max_tokens", None)
        values.get("algorithm", {}).get("critic", {}).pop("layers", None)
        values.get("algorithm", {})["tasks_per_step"] = 2
        return values | ({"steps": 2} if "steps" in values else {})

    async def grade(session, reply, episode):
        return episode.seed % 2

    def run(program, *words):
        words, target = (words[:-2], words[-1]) if ">" in words else (words, None)
        with redirect_stdout(StringIO()) as output:
            if program == "atoll":
                app(words, exit_on_error=False, result_action="return_value")
            else:
                line = shlex.join([program, *words]).replace(" '|' ", " | ")
                print(subprocess.check_output(["bash", "-c", line], text=True), end="")
        if target:
            assert Path(target).write_text(output.getvalue())

    monkeypatch.setattr(loading, "read_toml", shrink)
    monkeypatch.setattr(EnvSettings, "read", lambda *given, read=EnvSettings.read: read(*given)[:3])
    monkeypatch.setattr("atoll.tasks.hold_out.MIN_TASKS", 3)
    monkeypatch.setattr(ShellSession, "grade", grade)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    Path("sums.csv").write_text("question,answer\n" + "".join(f"{n} + 1,{n + 1}\n" for n in range(9)))
    Path("test.jsonl").write_text(json.dumps({"question": "1 + 1", "answer": "#### 2"}))
    Path("tasks.jsonl").write_text("\n".join(json.dumps({"prompt": f"job {n}", "check": "true"}) for n in range(3)))
    Path("recipe.toml").write_text(recipes.path("quickstart").read_text())
    run("atoll", "train", "quickstart")
    ran = 0
    for page in PAGES:
        for words in (words for words in commands(page) if not ELSEWHERE.search(shlex.join(words))):
            monkeypatch.chdir(tmp_path / page if (tmp_path / page).exists() else shutil.copytree(home, tmp_path / page))
            run(*words)
            ran += 1
    assert ran >= 15


def test_the_contributors_environment_and_method_train(project, monkeypatch):
    (project.folder / "guide.py").write_text("\n".join(blocks("contributing.md", "python")))
    monkeypatch.setitem(kinds.ENVS, "lookup", plugins.load(f"{project.folder}/guide.py:LookupSettings"))
    monkeypatch.setitem(PRESETS, "median", plugins.load(f"{project.folder}/guide.py:Median"))
    table = project.folder / "table.json"
    table.write_text(json.dumps({"train 0": "a", "train 1": "b"}))
    project.values["envs"] = [{"kind": "lookup", "table": "table.json"}]
    project.tasks([{}] * 2)
    assert project.train("steps=1", "algorithm.name=median").steps == 1
    table.write_text(json.dumps({"train 0": "a", "train 1": "c"}))
    with pytest.raises(UserError, match="table has other content"):
        project.train("steps=2", "algorithm.name=median")


def test_the_files_that_the_contributors_guide_names_exist():
    named = set(re.findall(r"`((?:\w+/)+\w+\.py)`", PAGES["contributing.md"].read_text()))
    missing = {name for name in named if not (ROOT / "src/atoll" / name).exists() and not (ROOT / name).exists()}
    assert missing == {"envs/lookup.py", "algorithms/median.py"}  # its two examples


@pytest.mark.parametrize(
    ("page", "names"),
    [("environments.md", kinds.ENVS), ("algorithms.md", [name for name in PRESETS if PRESETS[name].needs_rewards])],
)
def test_every_kind_of_environment_and_every_rl_preset_is_in_a_table(page, names):
    first_cells = "".join(re.findall(r"^\|[^|]*", PAGES[page].read_text(), re.M))
    assert [name for name in names if f"`{name}`" not in first_cells] == []
