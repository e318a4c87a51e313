"""What the tests of expert and pipeline parallelism have each rank do."""

import re
from unittest.mock import patch

from atoll.model import loading


def experts_read(case):
    """The number of experts that this rank has in memory for each of their weights, as it comes from the files."""
    read_layers, counts = loading.read_layers, []

    def watched(*arguments):
        for layer in read_layers(*arguments):
            counts.extend(len(weight.to_local()) for name, weight in layer.items() if ".experts." in name)
            yield layer

    with patch.object(loading, "read_layers", watched):
        case.build()
    return counts


def stored_weights_read(case):
    """For each rank, the layers and other modules of which it has read any values from the files."""
    read = set()

    class Watched:
        def __init__(self, key, stored, block_size):
            self.key, self.values = key, stored[key]

        def __getattr__(self, name):
            return getattr(self.values, name)

        def __getitem__(self, index):
            read.add(re.match(r"model\.(\w+(\.\d+)?)", self.key)[1])
            return self.values[index]

    with patch.object(loading, "_dequantised", Watched):
        return case.build().ranks.all_gather(read)
