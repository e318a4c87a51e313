"""Object storage: any fsspec URL in place of a path."""
