"""The loop and what it calls directly: the training step, weight updates, saving and evaluation. See `loop.py`."""
