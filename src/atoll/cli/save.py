"""`atoll save` writes any named model as a folder that other programs open."""

import shutil
from pathlib import Path

from atoll.config.models import find_model
from atoll.config.tables import build
from atoll.core.errors import UserError
from atoll.model.settings import SIDE_FILES, ModelSettings
from atoll.report.card import model_card
from atoll.store.cards import write_card
from atoll.store.files import write_folder
from atoll.store.folder import refuse_a_runs_place


def save_model(name: str, out: Path) -> None:
    refuse_a_runs_place(out)
    if out.exists():
        raise UserError(f"{out} exists already: choose another --out")
    model = find_model(build(ModelSettings, {"name": name}, "", Path.cwd()).name)
    with write_folder(out) as draft:
        for pattern in (*SIDE_FILES, "*.safetensors"):
            for file in model.folder.glob(pattern):
                shutil.copyfile(file, draft / file.name)
        if model.source:
            run = model.source.run
            card = model_card(run.name, run.file("recipe.toml"), run.log.live(), model.source.step, is_adapter=False)
            write_card(draft, card)
