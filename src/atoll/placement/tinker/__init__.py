"""The learner and the sampler on the Tinker service."""
