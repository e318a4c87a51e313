"""Sandboxes, in which a model's commands run in isolation. They all follow the protocol in `core/sandbox.py`."""
