"""Count, on a CPU, the times at which the host would wait for a GPU.

    with as_on_a_gpu(), count_waits() as waits:
        learner.step(samples)
    print(waits.total(), waits)  # a Counter of "what at file:line"

Every tensor is taken to be on the device, except one that was made from Python or NumPy data with no `device`, or by
`.cpu()`, or computed from such tensors alone. Waits inside one of PyTorch's own operators are not seen.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These read a value, or give a result whose shape depends on values.
WAITING_OPERATORS = {
    *("_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"),
}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def _on_host(tensor):
    return not tensor.is_sparse and getattr(tensor.untyped_storage(), "on_host", False)


def _placed(tensor, on_host):
    if not tensor.is_sparse:
        tensor.untyped_storage().on_host = on_host
    return tensor


class _Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = Counter()

    def count(self, what):
        frame = sys._getframe()
        while frame.f_code.co_filename == __file__ or frame.f_globals["__name__"].startswith("torch."):
            frame = frame.f_back
        self.waits[f"{what} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        name = operator.overloadpacket.__name__
        inputs = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        result = operator(*arguments, **options)
        if name == "lift_fresh" or (inputs and all(map(_on_host, inputs))):
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor):
                    _placed(leaf, on_host=True)
        elif name in WAITING_OPERATORS:
            self.count(name)
        elif name in INDEXING:
            if any(index.dtype == torch.bool or _on_host(index) for index in arguments[1] if index is not None):
                self.count("indexing by a mask or from the host")
        elif name == "copy_":
            non_blocking = arguments[2:] == (True,)
            if _on_host(arguments[0]) != _on_host(arguments[1]) and arguments[1].ndim and not non_blocking:
                self.count("copy_")
        elif any(_on_host(tensor) and tensor.ndim for tensor in inputs):
            raise RuntimeError(f"{name} got tensors on both the host and the device")
        return result

    def reading(self, method):
        def read(tensor, *arguments, **options):
            result = method(tensor, *arguments, **options)
            if _on_host(tensor):
                return result
            self.count(method.__name__)
            return _placed(result.clone(), on_host=True) if isinstance(result, Tensor) else result

        return read

    def creating(self, function):
        def create(*arguments, **options):
            result = function(*arguments, **options)
            if not _on_host(result) or (options.get("device") is None and function.__name__ != "new_tensor"):
                return result
            self.count("a blocking copy")
            return _placed(result.clone(), on_host=False)

        return create

    def moving(self, method):
        def to(tensor, *arguments, **options):
            result = method(tensor, *arguments, **options)
            target = options.get("device", arguments[0] if arguments else None)
            to_host = isinstance(target, str) and target == "cpu"  # the device is named by a torch.device or a tensor
            if target is None or isinstance(target, torch.dtype):
                return result
            if isinstance(target, Tensor):
                to_host = _on_host(target)
            if to_host == _on_host(tensor):
                return result
            if not options.get("non_blocking"):
                self.count("a blocking copy")
            return _placed(result.clone(), to_host)

        return to


@contextmanager
def count_waits():
    counter = _Counter()
    with pytest.MonkeyPatch.context() as patch:
        # On a CPU, these never reach the dispatcher.
        for name in ("tolist", "cpu", "numpy"):
            patch.setattr(Tensor, name, counter.reading(getattr(Tensor, name)))
        for owner, name in (torch, "tensor"), (torch, "as_tensor"), (Tensor, "new_tensor"):
            patch.setattr(owner, name, counter.creating(getattr(owner, name)))
        patch.setattr(Tensor, "to", counter.moving(Tensor.to))
        with counter:
            yield counter.waits


@contextmanager
def as_on_a_gpu():
    """Make code that asks a tensor `is_cpu` take its other path, and give attention a GPU's blocks."""
    from atoll.model import attention

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tensor, "is_cpu", False)
        patch.setattr(attention, "CPU_BLOCK", attention.BLOCK)
        yield
