"""Islands: runs that share their weights now and then, through a syncer."""
