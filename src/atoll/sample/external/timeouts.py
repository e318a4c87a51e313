"""How long atoll waits for vLLM or SGLang."""

QUICK_SECONDS = 300.0  # for an ordinary call
SLOW_SECONDS = 1800.0  # for starting, for loading weights, or for finishing a constrained reply
