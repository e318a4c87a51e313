"""The check that needs nothing but a GPU: `python -m benchmarks.gpu`. docs/benchmarks.md says what it does."""
