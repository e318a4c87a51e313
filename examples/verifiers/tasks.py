"""A row names a task by its place in the verifiers taskset."""


def train():
    return ({"index": index} for index in range(40))


def held_out():
    return ({"index": index} for index in range(40, 48))
