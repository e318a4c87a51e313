"""Computer use: the model sees screenshots of a real Chromium, and acts by coordinates and keys.

`settings.py` is the recipe's table. A run's episodes share one browser (`chromium.py`). Each episode (`session.py`) has
a window (`window.py`) that stays on one site (`sites.py`), and `actions.py` parses what the model does there.
"""
