"""From tasks to graded episodes: the scheduler, and the worker that runs each episode."""
