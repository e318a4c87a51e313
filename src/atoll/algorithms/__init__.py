"""Training methods. Each preset's module has its settings, its advantages and its loss."""
