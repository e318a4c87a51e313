import pytest
import torch

from atoll.model.transfers import saving_on_host
from tests.support.waits import as_on_a_gpu

VIEWS = {
    "permuted": lambda x: x.permute(1, 0, 2),
    "with gaps": lambda x: x[1:, :, 1:3],
    "expanded": lambda x: x[:, :1].expand(-1, 5, -1),
    "scalar": lambda x: x[1, 1, 1],
}


@pytest.mark.parametrize("view", VIEWS)
def test_an_offloaded_tensor_comes_back_with_its_strides(view):
    tensor = VIEWS[view](torch.randn(2, 3, 4, requires_grad=True))
    with as_on_a_gpu(), saving_on_host():
        result = tensor.sin()
    saved = result.grad_fn._saved_self
    assert saved.equal(tensor) and saved.stride() == tensor.stride()
    assert saved.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr()
