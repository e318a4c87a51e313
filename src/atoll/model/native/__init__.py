"""C kernels for Llama, Qwen and Granite on an x86 CPU. They are compiled when the model is loaded."""
