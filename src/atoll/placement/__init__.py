"""Where the learners, samplers and rollout workers run: this process, Ray, Tinker or a cloud."""
