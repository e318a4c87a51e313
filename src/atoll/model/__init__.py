"""The model code that the sampler and the learner share: loading and saving, LoRA, attention, vision and hashing."""
