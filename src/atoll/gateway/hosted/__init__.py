"""A hosted model as the policy of an evaluation. It takes messages and not token ids, so it cannot be trained.

recorder.py   the agent's messages become a Chat Completions request, in place of `gateway/recorder.py`
turns.py      the episode's limits are applied and the turn is stored, as `gateway/turn_sampler.py` does
model.py      the request is sent, in place of a sampler
"""
