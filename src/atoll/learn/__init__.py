"""The learner, which packs samples into prefix trees, computes a loss on them, and updates a model's weights."""
