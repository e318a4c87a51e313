"""What the sampler and the learner share: loading, attention and hashing."""
