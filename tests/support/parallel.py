"""What the tests of expert parallelism have each rank do."""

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
