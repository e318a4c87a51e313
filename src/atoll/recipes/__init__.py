"""Packaged recipes and their task generators."""
