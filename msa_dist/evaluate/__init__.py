"""Measures what sparsity costs a model."""
