"""`kind = "file"`: episodes that are read from a file or an earlier run, and not sampled."""
