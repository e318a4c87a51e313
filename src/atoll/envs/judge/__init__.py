"""A judge as the reward: another model scores each episode against a rubric, or ranks the episodes of a group."""
