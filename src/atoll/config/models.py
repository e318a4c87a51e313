"""Find the files of a named model: a hub name, a folder, a URL, a LoRA adapter, or weights in a run.

A checkpoint or an adapter is first written as a whole model, into this machine's cache. Every learner, sampler and
teacher can then load it as it loads any other model.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from atoll.config.identity import digest
from atoll.core.errors import UserError
from atoll.core.vision import VisionSettings, read_json
from atoll.envs.file.replies import end_id
from atoll.gateway.render import ChatSettings, Renderer
from atoll.model.chat_files import write_stop_ids, write_template
from atoll.model.settings import LoraSettings, fetch
from atoll.store.files import LOCK, file_hash, write_folder
from atoll.store.folder import RunFolder
from atoll.store.names import RunWeights, find_weights
from atoll.store.objects import cache_home


@dataclass(frozen=True)
class NamedModel:
    folder: Path  # a whole model, as transformers opens it
    source: RunWeights | None = None  # if it is from a run

    @property
    def chat(self) -> ChatSettings:
        """The chat settings that it was trained with. The template is among its files."""
        return _chat_settings(self.source.run, template=None) if self.source else ChatSettings()

    @property
    def vision(self) -> VisionSettings | None:
        return _vision_settings(self.source.run) if self.source else None


def find_model(name: str, weights: bool = True, needed_by: tuple[str, ...] = ()) -> NamedModel:
    """Return the model of this name. A path must be absolute. Raises `UserError`.

    With `weights=False`, a download may leave out the weights. `needed_by` are the models that are built on this one.
    """
    if name in needed_by:
        raise UserError(f"model {name} is its own base model")
    needed_by = (*needed_by, name)
    source = find_weights(name)
    if source and not source.export:
        return NamedModel(_from_checkpoint(source, needed_by), source)
    place = source.export if source and source.export else name
    folder = fetch(place, weights)
    if (folder / "adapter_config.json").is_file():
        folder = _from_adapter(fetch(place), source, needed_by)
    return NamedModel(folder, source)


def is_rebuilt(model: Path) -> bool:
    """Return whether this folder was written from a checkpoint or an adapter."""
    return model.parent == cache_home() / "models"


def weight_hashes(model: Path) -> list[str]:
    return [file_hash(file) for file in sorted(model.glob("*.safetensors"))]


def model_hash(model: Path) -> str:
    return digest([file_hash(model / "config.json"), *weight_hashes(model)])


def write_chat_format(folder: Path, renderer: Renderer) -> None:
    """Make a saved model chat as it was trained to. Its files are copies of the base model's, which may not."""
    if renderer.settings.template:
        write_template(folder, renderer.source, renderer.decode([end_id(renderer)]))
    write_stop_ids(folder, renderer.stop_ids, renderer.folder)


def _from_checkpoint(source: RunWeights, needed_by: tuple[str, ...]) -> Path:
    run = source.run
    checkpoint = source.checkpoint
    start = _start(run)
    if "tinker" in start["identity"]:
        raise UserError(f"the checkpoints of {run.name} are on Tinker: name its model/, once the run has finished")

    def write(folder: Path) -> None:
        from atoll.learn import rebuild  # this imports torch

        base = _base_of_run(run, needed_by)
        renderer = _trained_renderer(run, base, checkpoint.state.get("chat_template"))
        adapter = start["made_for"]["adapter"]
        lora = LoraSettings(**adapter) if adapter else None
        rebuild.from_checkpoint(base, checkpoint.path / "actor", lora, renderer.vision, source.frozen_share, folder)
        write_chat_format(folder, renderer)

    return _cached([start["made_for"], checkpoint.state["files"]], write)


def _from_adapter(adapter: Path, source: RunWeights | None, needed_by: tuple[str, ...]) -> Path:
    if source:
        base = _base_of_run(source.run, needed_by)
    else:
        name = read_json(adapter / "adapter_config.json").get("base_model_name_or_path")
        if not isinstance(name, str) or not name:
            raise UserError(f"{adapter / 'adapter_config.json'} does not say what its base_model_name_or_path is")
        with _as_base_of(needed_by[-1]):
            base = find_model(os.path.abspath(name) if os.path.isdir(name) else name, needed_by=needed_by).folder

    def write(folder: Path) -> None:
        from atoll.learn import rebuild  # this imports torch

        rebuild.from_adapter(base, adapter, folder)

    # The card is left out, since it changes when the verdict comes.
    files = [file for folder in (base, adapter) for file in sorted(folder.iterdir()) if file.suffix != ".md"]
    return _cached([(file.name, file_hash(file)) for file in files if file.is_file()], write)


def _base_of_run(run: RunFolder, needed_by: tuple[str, ...]) -> Path:
    """Return the model that a run started from. Trained weights on top of any other would be nonsense."""
    start = _start(run)
    name = start["identity"]["model"]["name"]
    with _as_base_of(run.name):
        base = find_model(name, needed_by=needed_by).folder
    # A run on Tinker knows its model only by name.
    if "tinker" not in start["identity"] and model_hash(base) != start["made_for"]["base_model"]:
        raise UserError(f"{run.name} was trained from {name}, which has changed since")
    return base


@contextmanager
def _as_base_of(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{name} needs its base model: {error}") from None


def _trained_renderer(run: RunFolder, base: Path, stored_template: str | None) -> Renderer:
    """`stored_template` is the text of `chat.template`. A checkpoint of an earlier version lacks it."""
    start = _start(run)
    settings = _chat_settings(run, start["identity"]["chat"].get("template"))
    if stored_template:
        renderer = Renderer(base, stored_template, settings, _vision_settings(run))
    else:
        renderer = Renderer.load(base, settings, _vision_settings(run))
    if renderer.fingerprint != start["made_for"]["tokenizer_or_template"]:
        raise UserError(f"the tokenizer or the chat template has changed since {run.name} was trained with it")
    return renderer


def _chat_settings(run: RunFolder, template: str | None) -> ChatSettings:
    return ChatSettings(**_start(run)["identity"]["chat"] | {"template": template})


def _vision_settings(run: RunFolder) -> VisionSettings | None:
    stored = _start(run)["identity"].get("vision")
    return None if stored is None else VisionSettings(**stored)


def _start(run: RunFolder) -> dict[str, Any]:
    start = run.last("start")
    if not start:
        raise UserError(f"{run.name} has not started, so it has no model")
    return start


def _cached(key: Any, write: Callable[[Path], None]) -> Path:
    """Return the cache's model for `key`, which stands for all that it is made of. `write` makes it if need be."""
    folder = cache_home() / "models" / digest(key)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}{LOCK}"):
        if not folder.exists():
            with write_folder(folder) as draft:
                write(draft)
    return folder
