"""The learner: prefix-tree packing, losses and the optimizer."""
