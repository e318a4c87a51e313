import torch

from atoll.model.compute import Compute


async def test_denormals_are_flushed_on_its_threads_and_not_on_the_callers():
    def denormals():
        threads = torch.get_num_threads()
        torch.set_num_threads(2)
        try:
            return int((torch.full((2**20,), 1e-30) * 1e-10).view(torch.int32).count_nonzero())
        finally:
            torch.set_num_threads(threads)

    with Compute() as compute:
        assert await compute(denormals) == 0
    assert denormals() == 2**20
