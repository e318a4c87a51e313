"""Run a GPU's path through the sampler on a CPU, with a stand-in for CUDA graphs."""

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from atoll.sample import graphs, paged, paged_passes


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Tape(TorchDispatchMode):
    """Records operators. Like a CUDA graph, a replay runs none of our Python, and uses the memory of the recording."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        self.calls.append((operator, arguments, options or {}, result))
        return result

    def pin(self):
        """Note each address, so that `replay` fails where a real graph would read memory that has been freed."""
        self.addresses = [(tensor, tensor.data_ptr()) for tensor in tensors_in(self.calls)]

    def replay(self):
        assert all(tensor.data_ptr() == address for tensor, address in self.addresses), "a tensor has moved"
        for operator, arguments, options, result in self.calls:
            for old, new in zip(tensors_in(result), tensors_in(operator(*arguments, **options)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def use_paged(monkeypatch, kernel=paged.gather_and_attend):
    """Return counts of the captures and replays that follow."""
    counts = {"captures": 0, "replays": 0}

    class Recorder:
        def capture(self, forward):
            counts["captures"] += 1
            with Tape() as tape:
                output = forward()
            tape.pin()

            def replay():
                counts["replays"] += 1
                tape.replay()

            return graphs.Graph(replay, output)

    monkeypatch.setitem(paged_passes.KERNELS, "cpu", kernel)
    monkeypatch.setattr(graphs, "Recorder", Recorder)
    return counts
