"""Complete the learner's weights to all that the model's files have, which is what a server loaded at its start."""

from collections.abc import Iterable
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from atoll.model import saving
from atoll.model.loading import weight_files
from atoll.model.network import Network
from atoll.model.weights import Part


class BaseFiles:
    """Follows one publication, and finds the tensors of the files that it has left out.

    Those are the parts that the learner does not load, such as the vision tower of a model that is trained on text, or
    a head that predicts further tokens. They never change, so they are read from the files.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._files: dict[str, Path] = {}  # by the name of a tensor
        for path in weight_files(network.folder):
            with safe_open(path, "pt") as file:
                self._files |= dict.fromkeys(file.keys(), path)
        self._sent: set[str] = set()

    def as_saved(self, layer: Part) -> Part:
        """Give a layer the names and layout of the files. A tied weight gets each name that it has there."""
        saved = saving.as_saved(self._network, layer)
        self._sent |= saved.keys()
        for alias, name in self._network.model.all_tied_weights_keys.items():
            if name not in layer:
                continue
            under_alias = saving.as_saved(self._network, {alias: layer[name]})
            if under_alias.keys() <= self._files.keys():
                saved |= under_alias
                self._sent |= under_alias.keys()
                # The files may have the weight under its alias alone.
                self._sent -= saving.as_saved(self._network, {name: layer[name]}).keys() - self._files.keys()
        return saved

    def unsent(self) -> list[str]:
        """Return the names of the files' other tensors, once `as_saved` has seen every layer."""
        if not self._sent <= self._files.keys():
            return []  # a weight has another name in the files, so its untrained value would be among the others
        return sorted(self._files.keys() - self._sent)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        tensors = {}
        for name in names:
            with safe_open(self._files[name], "pt") as file:
                tensors[name] = file.get_tensor(name)
        return tensors
