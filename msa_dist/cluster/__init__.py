"""The ranks of a job: starting them, and what they share outside a training step."""
