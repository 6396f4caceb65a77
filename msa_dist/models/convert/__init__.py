"""The public functions that change a model."""
