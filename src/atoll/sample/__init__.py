"""Samplers: the embedded engine, vLLM and SGLang."""
