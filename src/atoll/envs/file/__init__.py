"""The environment of kind "file" reads finished episodes, for SFT, DPO and distillation, instead of sampling them."""
