"""Gradient checkpointing: what a layer keeps for its backward, where, and what it computes again."""
