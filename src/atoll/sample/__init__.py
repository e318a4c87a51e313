"""The samplers, which generate the policy's tokens: atoll's embedded engine, vLLM and SGLang."""
