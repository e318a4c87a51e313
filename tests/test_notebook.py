"""Notebooks, in a real kernel."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from atoll.store.folder import RunFolder

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[1] / "examples/notebook/train.ipynb"

INTERRUPTED = """
import asyncio, os, signal, time
import atoll

assert asyncio.get_running_loop()
steps = 0

async def score(task, reply):
    return len(reply) % 2

def credit(groups):
    global steps
    steps += 1
    for _ in range(2 if steps == 3 else 0):  # Jupyter's stop button sends this signal, and users press it twice
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.6)
    return {episode.id: episode.reward for group in groups for episode in group}

recipe = VALUES | {"envs": [{"kind": "answer", "tasks": [{"prompt": f"{n}?"} for n in range(9)], "grader": score}]}
recipe["algorithm"]["credit"] = credit
"""
RESUMED = """
import gc
assert not [each for each in gc.get_objects() if type(each).__name__ == "Network"], "the model was not freed"
atoll.train(recipe).steps
"""


def execute(notebook, folder, monkeypatch, **options):
    """Return each update of a display that the kernel sent."""
    monkeypatch.setenv("IPYTHONDIR", str(folder / "ipython"))
    updates = []

    class Client(NotebookClient):
        def process_message(self, message, *arguments):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"])
            return super().process_message(message, *arguments)

    Client(notebook, resources={"metadata": {"path": str(folder)}}, **options).execute()
    return updates


def test_the_example_trains_a_real_model_and_shows_its_report(tmp_path, monkeypatch):
    notebook = nbformat.read(EXAMPLE, 4)
    updates = execute(notebook, tmp_path, monkeypatch)
    (cell,) = [cell for cell in notebook.cells if "atoll.train(" in cell.source]
    page = cell.outputs[-1].data["text/html"]
    assert "Verdict: improved" in page and "Grader: brief" in page and "<polyline" in page
    assert any("<polyline" in update.get("text/html", "") for update in updates)


def test_an_interrupted_cell_is_saved_and_resumes(project, monkeypatch):
    values = project.values | {"steps": 6, "agent": {"max_turns": 1}}
    sources = [INTERRUPTED.replace("VALUES", repr(values)), "atoll.train(recipe)", RESUMED]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    execute(notebook, project.folder, monkeypatch, allow_errors=True)
    _, stopped, resumed = notebook.cells
    assert [output.ename for output in stopped.outputs if "ename" in output] == ["KeyboardInterrupt"]
    assert "Saved. Run the cell again" in "".join(output.get("text", "") for output in stopped.outputs)
    assert resumed.outputs[-1].data["text/plain"] == "6"
    events = RunFolder.open(project.out).log.events
    assert [event["reason"] for event in events if event["type"] == "stop"] == ["interrupted", "finished"]
    assert [event["step"] for event in events if event["type"] == "step"] == list(range(1, 7))
