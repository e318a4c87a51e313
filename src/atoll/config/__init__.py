"""The recipe: loading it, checking it, and planning a run from it."""
