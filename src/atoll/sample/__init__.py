"""SamplerPool: the embedded engine, vLLM and SGLang."""
