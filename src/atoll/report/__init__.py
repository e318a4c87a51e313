"""Statistics and the verdict."""
