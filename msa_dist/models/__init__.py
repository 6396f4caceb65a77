"""Converts transformers models, and leaves their own code running."""
