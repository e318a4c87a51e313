"""`atoll doctor`: check a machine and a recipe before a run."""
