"""Finds out what a transformers model computes, by running a replica of it."""
