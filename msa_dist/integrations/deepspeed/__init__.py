"""Context parallelism in a DeepSpeed script."""
