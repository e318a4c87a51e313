"""A login shell on a real terminal, which lasts for a whole episode."""
