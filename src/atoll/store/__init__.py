"""What a run keeps: its folder, event log, episodes and checkpoints, on disk or at any fsspec URL."""
