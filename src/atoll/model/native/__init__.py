"""Kernels in C for Llama and Qwen on an x86 CPU, compiled as the model loads."""
